// The 8-lane family: Arc A-series and Arrow Lake-H.
//
// There are no 2D block loads, so the work-group stages K, and V transposed, in local memory, a step ahead.
// The registers hold only 8 queries' output, so two sub-groups multiply as a pair (dpasw): each reads half
// of a tile of K or V, which then serves 16 queries. The output has a query in each lane, as the scores do.

#define ROW_OF_ONES (ONE << 16 | ONE)
#define RUN_TILES 1
#define HALF_ROWS (TILE_ROWS / 2)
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
  int2 pair;  // the sub-groups that supply the first and the second halves
} Stream;

typedef int8 Weights;

#ifdef TWIN
// Sub-groups on a CPU do not run in step, so each multiplies alone.
#define PAIRED(company) false
#define SPLIT(mad, a, b, acc) (acc)
INLINE int2 find_pair(void) { return (int2)(SUB_GROUP & ~1, SUB_GROUP | 1); }
#else
#define PAIRED(company) ((company) == IN_STEP)
#define SPLIT(mad, a, b, acc) mad(a, b, acc)
// The specification does not say which sub-groups pair up, so a product of their numbers asks the hardware.
INLINE int2 find_pair(void) {
  int8 rows = intel_sub_group_i8_i8_split_matrix_mad_k32((int4)SUB_GROUP, (int8)(1, 0, 0, 0, 0, 0, 0, 0), (int8)0);
  return (int2)(sub_group_broadcast(rows.s0, 0), sub_group_broadcast(rows.s4, 0));
}
#endif

INLINE Stream open_stream(local Shared* shared, Matrix k, Matrix v) { return (Stream){shared, k, v, find_pair()}; }

INLINE bool has_work(const Stream* stream, int queries) {
  return min(stream->pair.x, stream->pair.y) * LANES < queries;
}

INLINE void park_query(const Stream* stream, const int8* query) {}
INLINE void recall_query(const Stream* stream, int8* query, Tile tile) {}
INLINE void set_weights(Weights* weights, const Stream* stream, Tile tile, int8 p) { *weights = p; }

// Where `row` of the step at `first` has tile `d` of its channels. Outside the matrix this gives some other
// part of it: Q is zero there, or the result is not used.
INLINE const global uint4* locate(Matrix matrix, int first, int row, int d) {
  first = min(first, matrix.rows - 1);
  uint offset = min(row, matrix.rows - 1 - first) * matrix.pitch + min(d * TILE_BYTES, matrix.bytes - TILE_BYTES);
  return (const global uint4*)(matrix.base + (ulong)(uint)first * (uint)matrix.pitch + offset);
}

INLINE void fetch(const Stream* stream, int first, int end, int step) {
  uint lane = unhoisted(LANE, first), id = SUB_GROUP, place = id % 2;
  local Halves* staged = stream->shared->staged[step & 1][place];

  // Of K, a sub-group moves 4 keys, in half of their channels.
  uint quad = id / 2 % 4, d = id / 8 * (QK_TILES / 2), key = place * TILE_KEYS + quad * HALF_ROWS + lane / 2;
  uint4 k[QK_TILES / 2];
  UNROLL for (int i = 0; i < QK_TILES / 2; i++) k[i] = locate(stream->k, first, key, d + i)[lane % 2];
  UNROLL for (int i = 0; i < QK_TILES / 2; i++) ((local uint4*)&staged[quad % 2].k[d + i][quad / 2])[lane] = k[i];

  // Of V, it moves 16 keys by 16 channels. A lane interleaves two keys, which makes each channel a row.
  uint c = id / 2 * 2;
  if (OUT_TILES < SUB_GROUPS && c >= OUT_TILES) return;
  key = place * TILE_KEYS + 2 * lane;
  uint4 v[2][2];  // key, tile
  UNROLL for (int i = 0; i < 4; i++) v[i / 2][i % 2] = locate(stream->v, first, key + i / 2, c / 2)[i % 2];
  if (first + STEP > end) {  // absent keys may hold NaN
    UNROLL for (int i = 0; i < 4; i++) v[i / 2][i % 2] &= first + (int)key + i / 2 < end ? ~0u : 0;
  }
  UNROLL for (int second = 0; second < 2; second++) {
    uint8 halves;
    UNROLL for (int j = 0; j < 8; j++) {
      int i = j / HALF_ROWS, channel = second * HALF_ROWS + j % HALF_ROWS;
      halves[j] = as_uint((ushort2)(as_ushort8(v[0][i])[channel], as_ushort8(v[1][i])[channel]));
    }
    intel_sub_group_block_write8(staged[second].v[c].word[0], halves);
  }
}

// Two neighbouring halves.
INLINE int8 read_halves(const local HalfTile* tiles) { return as_int8(intel_sub_group_block_read8(tiles->word[0])); }

// The halves that this sub-group supplies. Alone, it supplies these and the ones that follow them.
INLINE const local Halves* halves_of(const Stream* stream, Tile tile, Company company) {
  return &stream->shared->staged[tile.step & 1][tile.place][PAIRED(company) && SUB_GROUP == stream->pair.y];
}

// Adds two tiles times `b` to sums[0] and sums[1]. `own` holds their halves, and `rest` is read only when alone.
#define MULTIPLY(split_mad, mad, company, sums, own, rest, b)   \
  if (PAIRED(company)) {                                        \
    (sums)[0] = SPLIT(split_mad, (own).lo, b, (sums)[0]);       \
    (sums)[1] = SPLIT(split_mad, (own).hi, b, (sums)[1]);       \
  } else {                                                      \
    int8 other = read_halves(rest);                             \
    (sums)[0] = mad((int8)((own).lo, other.lo), b, (sums)[0]);  \
    (sums)[1] = mad((int8)((own).hi, other.hi), b, (sums)[1]);  \
  }

INLINE void score(float* s, const Stream* stream, Tile tile, const int8* query, Company company) {
  const local Halves* halves = halves_of(stream, tile, company);
  ScoreTile scores[2];
  scores[0] = scores[1] = 0;
  UNROLL for (int d = 0; d < QK_TILES; d++) {
    int8 k = read_halves(halves->k[d]);
    MULTIPLY(SPLIT_MAD_QK, MAD_QK, company, scores, k, halves[1].k[d], query[d])
  }
  unpack_scores(s, scores);
}

// Output tile c holds channels 8c onwards.
INLINE void accumulate(Output* output, const Stream* stream, Tile run, Weights p) {
  const local Halves* halves = halves_of(stream, run, IN_STEP);
  UNROLL for (int first = 0; first < OUT_TILES; first += BATCH) {
    int8 v[BATCH / 2];
    UNROLL for (int i = 0; i < BATCH / 2; i++) v[i] = read_halves(&halves->v[first + 2 * i]);
    UNROLL for (int i = 0, c = first; i < BATCH / 2; i++, c += 2) {
      MULTIPLY(SPLIT_MAD_16, MAD_16, IN_STEP, output->tile + c, v[i], &halves[1].v[c], p)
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
