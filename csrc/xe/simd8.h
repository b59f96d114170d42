// The 8-lane family: Arc A-series and Arrow Lake-H.
//
// There are no 2D block loads, so the work-group stages K, and V transposed, in local memory, a step ahead.
// The registers hold only 8 queries' output, so two sub-groups multiply as a pair (dpasw): each reads half
// of a tile of K or V, which then serves 16 queries. The output has a query in each lane, as the scores do.
//
// A pair is two fused vector engines, and the compiler unfuses them if it sees a dpas under any condition
// that may differ between sub-groups or work-groups. So every sub-group makes every product, even with no query
// or key to multiply, and the loop's bounds come from local memory.

#define ROW_OF_ONES (ONE << 16 | ONE)
#define RUN_TILES 1
#define HALF_ROWS (TILE_ROWS / 2)
#define K_LOADS ((QK_TILES + 3) / 4)
#define BATCH 8  // tiles of V read together: DG2 pays one idle dpas for each burst of them

typedef struct {
  uint word[HALF_ROWS][LANES];
} HalfTile;

// The first or the second half of each dpas operand for 16 keys.
typedef struct {
  HalfTile k[QK_TILES][2], v[OUT_TILES];
} Halves;

typedef struct {
  Halves staged[2][STEP / TILE_KEYS][2];  // even or odd step, place in the step, first or second half
} Shared;

typedef struct {
  local Shared* shared;
  Matrix k, v;
  bool second;  // which halves this sub-group supplies
} Stream;

typedef int8 Weights;

// Two neighbouring halves.
INLINE int8 read_halves(const local HalfTile* tiles) { return as_int8(intel_sub_group_block_read8(tiles->word[0])); }

// MULTIPLY adds two tiles times `b` to sums[0] and sums[1]. `own` is this sub-group's halves of them.
#ifdef TWIN
// Sub-groups on a CPU do not run in step, so each is the first of its pair, and reads the second halves too.
INLINE bool is_second(void) { return false; }
INLINE bool has_work(int queries, Tile tile) { return SUB_GROUP * LANES < queries; }
#define MULTIPLY(kind, sums, own, second_halves, b)                                     \
  (sums)[0] = MAD_##kind((int8)((own).lo, read_halves(second_halves).lo), b, (sums)[0]); \
  (sums)[1] = MAD_##kind((int8)((own).hi, read_halves(second_halves).hi), b, (sums)[1])
#else
// The specification does not say which sub-groups pair up, so a product of their numbers asks the hardware.
INLINE bool is_second(void) {
  int8 rows = intel_sub_group_i8_i8_split_matrix_mad_k32((int4)SUB_GROUP, (int8)(1, 0, 0, 0, 0, 0, 0, 0), (int8)0);
  return sub_group_broadcast(rows.s0, 0) != SUB_GROUP;
}
INLINE bool has_work(int queries, Tile tile) { return true; }
#define MULTIPLY(kind, sums, own, second_halves, b)     \
  (sums)[0] = SPLIT_MAD_##kind((own).lo, b, (sums)[0]); \
  (sums)[1] = SPLIT_MAD_##kind((own).hi, b, (sums)[1])
#endif

INLINE Stream open_stream(local Shared* shared, Matrix k, Matrix v) { return (Stream){shared, k, v, is_second()}; }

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
  uint quad = part % 4, row = lane / 2, d = (part / 4 * 2 + lane % 2) % QK_TILES, c = 2 * part % OUT_TILES;
  local Halves* staged = stream->shared->staged[step & 1][place];
  bool empty = first >= end;
  if (empty) first = 0, end = 1;

  uint8 k[K_LOADS], v[2];
  UNROLL for (int i = 0; i < K_LOADS; i++) {
    k[i] = load_row(stream->k, first, end, place * TILE_KEYS + quad * HALF_ROWS + row, d + 4 * i);
  }
  barrier(CLK_LOCAL_MEM_FENCE);  // the last step is staged, and the one before it is done with
  UNROLL for (int i = 0; i < 2; i++) v[i] = load_row(stream->v, first, end, place * TILE_KEYS + 2 * lane + i, c / 2);
  UNROLL for (int i = 0; i < K_LOADS; i++) *(local uint8*)staged[quad % 2].k[d + 4 * i][quad / 2].word[row] = k[i];
  UNROLL for (int second = 0; second < 2; second++) {
    uint8 halves;
    UNROLL for (int j = 0; j < 8; j++) {
      int channel = j / HALF_ROWS * TILE_ROWS + second * HALF_ROWS + j % HALF_ROWS;
      halves[j] = as_uint((ushort2)(as_ushort16(v[0])[channel], as_ushort16(v[1])[channel]));
    }
    intel_sub_group_block_write8(staged[second].v[c].word[0], halves);
  }
  if (empty) UNROLL for (int second = 0; second < 2; second++) intel_sub_group_block_write8(staged[second].v[c].word[0], 0);
}

INLINE const local Halves* own_halves(const Stream* stream, Tile tile) {
  return &stream->shared->staged[tile.step & 1][tile.place][stream->second];
}

INLINE void score(float* s, const Stream* stream, Tile tile, const int8* query) {
  const local Halves* halves = own_halves(stream, tile);
  ScoreTile scores[2];
  scores[0] = scores[1] = 0;
  UNROLL for (int d = 0; d < QK_TILES; d++) {
    int8 k = read_halves(halves->k[d]);
    MULTIPLY(QK, scores, k, halves[1].k[d], query[d]);
  }
  unpack_scores(s, scores);
}

// Output tile c holds channels 8c onwards.
INLINE void accumulate(Output* output, const Stream* stream, Tile run, Weights p) {
  const local Halves* halves = own_halves(stream, run);
  UNROLL for (int first = 0; first < OUT_TILES; first += BATCH) {
    int8 v[BATCH / 2];
    UNROLL for (int i = 0; i < BATCH / 2; i++) v[i] = read_halves(&halves->v[first + 2 * i]);
    UNROLL for (int i = 0, c = first; i < BATCH / 2; i++, c += 2) {
      MULTIPLY(16, output->tile + c, v[i], &halves[1].v[c], p);
    }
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
