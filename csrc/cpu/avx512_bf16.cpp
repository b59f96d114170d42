// The kernel for AVX-512's bf16 and int8 dot products. fp16 does not fit in bf16, so it is widened to floats.
#include "launch.h"

BEGIN_TARGET("avx2,fma,f16c,avx512f,avx512dq,avx512bw,avx512vl,avx512vnni,avx512bf16")
namespace {
#include "simd_avx512.h"
#include "dot_avx512.h"
#include "product.h"
#include "kernel.h"
}  // namespace
END_TARGET

int64_t attend_avx512_bf16(const Call& call) {
    using Bf16 = RegisterEngine<Bf16Dot>;
    using Int8 = RegisterEngine<Int8Dot>;
    const bool int8 = call.q.type == kInt8;
    if (call.v.type == kFloat16) return int8 ? attend<Int8, FloatEngine>(call) : attend_avx512(call);
    return int8 ? attend<Int8, Bf16>(call) : attend<Bf16, Bf16>(call);
}
