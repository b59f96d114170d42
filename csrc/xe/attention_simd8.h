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
#define WHOLE_TURN STEPS_PER_BLOCK
#define RUN_TILES 1
#define K_LOADS ((QK_TILES + 3) / 4)
#define KEYS_PER_LOAD (LANES / 2)
// How many operands are read ahead of their products: as many as the spare 16 and 32 registers hold.
#define K_BATCH (16 * sizeof(int) / sizeof(Operand))
#define V_BATCH (32 * sizeof(int) / sizeof(Operand))

// The dpas operands for 16 keys. Those of K alternate between the first 8 keys and the last.
typedef struct {
  StagedTile k[2 * QK_TILES], v[OUT_TILES];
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

INLINE Stream open_stream(local Shared* shared, Matrix k, Matrix v) { return (Stream){shared, k, v, first_row()}; }

INLINE bool has_work(int queries, Tile tile) { return PAIRED || SUB_GROUP * LANES < queries; }
INLINE bool must_branch(bool needed) { return needed; }
INLINE void park_query(const Stream* stream, const int8* query) {}
INLINE void recall_query(const Stream* stream, int8* query, Tile tile) {}
INLINE void set_weights(Weights* weights, const Stream* stream, Tile tile, int8 p) { *weights = p; }

// Tile `d` of the channels of the step's `row + below`. Past the last key or channel, which may be followed by NaN,
// this repeats a part of the last: the weight, or Q, is zero there. A `whole` step has all its keys.
INLINE uint8 load_row(Matrix matrix, int first, int end, uint row, int below, int d, const bool whole) {
  uint offset = unhoisted(row * matrix.pitch + min(d * TILE_BYTES, matrix.bytes - TILE_BYTES), first);
  offset += below * matrix.pitch;
  if (!whole) offset = min(offset, (uint)(min(end - first, STEP) - 1) * matrix.pitch + matrix.bytes - TILE_BYTES);
  return *(const global uint8*)(matrix.base + (ulong)(uint)first * (uint)matrix.pitch + offset);
}

// Of K, a sub-group moves two tiles of channels, 4 keys at a time. Of V it moves 16 keys by 16 channels: a lane
// interleaves two keys, which makes each channel a row.
INLINE void fetch(const Stream* stream, int first, int end, int parity, const bool whole) {
  uint lane = K_LOADS > 2 ? unhoisted(LANE, first) : LANE;  // the widest K leaves no room for its offsets
  uint place = SUB_GROUP % 2u, tile = SUB_GROUP - place, row = place * TILE_KEYS;
  uint d = (tile + lane % 2) % QK_TILES, c = tile % OUT_TILES;
  uint key = (tile / QK_TILES * K_LOADS * KEYS_PER_LOAD + lane / 2) % TILE_KEYS;
  local Staged* staged = stream->shared->staged[parity];
  bool empty = !whole && first >= end;
  if (empty) first = 0, end = 1;

  uint8 k[K_LOADS], v[2];
  UNROLL for (int i = 0; i < K_LOADS; i++) {
    k[i] = load_row(stream->k, first, end, row + key, i * KEYS_PER_LOAD, d, whole);
  }
  barrier(CLK_LOCAL_MEM_FENCE);  // the last step is staged, and the one before it is done with
  uint at = unhoisted(place * sizeof(Staged) + 2 * d * sizeof(StagedTile) + key * TILE_BYTES, first);
  UNROLL for (int i = 0; i < K_LOADS; i++) ((local uint8*)((local char*)staged + at))[i * KEYS_PER_LOAD] = k[i];

  UNROLL for (int i = 0; i < 2; i++) v[i] = load_row(stream->v, first, end, row + 2 * lane, i, c / 2, whole);
  UNROLL for (int t = 0; t < 2; t++) {
    uint8 rows;
    UNROLL for (int j = 0; j < TILE_ROWS; j++) {
      rows[j] = as_uint((ushort2)(as_ushort16(v[0])[t * TILE_ROWS + j], as_ushort16(v[1])[t * TILE_ROWS + j]));
    }
    intel_sub_group_block_write8(staged[place].v[c + t].word[0], rows);
  }
  if (empty) UNROLL for (int t = 0; t < 2; t++) intel_sub_group_block_write8(staged[place].v[c + t].word[0], 0);
}

// From this sub-group's first row on. If that were hoisted, each read's address would take up a register.
INLINE const local Staged* staged_for(const Stream* stream, Tile tile) {
  uint place = tile.parity * sizeof(stream->shared->staged[0]) + tile.place * sizeof(Staged);
  uint row = PAIRED ? unhoisted(stream->first_row * TILE_BYTES, tile.changing) : 0;
  return (const local Staged*)((const local char*)stream->shared + (place | row));
}

// On Arc A-series the compiler puts an idle dpas before two that share their second factor. So there the tile's two
// parts go through the channels out of step, and barriers, which become no instruction, hold the compiler to that.
#define DEPTH(i) (((i) / 2 + PAIRED * ((i) % 2)) % QK_TILES)
#define KEEP_ORDER if (PAIRED) sub_group_barrier(0)

INLINE Scores score(const Stream* stream, Tile tile, const int8* query) {
  const local StagedTile* tiles = staged_for(stream, tile)->k;
  Scores scores;
  scores.part[0] = scores.part[1] = 0;
  UNROLL for (int first = 0; first < 2 * QK_TILES; first += K_BATCH) {
    Operand k[K_BATCH];
    UNROLL for (int i = 0; i < K_BATCH; i++) k[i] = READ_OPERAND(tiles[2 * DEPTH(first + i) + i % 2].word[0]);
    KEEP_ORDER;
    UNROLL for (int i = 0; i < K_BATCH; i++) {
      scores.part[i % 2] = MULTIPLY_QK(k[i], query[DEPTH(first + i)], scores.part[i % 2]);
    }
    KEEP_ORDER;
  }
  return scores;
}

// Output tile c holds channels 8c onwards.
INLINE void accumulate(Output* output, const Stream* stream, Tile run, Weights p) {
  const local StagedTile* tiles = staged_for(stream, run)->v;
  UNROLL for (int first = 0; first < OUT_TILES; first += V_BATCH) {
    Operand v[V_BATCH];
    UNROLL for (int i = 0; i < V_BATCH; i++) v[i] = READ_OPERAND(tiles[first + i].word[0]);
    UNROLL for (int i = 0; i < V_BATCH; i++) output->tile[first + i] = MULTIPLY_16(v[i], p, output->tile[first + i]);
    KEEP_ORDER;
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
