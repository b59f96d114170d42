// Products on 8 lanes, whose first factor lies in local memory.
//
// PAIRED is for Arc A-series. There two sub-groups multiply as a pair (dpasw): each reads half of the first factor,
// which then serves both. A pair is two fused vector engines, and the compiler unfuses them if it sees a dpas under
// any condition that may differ between sub-groups or work-groups. So every sub-group makes every product, even with
// nothing to multiply, and a loop's bounds are arguments or come from local memory.

typedef struct {
  uint word[TILE_ROWS][LANES];
} StagedTile;

#if PAIRED
typedef int4 Operand;
#define READ_OPERAND(rows) as_int4(intel_sub_group_block_read4(rows))
#define MULTIPLY_8 SPLIT_MAD_8
#define MULTIPLY_16 SPLIT_MAD_16
// Of what this sub-group reads of a tile. The specification does not say which sub-groups pair up, so a product of
// their numbers asks the hardware.
INLINE int first_row(void) {
  int8 rows = SPLIT_MAD_8((int4)SUB_GROUP, (int8)(1, 0, 0, 0, 0, 0, 0, 0), (int8)0);
  return sub_group_broadcast(rows.s0, 0) == SUB_GROUP ? 0 : TILE_ROWS / 2;
}
#else
typedef int8 Operand;
#define READ_OPERAND(rows) as_int8(intel_sub_group_block_read8(rows))
#define MULTIPLY_8 MAD_8
#define MULTIPLY_16 MAD_16
INLINE int first_row(void) { return 0; }
#endif
