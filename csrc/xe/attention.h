// Tile sizes and types that attention.cl and both its families share.

#include "common.h"

#define STEP 32
#define STEPS_PER_BLOCK (KEY_BLOCK / STEP)
#define SUB_GROUPS (QUERY_BLOCK / LANES)

#define TILE_KEYS 16
#define QK_TILES (HEAD_DIM * (INT8 ? 1 : 2) / TILE_BYTES)

// Q and the output together get 192 of the 256 registers. Where they need more, each work-group computes only
// a slice of OUT_DIM of the output's channels.
#define OUT_BYTES (2 * OUT_DIM)
#define OUT_TILES (OUT_DIM / TILE_ROWS)

typedef struct {
  float8 tile[OUT_TILES];
} Output;

// 16 keys: tile `place` of an even or odd step. They start at `first`, and none exists from `end` on.
typedef struct {
  int parity, place, first, end;
  int changing;  // for `unhoisted`, and the same through one turn of the loop
} Tile;

#if INT8
typedef int8 ScoreTile;
#define MAD_QK MAD_8
#else
typedef float8 ScoreTile;
#define MAD_QK MAD_16
#endif

// K times Q for a tile of keys: in each lane, its query's product with each key.
typedef struct {
  ScoreTile part[TILE_KEYS / TILE_ROWS];
} Scores;
