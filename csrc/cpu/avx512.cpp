// The kernel for AVX-512, in floats.
#include "launch.h"

BEGIN_TARGET("avx2,fma,f16c,avx512f,avx512dq,avx512bw,avx512vl")
namespace {
#include "simd_avx512.h"
#include "product.h"
#include "kernel.h"
#include "passes.h"
}  // namespace
END_TARGET

int64_t attend_avx512(const Call& call) { return attend<FloatEngine, FloatEngine>(call); }
bool run_pass_avx512(const Pass& pass) { return run_pass(pass); }
