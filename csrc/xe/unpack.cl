// `Passes.unpack`: mixes the fill into the kept blocks' result, restores the caller's order, and rates each row.
//
// A work-group takes one block of 128 queries of one head. First each lane holds a query, as in attention.cl, and the
// XMX engines score it against the far key of every block. Then a sub-group moves its rows in turn, with a lane for
// each chunk of channels.

#include "tiles.h"

#define FAR_KEY_SUSPICION 1e4f
#define MOST_SUSPICION 1e3f

// The best product among the far keys of the skipped blocks, times `scale` and the keys' own.
INLINE float best_skipped(const Query* query, const global char* far, const global float* k_scales,
                          const global float* scores, int count, float threshold, float scale) {
  float best = -INFINITY;
  for (int first = 0; first < count; first += LANES) {
    int n = min(first + LANE, count - 1);
    float factor = query->in_int8 ? scale * k_scales[n] : scale;
    float bias = first + LANE < count && scores[n] > -INFINITY && scores[n] < threshold ? 0 : -INFINITY;
    UNROLL for (int key = 0; key < LANES; key += TILE_ROWS) {
      float8 s = products(query, far, first + key);
      UNROLL for (int i = 0; i < TILE_ROWS; i++) {
        best = fmax(best, fma(s[i], sub_group_broadcast(factor, key + i), sub_group_broadcast(bias, key + i)));
      }
    }
  }
  return best;
}

// `far` holds each head's far keys as tiles, in whole sub-groups. The scales are null unless in int8.
__attribute__((intel_reqd_sub_group_size(LANES), reqd_work_group_size(QUERY_BLOCK, 1, 1)))
kernel void unpack(global char* out, global float* risks, const global char* kept, const global float* kept_lse,
                   const global char* q, const global float* q_scales, const global char* far,
                   const global float* k_scales, const global float* offsets, const global float* distances,
                   const global float* scores, const global float* block_lse, const global float* fill,
                   const global float* fill_mass, const global float* thresholds, const global long* order, long far_h,
                   int queries, int count, int heads, int dim, float scale, int first_group) {
  uint group = first_group + get_group_id(0), h = group % heads, block = group / heads;
  int first_m = block * QUERY_BLOCK + SUB_GROUP * LANES, m = min(first_m + LANE, queries - 1);
  if (first_m >= queries) return;
  long own_block = (long)h * ((queries + QUERY_BLOCK - 1u) / QUERY_BLOCK) + block;
  long place = own_block * QUERY_BLOCK + m % QUERY_BLOCK;

  bool in_int8 = q_scales != 0;
  Query query;
  load_query(&query, q, place, dim, in_int8);
  k_scales += (long)h * count;
  float best = best_skipped(&query, far + h * far_h, k_scales, scores + own_block * count, count, thresholds[h], scale);
  if (in_int8) best *= q_scales[(long)h * queries + m];

  float skipped = fill_mass[own_block] + block_lse[own_block] + offsets[place];
  float own = kept_lse[(long)m * heads + h], top = fmax(skipped, own);
  float lse = skipped == -INFINITY && own == -INFINITY ? -1 / TINY : top + log1p(exp(-fabs(skipped - own)));
  lse = lse < -1 / TINY ? -1 / TINY : lse;
  float share = exp(skipped - lse), taken = 1 / (1 + exp(lse - best)), size;

  NO_UNROLL for (int t = 0; t < min(queries - first_m, LANES); t++) {
    const global char* from = kept + ((long)(first_m + t) * heads + h) * dim * 2;
    global char* to = out + (order[first_m + t] * heads + h) * dim * 2;
    float weight = sub_group_broadcast(share, t), squares = 0;
    for (int d = LANE * CHUNK; d < dim; d += LANES * CHUNK) {
      float8 x = load_chunk(from + 2 * d, in_int8);
      x = fma(vload8(0, fill + own_block * dim + d) - x, weight, x);
      store_chunk(to + 2 * d, x, false);
      squares += total(x * x);
    }
    squares = sub_group_reduce_add(squares);
    if (LANE == t) size = squares;
  }

  if (first_m + LANE >= queries) return;
  float suspicion = pown(distances[place], 8) + FAR_KEY_SUSPICION * taken * taken;
  long each = (long)heads * queries;
  risks += (long)h * queries + order[m];
  risks[0] = size, risks[each] = share, risks[2 * each] = suspicion > MOST_SUSPICION ? MOST_SUSPICION : suspicion;
}
