// Number formats, and what else all the kernels share. backends/xe/modules.py defines LANES, PAIRED and BF16.

#pragma OPENCL EXTENSION cl_khr_fp16 : enable
// Attention's top score minus its shift must be exactly 0, which a fused product would not give.
#pragma OPENCL FP_CONTRACT OFF

#ifdef TWIN
#include "software.h"
#define UNROLL NO_UNROLL  // compiles several times sooner on a CPU
#else
#include "builtins.h"
#define UNROLL _Pragma("unroll")
#endif

#define INLINE static inline __attribute__((always_inline))
#define NO_UNROLL _Pragma("nounroll")
#define LANE ((int)get_sub_group_local_id())
#define SUB_GROUP ((int)get_sub_group_id())

// Those of backends/contract.py.
#define QUERY_BLOCK 128
#define KEY_BLOCK 64

// One dpas multiplies 8 rows of 32 bytes by one 32-byte column in each lane.
#define TILE_ROWS 8
#define TILE_BYTES 32

// Its width and pitch are in bytes.
typedef struct {
  const global char* base;
  int bytes, rows, pitch;
} Matrix;

// As a 2D block operation takes it. The widest block is a strip.
#define SURFACE_OF(matrix, height) (global void*)(matrix).base, (matrix).bytes, height, (matrix).pitch
#define STRIP_BYTES 64
#define STRIP_WORDS (STRIP_BYTES / 2)

// `value`, given any `changing` number that is not negative. What is computed from the result stays in its loop.
// The compiler would otherwise hoist it, and hold it in registers that the products need.
INLINE int unhoisted(int value, int changing) { return value | changing >> 31; }

#define MAD_8 intel_sub_group_i8_i8_matrix_mad_k32
#define SPLIT_MAD_8 intel_sub_group_i8_i8_split_matrix_mad_k32

#if BF16
#define ONE 0x3f80
#define MAD_16 intel_sub_group_bf16_bf16_matrix_mad_k16
#define SPLIT_MAD_16 intel_sub_group_bf16_bf16_split_matrix_mad_k16
INLINE float widen(ushort x) { return as_float((uint)x << 16); }
INLINE ushort narrow(float x) { return intel_convert_bfloat16_as_ushort(x); }
#else
#define ONE 0x3c00
#define MAD_16 intel_sub_group_f16_f16_matrix_mad_k16
#define SPLIT_MAD_16 intel_sub_group_f16_f16_split_matrix_mad_k16
INLINE float widen(ushort x) { return as_half(x); }
INLINE ushort narrow(float x) { return as_ushort((half)x); }
#endif

INLINE int narrow_pair(float low, float high) { return as_int((ushort2)(narrow(low), narrow(high))); }

// x * factor, which is within int8's range, to nearest even: adding this much leaves it in the low bits.
INLINE uchar rounded_byte(float x, float factor) { return as_uint(fma(x, factor, 0x1.8p23f)); }
