// Tile sizes, number formats and types that the algorithm and both families share.

#pragma OPENCL EXTENSION cl_khr_fp16 : enable
// The top score minus the shift must be exactly 0, which a fused product would not give.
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

#define QUERY_BLOCK 128
#define KEY_BLOCK 64
#define STEP 32
#define STEPS_PER_BLOCK (KEY_BLOCK / STEP)
#define SUB_GROUPS (QUERY_BLOCK / LANES)

// One dpas multiplies 8 rows of 32 bytes by one 32-byte column in each lane.
#define TILE_ROWS 8
#define TILE_BYTES 32
#define TILE_KEYS 16
#define QK_TILES (HEAD_DIM * (INT8 ? 1 : 2) / TILE_BYTES)

// Q and the output together get 192 of the 256 registers. Where they need more, each work-group computes only
// a slice of OUT_DIM of the output's channels.
#define OUT_BYTES (2 * OUT_DIM)
#define OUT_TILES (OUT_DIM / TILE_ROWS)

typedef struct {
  float8 tile[OUT_TILES];
} Output;

// K or V of one head.
typedef struct {
  const global char* base;
  int bytes, rows, pitch;
} Matrix;

// 16 keys: tile `place` of `step`. They start at `first`, and none exists from `end` on.
typedef struct {
  int step, place, first, end;
} Tile;

// `value`, given any `changing` number that is not negative. What is computed from the result stays in its loop.
// The compiler would otherwise hoist it, and hold it in registers that the products need.
INLINE int unhoisted(int value, int changing) { return value | changing >> 31; }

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

#if INT8
typedef int8 ScoreTile;
#define MAD_QK intel_sub_group_i8_i8_matrix_mad_k32
#define SPLIT_MAD_QK intel_sub_group_i8_i8_split_matrix_mad_k32
#else
typedef float8 ScoreTile;
#define MAD_QK MAD_16
#define SPLIT_MAD_QK SPLIT_MAD_16
#endif

// K times Q for a tile of keys: in each lane, its query's product with each key.
typedef struct {
  ScoreTile part[TILE_KEYS / TILE_ROWS];
} Scores;
