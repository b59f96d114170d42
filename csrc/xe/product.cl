// The int8 product of backends/int8.py on the XMX engines: out = x times w transposed, scaled, with a bias and GELU.
// backends/xe/modules.py defines TOKENS and CHANNELS.
//
// A work-group of 32 sub-groups takes TOKENS rows of x and CHANNELS rows of w, and walks along them in steps of 64
// bytes. A sub-group keeps 8 by 2 tiles of sums, which is half of its registers: 64 rows of dpas's first factor, and
// two columns of the second in each lane. A step is then 32 dpas.

#include "common.h"

#define SUB_GROUPS 32
#define STEP 64
#define DEPTHS (STEP / TILE_BYTES)
#define ROW_TILES 8
#define LANE_TILES 2
#define ROWS (ROW_TILES * TILE_ROWS)
#define COLUMNS (LANE_TILES * LANES)
// Work-groups that run together take this many blocks of tokens, and so share both factors in the cache.
#define BAND 4

// The rest of a work-group's part of the problem. `out` is its tokens' whole rows, of `pitch` bytes.
typedef struct {
  const global float *x_scales, *w_scales;
  const global ushort* bias;
  bool has_bias, gelu;
  global char* out;
  int pitch, first_channel;
} Epilogue;

// GELU's tanh form is y times a sigmoid, which stays right where its exponential overflows.
INLINE float8 activated(float8 y, bool gelu) {
  const float linear = -2 * M_LOG2E_F * M_2_SQRTPI_F * M_SQRT1_2_F, cubic = 0.044715f * linear;
  return gelu ? y / (1 + native_exp2(y * fma(y * y, cubic, linear))) : y;
}

#if LANES == 16
// 2D block loads bring both factors from the cache, with zeros outside them. A lane holds output channels. The
// work-group prefetches some steps ahead, 16 rows to a sub-group.

#define AHEAD 3
#define TALLEST 32

INLINE void multiply(Matrix x, Matrix w, const Epilogue* e, local void* unused) {
  int m = SUB_GROUP / (CHANNELS / COLUMNS) * ROWS, n = SUB_GROUP % (CHANNELS / COLUMNS) * COLUMNS;
  Matrix ahead = SUB_GROUP < TOKENS / LANES ? x : w;
  int ahead_row = SUB_GROUP % (TOKENS / LANES) * LANES;
  UNROLL for (int step = 0; step < AHEAD; step++) {
    intel_sub_group_2d_block_prefetch_16b_16r16x2c(SURFACE_OF(ahead, ahead.rows), (int2)(step * STEP / 2, ahead_row));
  }

  int8 sums[ROW_TILES][LANE_TILES];
  UNROLL for (int t = 0; t < ROW_TILES * LANE_TILES; t++) sums[t / LANE_TILES][t % LANE_TILES] = 0;
  NO_UNROLL for (uint k = 0; k < x.bytes; k += STEP) {
    short8 a[ROWS / TALLEST][DEPTHS][TALLEST / TILE_ROWS];  // two int8 channels load as one 16-bit one
    int8 b[DEPTHS][LANE_TILES];
    UNROLL for (int i = 0; i < ROWS / TALLEST; i++) {
      intel_sub_group_2d_block_read_16b_32r16x2c(SURFACE_OF(x, x.rows), (int2)(k / 2, m + i * TALLEST),
                                                 (private ushort*)a[i]);
    }
    UNROLL for (int d = 0; d < DEPTHS; d++) UNROLL for (int j = 0; j < LANE_TILES; j++) {
      int2 corner = (int2)((k + d * TILE_BYTES) / 4, n + j * LANES);
      intel_sub_group_2d_block_read_transpose_32b_16r8x1c(SURFACE_OF(w, w.rows), corner, (private uint*)&b[d][j]);
    }
    intel_sub_group_2d_block_prefetch_16b_16r16x2c(SURFACE_OF(ahead, ahead.rows),
                                                   (int2)((k + AHEAD * STEP) / 2, ahead_row));
    barrier(0);  // keeps the sub-groups on the same step, which they share in the cache; the loads run meanwhile
    UNROLL for (int d = 0; d < DEPTHS; d++) UNROLL for (int j = 0; j < LANE_TILES; j++) {
      UNROLL for (int i = 0; i < ROW_TILES; i++) sums[i][j] = MAD_8(a[i / 4][d][i % 4], b[d][j], sums[i][j]);
    }
  }

  float x_scales[ROWS / LANES];
  UNROLL for (int i = 0; i < ROWS / LANES; i++) x_scales[i] = e->x_scales[min(m + i * LANES + LANE, x.rows - 1)];
  UNROLL for (int j = 0; j < LANE_TILES; j++) {
    int channel = min(n + j * LANES + LANE, w.rows - 1);
    float w_scale = e->w_scales[channel], bias = e->has_bias ? widen(e->bias[channel]) : 0;
    UNROLL for (int i = 0; i < ROW_TILES; i++) {
      float8 y = convert_float8(sums[i][j]);
      UNROLL for (int r = 0; r < TILE_ROWS; r++) y[r] *= sub_group_broadcast(x_scales[i / 2], i % 2 * TILE_ROWS + r);
      y = activated(fma(y, w_scale, bias), e->gelu);
      ushort tile[TILE_ROWS];
      UNROLL for (int r = 0; r < TILE_ROWS; r++) tile[r] = narrow(y[r]);
      intel_sub_group_2d_block_write_16b_8r16x1c(e->out, e->pitch, x.rows, e->pitch,
                                                 (int2)(e->first_channel + n + j * LANES, m + i * TILE_ROWS), tile);
    }
  }
}

#else
// The work-group stages w in local memory, a step ahead, 32 bytes to a work-item. A lane holds tokens, and loads them
// itself. Each half of the sub-groups shares its rows of w, so a pair must lie within a half.

#include "pairs.h"

#define BATCH (32 * sizeof(int) / sizeof(Operand))  // operands read ahead of their products

INLINE void multiply(Matrix x, Matrix w, const Epilogue* e, local void* memory) {
  local StagedTile (*staged)[DEPTHS][CHANNELS / TILE_ROWS] = memory;  // even or odd step
  int m = SUB_GROUP % (TOKENS / COLUMNS) * COLUMNS + LANE, n = SUB_GROUP / (TOKENS / COLUMNS) * ROWS;
  int own_row = get_local_id(0) / DEPTHS, own_depth = get_local_id(0) % DEPTHS, half_row = first_row();
  // Rows past the end repeat the last.
  const global uint8* source = (const global uint8*)(w.base + min(own_row, w.rows - 1) * w.pitch) + own_depth;
  const global int8* tokens[LANE_TILES];
  UNROLL for (int j = 0; j < LANE_TILES; j++) {
    tokens[j] = (const global int8*)(x.base + min(m + j * LANES, x.rows - 1) * x.pitch);
  }

  int8 sums[ROW_TILES][LANE_TILES];
  UNROLL for (int t = 0; t < ROW_TILES * LANE_TILES; t++) sums[t / LANE_TILES][t % LANE_TILES] = 0;
  ((local uint8*)staged[0][own_depth])[own_row] = *source;
  uint steps = (uint)x.bytes / STEP;
  NO_UNROLL for (uint step = 0; step < steps; step++) {
    int8 b[DEPTHS][LANE_TILES];
    UNROLL for (int j = 0; j < LANE_TILES; j++) {
      UNROLL for (int d = 0; d < DEPTHS; d++) b[d][j] = tokens[j][d];
      tokens[j] += DEPTHS;
    }
    source += step + 1 < steps ? DEPTHS : 0;
    uint8 next = *source;
    barrier(CLK_LOCAL_MEM_FENCE);  // this step is staged, and the last is done with
    UNROLL for (int d = 0; d < DEPTHS; d++) UNROLL for (int first = 0; first < ROW_TILES; first += BATCH) {
      const local StagedTile* tiles = staged[step & 1][d] + n / TILE_ROWS + first;
      Operand a[BATCH];
      UNROLL for (int i = 0; i < BATCH; i++) a[i] = READ_OPERAND(tiles[i].word[half_row]);
      UNROLL for (int j = 0; j < LANE_TILES; j++) UNROLL for (int i = 0; i < BATCH; i++) {
        sums[first + i][j] = MULTIPLY_8(a[i], b[d][j], sums[first + i][j]);
      }
    }
    ((local uint8*)staged[~step & 1][own_depth])[own_row] = next;
  }

  UNROLL for (int i = 0; i < ROW_TILES; i++) {
    int channel = n + i * TILE_ROWS;
    if (channel >= w.rows) break;
    float8 w_scales = vload8(0, e->w_scales + channel), bias = 0;
    if (e->has_bias) UNROLL for (int r = 0; r < TILE_ROWS; r++) bias[r] = widen(e->bias[channel + r]);
    UNROLL for (int j = 0; j < LANE_TILES; j++) {
      int token = m + j * LANES;
      float8 y = convert_float8(sums[i][j]) * e->x_scales[min(token, x.rows - 1)];
      y = activated(fma(y, w_scales, bias), e->gelu);
      int4 chunk;
      UNROLL for (int r = 0; r < 4; r++) chunk[r] = narrow_pair(y[2 * r], y[2 * r + 1]);
      if (token < x.rows) *(global int4*)(e->out + (long)token * e->pitch + 2 * (e->first_channel + channel)) = chunk;
    }
  }
}
#endif

// `x` and `w` have `depth` bytes in a row, and `out` has `pitch`, at least 64. `bias` may be null.
__attribute__((intel_reqd_sub_group_size(LANES), reqd_work_group_size(SUB_GROUPS * LANES, 1, 1)))
kernel void product(const global char* x, const global float* x_scales, const global char* w,
                    const global float* w_scales, const global ushort* bias, global char* out, int tokens,
                    int channels, int depth, int pitch, int gelu, int first_group) {
  local uint8 memory[LANES == 8 ? 2 * DEPTHS * CHANNELS : 1];
  uint group = first_group + get_group_id(0), across = (channels + CHANNELS - 1u) / CHANNELS;
  uint band = group / (BAND * across) * BAND, place = group % (BAND * across);
  uint height = min((tokens + TOKENS - 1u) / TOKENS - band, (uint)BAND);
  long m = (band + place % height) * TOKENS, n = place / height * CHANNELS;
  Epilogue e = {x_scales + m, w_scales + n, bias + n, bias != 0, gelu, out + m * pitch, pitch, n};
  multiply((Matrix){x + m * depth, depth, min(tokens - (int)m, TOKENS), depth},
           (Matrix){w + n * depth, depth, min(channels - (int)n, CHANNELS), depth}, &e, memory);
}
