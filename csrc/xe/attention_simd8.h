// The 8-lane family: Arc A-series and Arrow Lake-H.
//
// There are no 2D block loads, so the work-group stages K, and V transposed, in local memory, a step ahead.
// The output has a query in each lane, as the scores do, and the registers hold that of only 8 queries.

#include "pairs.h"

#if INT8
#define MULTIPLY_QK MULTIPLY_8
#else
#define MULTIPLY_QK MULTIPLY_16
#endif

#define ROW_OF_ONES (ONE << 16 | ONE)
#define RUN_TILES 1
#define K_LOADS ((QK_TILES + 3) / 4)

// The dpas operands for 16 keys.
typedef struct {
  StagedTile k[QK_TILES][2], v[OUT_TILES];
} Staged;

typedef struct {
  Staged staged[2][STEP / TILE_KEYS];  // even or odd step, place in the step
} Shared;

typedef struct {
  local Shared* shared;
  Matrix k, v;
  int first_row;
} Stream;

typedef int8 Weights;

// How many operands are read ahead of their products: as many as the spare 16 and 32 registers hold.
#define K_BATCH (16 * sizeof(int) / sizeof(Operand))
#define V_BATCH (32 * sizeof(int) / sizeof(Operand))

INLINE Stream open_stream(local Shared* shared, Matrix k, Matrix v) { return (Stream){shared, k, v, first_row()}; }

INLINE bool has_work(int queries, Tile tile) { return PAIRED || SUB_GROUP * LANES < queries; }
INLINE bool must_branch(bool needed) { return needed; }
INLINE void park_query(const Stream* stream, const int8* query) {}
INLINE void recall_query(const Stream* stream, int8* query, Tile tile) {}
INLINE void set_weights(Weights* weights, const Stream* stream, Tile tile, int8 p) { *weights = p; }

// Tile `d` of the channels of the step's `row`. Past the last key or channel, which may be followed by NaN, this
// repeats the last: the weight, or Q, is zero there.
INLINE uint8 load_row(Matrix matrix, int first, int end, int row, int d) {
  uint offset = min(row, end - 1 - first) * matrix.pitch + min(d * TILE_BYTES, matrix.bytes - TILE_BYTES);
  return *(const global uint8*)(matrix.base + (ulong)(uint)first * (uint)matrix.pitch + offset);
}

// Of K, a sub-group moves 4 keys, in half of their channels. Of V it moves 16 keys by 16 channels: a lane
// interleaves two keys, which makes each channel a row.
INLINE void fetch(const Stream* stream, int first, int end, int step) {
  uint lane = unhoisted(LANE, first), place = SUB_GROUP % 2u, part = SUB_GROUP / 2u;
  uint key = part % 4 * 4 + lane / 2, d = (part / 4 * 2 + lane % 2) % QK_TILES, c = 2 * part % OUT_TILES;
  local Staged* staged = &stream->shared->staged[step & 1][place];
  bool empty = first >= end;
  if (empty) first = 0, end = 1;

  uint8 k[K_LOADS], v[2];
  UNROLL for (int i = 0; i < K_LOADS; i++) k[i] = load_row(stream->k, first, end, place * TILE_KEYS + key, d + 4 * i);
  barrier(CLK_LOCAL_MEM_FENCE);  // the last step is staged, and the one before it is done with
  UNROLL for (int i = 0; i < 2; i++) v[i] = load_row(stream->v, first, end, place * TILE_KEYS + 2 * lane + i, c / 2);
  UNROLL for (int i = 0; i < K_LOADS; i++) ((local uint8*)staged->k[d + 4 * i])[key] = k[i];
  UNROLL for (int t = 0; t < 2; t++) {
    uint8 rows;
    UNROLL for (int j = 0; j < TILE_ROWS; j++) {
      uint channel = t * TILE_ROWS + j;
      rows[j] = as_uint((ushort2)(as_ushort16(v[0])[channel], as_ushort16(v[1])[channel]));
    }
    intel_sub_group_block_write8(staged->v[c + t].word[0], rows);
  }
  if (empty) UNROLL for (int t = 0; t < 2; t++) intel_sub_group_block_write8(staged->v[c + t].word[0], 0);
}

INLINE Scores score(const Stream* stream, Tile tile, const int8* query) {
  const local StagedTile* tiles = stream->shared->staged[tile.step & 1][tile.place].k[0];
  Scores scores;
  scores.part[0] = scores.part[1] = 0;
  UNROLL for (int first = 0; first < 2 * QK_TILES; first += K_BATCH) {
    Operand k[K_BATCH];
    read_tiles(k, tiles + first, stream->first_row, K_BATCH);
    UNROLL for (int i = 0; i < K_BATCH; i++) {
      scores.part[i % 2] = MULTIPLY_QK(k[i], query[(first + i) / 2], scores.part[i % 2]);
    }
  }
  return scores;
}

// Output tile c holds channels 8c onwards.
INLINE void accumulate(Output* output, const Stream* stream, Tile run, Weights p) {
  const local StagedTile* tiles = stream->shared->staged[run.step & 1][run.place].v;
  UNROLL for (int first = 0; first < OUT_TILES; first += V_BATCH) {
    Operand v[V_BATCH];
    read_tiles(v, tiles + first, stream->first_row, V_BATCH);
    UNROLL for (int i = 0; i < V_BATCH; i++) output->tile[first + i] = MULTIPLY_16(v[i], p, output->tile[first + i]);
  }
}

INLINE void rescale(Output* output, float factor) {
  UNROLL for (int c = 0; c < OUT_TILES; c++) output->tile[c] *= factor;
}

INLINE void store(Output* output, float factor, global char* out, int bytes, int pitch, int rows) {
  rescale(output, factor);
  UNROLL for (int c = 0; c < OUT_TILES; c++) {
    int4 chunk;
    UNROLL for (int j = 0; j < 4; j++) chunk[j] = narrow_pair(output->tile[c][2 * j], output->tile[c][2 * j + 1]);
    if (LANE < rows && c * sizeof(chunk) < bytes) ((global int4*)(out + LANE * pitch))[c] = chunk;
  }
}
