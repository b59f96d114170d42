// `Passes.score_blocks`: the log mass of each query block's mean for each block of keys.
//
// A work-group takes 128 means of one head, one to a lane, and a run of key blocks, which it shares in the cache.

#include "tiles.h"

// `q` holds the means in the dtype of `k`, and `factors` and `shifts` are [H, M]. `k_scales` is null unless in int8.
__attribute__((intel_reqd_sub_group_size(LANES), reqd_work_group_size(QUERY_BLOCK, 1, 1)))
kernel void score_blocks(global float* blocks, const global char* q, const global char* k, const global float* k_scales,
                         const global float* factors, const global float* shifts, int rows, int count, int run, int dim,
                         int first_group) {
  uint group = first_group + get_group_id(0), across = (rows + QUERY_BLOCK - 1u) / QUERY_BLOCK;
  uint runs = (count + run - 1u) / run, h = group / across / runs;
  int first_m = group % across * QUERY_BLOCK + SUB_GROUP * LANES, first = group / across % runs * run;
  if (first_m >= rows) return;
  long row = (long)h * rows + min(first_m + LANE, rows - 1);  // spare lanes repeat the last mean
  Query query;
  load_query(&query, q, row, dim, k_scales != 0);

  for (int n = first; n < min(first + run, count); n++) {
    long block = (long)h * count + n;
    float factor = k_scales ? factors[row] * k_scales[block] : factors[row], top = -FLT_MAX, sum = 0;
    NO_UNROLL for (int key = 0; key < KEY_BLOCK; key += TILE_ROWS) {
      float8 s = products(&query, k, block * KEY_BLOCK + key) * factor;
      float raised = top;
      UNROLL for (int i = 0; i < TILE_ROWS; i++) raised = fmax(raised, s[i]);
      sum = fma(sum, native_exp(top - raised), total(native_exp(s - raised)));
      top = raised;
    }
    if (first_m + LANE < rows) blocks[row * count + n] = top + log(sum) - shifts[row];
  }
}
