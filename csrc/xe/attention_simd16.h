// The 16-lane family: Battlemage, Lunar Lake, Panther Lake and Data Center Max.
//
// 2D block loads bring K and V from the cache straight into dpas operands, in whole cache lines, and fill
// what lies outside the matrix with zeros. No load can transpose 16-bit V, so the weights are transposed
// instead, through local memory, and the output has a channel in each lane. The work-group prefetches the next
// step, one strip to a sub-group.

#define ROW_OF_ONES ((short)ONE)
#define WHOLE_TURN 1
#define RUN_TILES 2  // the tallest block
#define K_STRIPS (QK_TILES * TILE_BYTES / STRIP_BYTES)
#define V_STRIPS (OUT_BYTES / STRIP_BYTES)
// When Q and the output take all their 192 registers, a block of V needs the room of two tiles of Q.
#define PARKED_TILES (8 * (QK_TILES + OUT_TILES) < 192 ? 0 : 2)

// For each sub-group, a row in each lane: the tiles of a run's weights, then the parked tiles of Q.
typedef struct {
  int8 tiles[SUB_GROUPS][RUN_TILES + PARKED_TILES][LANES];
} Shared;

typedef struct {
  local int8 (*tiles)[LANES];
  Matrix k, v;
} Stream;

typedef char Weights;  // unused: they are in local memory

INLINE Stream open_stream(local Shared* shared, Matrix k, Matrix v) { return (Stream){shared->tiles[SUB_GROUP], k, v}; }

INLINE bool has_work(int queries, Tile tile) { return SUB_GROUP * LANES < queries && tile.first < tile.end; }

// The careful path makes products and rescales across lanes, so all lanes take it together.
INLINE bool must_branch(bool needed) { return sub_group_ballot(needed).x != 0; }

INLINE void fetch(const Stream* stream, int first, int end, int parity, const bool whole) {
  barrier(CLK_LOCAL_MEM_FENCE);  // keeps the sub-groups on the same keys, which they share in the cache
  UNROLL for (int i = 0; i < K_STRIPS + V_STRIPS; i += SUB_GROUPS) {
    int strip = i + SUB_GROUP;
    Matrix matrix = strip < K_STRIPS ? stream->k : stream->v;
    int x = (strip < K_STRIPS ? strip : strip - K_STRIPS) * STRIP_WORDS;
    intel_sub_group_2d_block_prefetch_16b_32r16x2c(SURFACE_OF(matrix, matrix.rows), (int2)(x, first));
  }
}

INLINE void park_query(const Stream* stream, const int8* query) {
  UNROLL for (int d = 0; d < PARKED_TILES; d++) stream->tiles[RUN_TILES + d][LANE] = query[QK_TILES - 1 - d];
}

INLINE void recall_query(const Stream* stream, int8* query, Tile tile) {
  int lane = unhoisted(LANE, tile.first);
  UNROLL for (int d = 0; d < PARKED_TILES; d++) query[QK_TILES - 1 - d] = stream->tiles[RUN_TILES + d][lane];
}

// Two int8 channels load, and multiply, in the place of one 16-bit channel.
INLINE Scores score(const Stream* stream, Tile tile, const int8* query) {
  Scores scores;
  scores.part[0] = scores.part[1] = 0;
  UNROLL for (int strip = 0; strip < K_STRIPS; strip++) {
    short8 k[4];  // two blocks of channels, of twice 8 keys each
    intel_sub_group_2d_block_read_16b_16r16x2c(SURFACE_OF(stream->k, stream->k.rows),
                                               (int2)(strip * STRIP_WORDS, tile.first), (private ushort*)k);
    UNROLL for (int j = 0; j < 4; j++) {
      scores.part[j % 2] = MAD_QK(k[j], query[2 * strip + j / 2], scores.part[j % 2]);
    }
  }
  return scores;
}

INLINE void set_weights(Weights* weights, const Stream* stream, Tile tile, int8 p) {
  stream->tiles[tile.place][unhoisted(LANE, tile.first)] = p;
}

// Output tile 2c + i holds queries 8i onwards, and channels 16c onwards.
INLINE void accumulate(Output* output, const Stream* stream, Tile run, Weights weights) {
  short8 p[RUN_TILES][2];  // keys, queries
  sub_group_barrier(CLK_LOCAL_MEM_FENCE);
  UNROLL for (int j = 0; j < 2 * RUN_TILES; j++) {
    const local ushort* rows = (const local ushort*)&stream->tiles[j / 2][j % 2 * TILE_ROWS];
    p[j / 2][j % 2] = as_short8(intel_sub_group_block_read_us8(rows));
  }
  UNROLL for (int strip = 0; strip < V_STRIPS; strip++) {
    int8 v[2][RUN_TILES];  // channels, keys
    intel_sub_group_2d_block_read_transform_16b_32r16x2c(SURFACE_OF(stream->v, run.end),
                                                         (int2)(strip * STRIP_WORDS, run.first), (private uint*)v);
    float8* four = output->tile + 4 * strip;
    UNROLL for (int t = 0; t < RUN_TILES; t++) {
      UNROLL for (int j = 0; j < 4; j++) four[j] = MAD_16(p[t][j % 2], v[j / 2][t], four[j]);
    }
  }
}

INLINE void rescale(Output* output, float factor) {
  float8 factors[2];
  UNROLL for (int m = 0; m < LANES; m++) factors[m / TILE_ROWS][m % TILE_ROWS] = sub_group_broadcast(factor, m);
  UNROLL for (int t = 0; t < OUT_TILES; t++) output->tile[t] *= factors[t % 2];
}

INLINE void store(Output* output, float factor, global char* out, int bytes, int pitch, int rows) {
  rescale(output, factor);
  UNROLL for (int t = 0; t < OUT_TILES; t++) {
    ushort tile[TILE_ROWS];
    UNROLL for (int m = 0; m < TILE_ROWS; m++) tile[m] = narrow(output->tile[t][m]);
    intel_sub_group_2d_block_write_16b_8r16x1c(out, bytes, min(rows, LANES), pitch,
                                               (int2)(t / 2 * LANES, t % 2 * TILE_ROWS), tile);
  }
}
