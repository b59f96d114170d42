// Scores on the XMX engines for the sparse passes. Each lane holds a query, as in attention.cl. The keys lie in memory
// as dpas takes them, padded with zeros: [keys / 8, tiles of channels, 8, 32 bytes].

#include "sparse.h"

#define MAX_TILES (256 * 2 / TILE_BYTES)

#if LANES == 16
#define READ_TILE(at) as_short8(intel_sub_group_block_read_us8((const global ushort*)(at)))
#else
#define READ_TILE(at) as_int8(intel_sub_group_block_read8((const global uint*)(at)))
#endif

typedef struct {
  int8 tile[MAX_TILES];
  int bytes;
  bool in_int8;
} Query;

INLINE void load_query(Query* query, const global char* q, long row, int dim, bool in_int8) {
  query->bytes = in_int8 ? dim : 2 * dim, query->in_int8 = in_int8;
  const global int2* pieces = (const global int2*)(q + row * query->bytes);
#define PIECE(i) ((4 * d + i) * sizeof(int2) < query->bytes ? pieces[4 * d + i] : 0)
  UNROLL for (int d = 0; d < MAX_TILES; d++) query->tile[d] = (int8)(PIECE(0), PIECE(1), PIECE(2), PIECE(3));
}

// The query's products with the 8 keys from `first` on.
INLINE float8 products(const Query* query, const global char* keys, long first) {
  keys += first * (query->bytes + TILE_BYTES - 1 & -TILE_BYTES);
#define EACH_TILE(most) UNROLL for (int d = 0; d < (most); d++) if (d * TILE_BYTES < query->bytes)
#define KEYS READ_TILE(keys + d * TILE_ROWS * TILE_BYTES)
  if (query->in_int8) {
    int8 sums = 0;
    EACH_TILE(MAX_TILES / 2) sums = MAD_8(KEYS, query->tile[d], sums);
    return convert_float8(sums);
  }
  float8 sums = 0;
  EACH_TILE(MAX_TILES) sums = MAD_16(KEYS, query->tile[d], sums);
  return sums;
}
