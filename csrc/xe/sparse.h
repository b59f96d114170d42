// What the passes of backends/sparse.py share. Their tensors are described there, and are contiguous unless strides
// come with them.

#include "common.h"

#define TINY 1e-30f
// Head dims are multiples of this.
#define CHUNK 8

// Eight 16-bit channels, in bf16 whatever the module's dtype if `bf16`.
INLINE float8 load_chunk(const global void* at, bool bf16) {
  ushort8 bits = as_ushort8(*(const global uint4*)at);
  float8 x;
  UNROLL for (int i = 0; i < CHUNK; i++) x[i] = bf16 ? as_float((uint)bits[i] << 16) : widen(bits[i]);
  return x;
}

INLINE void store_chunk(global void* at, float8 x, bool bf16) {
  ushort8 bits;
  UNROLL for (int i = 0; i < CHUNK; i++) bits[i] = bf16 ? intel_convert_bfloat16_as_ushort(x[i]) : narrow(x[i]);
  *(global uint4*)at = as_uint4(bits);
}

INLINE float total(float8 x) {
  float4 four = x.lo + x.hi;
  return four.x + four.y + (four.z + four.w);
}
