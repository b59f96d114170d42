// The kernel for AVX2, in floats.
#include "launch.h"

BEGIN_TARGET("avx2,fma,f16c")
namespace {
#include "simd_avx2.h"
#include "product.h"
#include "kernel.h"
#include "passes.h"
}  // namespace
END_TARGET

int64_t attend_avx2(const Call& call) { return attend<FloatEngine, FloatEngine>(call); }
bool run_pass_avx2(const Pass& pass) { return run_pass(pass); }
