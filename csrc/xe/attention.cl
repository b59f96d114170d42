// Flash attention on the XMX engines.
// backends/xe/modules.py defines HEAD_DIM, OUT_DIM and INT8.
//
// A work-group takes one block of 128 queries of one head. It fetches keys in steps of 32, and scores them
// in tiles of 16. Scores are computed transposed, K times Q, so that each lane holds one query: its row of
// Q, its scores, its shift and its sum. Softmax never crosses lanes.
//
// The usual path takes no maximum and rescales nothing. It keeps the shift that it has, which is an earlier
// score of the row, and checks that the weights stayed small. If they did not, and wherever a mask applies,
// the careful path applies the mask, raises the shift and rescales the output.
//
// attention_simd16.h and attention_simd8.h bring K and V to the engines, and lay the output out. Both define:
//   WHOLE_TURN                 how many whole steps one turn of their loop takes
//   RUN_TILES                  how many tiles' weights multiply V at once
//   Shared, Stream             local memory, and a sub-group's view of it and of K and V
//   open_stream, has_work      set a Stream up; whether the sub-group takes part in the products
//   must_branch                whether this lane takes a branch, given whether it needs it itself
//   park_query, recall_query   keep a part of Q out of the registers between runs
//   fetch                      meet the work-group, and together bring the next step's keys near
//   score                      K times Q, for a tile
//   set_weights, accumulate    collect a run's weights; add their product with V to the output
//   rescale, store             multiply each query's output by its lane's factor; and write it out

#include "attention.h"
#if LANES == 16
#include "attention_simd16.h"
#else
#include "attention_simd8.h"
#endif

// A run of one tile leaves its scores in registers, so the careful path then needs no product of its own.
#define KEEPS_SCORES (RUN_TILES == 1)
// The most that a run's weights may sum to on the usual path; inside fp16's range.
#define MAX_RUN_SUM 8192.0f
// The careful path lets a score pass the shift by this much. A whole run of such scores is within MAX_RUN_SUM.
#define MARGIN 4.0f
// Past this, folding the shift into a multiply-add loses digits, so the usual path is closed.
#define MAX_SHIFT 4096.0f

enum { NO_MASK, BOOL_MASK, HALF_MASK, FLOAT_MASK };

// The steps of one query block. Its `whole` ones are numbered from 0, in pairs, and its edge ones from -1 down.
typedef struct {
  const global int* index;  // null when the blocks come in order
  const global float* k_scale;
  int whole, total, keys, edge_end, queries;
  int step, first;  // the next one, which is fetched already, and its first key
} Walk;

// What limits a sub-group's queries in edge steps. Strides are in bytes.
typedef struct {
  const global char* base;
  long stride_m, stride_n;
  int kind, first_m, last_m;
  bool causal;
} Mask;

// A sub-group's state. Its floats differ from lane to lane, and a score is a product times `factor`.
typedef struct {
  int8 query[QK_TILES];
  Output output;
  Weights weights;
  float factor, shift, offset, sum;
} Rows;

// The walk starts again after its last step, so that there is always one to fetch.
INLINE int first_key(const Walk* walk, int step) {
  uint place = step < 0 ? walk->total + step : step < walk->whole ? step : 0, block = place / STEPS_PER_BLOCK;
  return (walk->index ? walk->index[block] : block) * KEY_BLOCK + place % STEPS_PER_BLOCK * STEP;
}

INLINE int end_of(const Walk* walk, bool edge) { return edge ? walk->edge_end : walk->keys; }

INLINE Tile later(Tile tile, int tiles) {
  return (Tile){tile.parity, tile.place + tiles, tile.first + tiles * TILE_KEYS, tile.end, tile.changing};
}

// Channels past the row's end are zero.
INLINE void load_query(int8* query, const global int8* row, int bytes) {
  UNROLL for (int d = 0; d < QK_TILES; d++) query[d] = d * TILE_BYTES < bytes ? row[d] : 0;
}

INLINE void read_mask(float* s, const Mask* mask, uint m, Tile tile, const int kind) {
  const global char* at = mask->base + m * mask->stride_m + max(min(tile.first, tile.end - 1), 0) * mask->stride_n;
  UNROLL for (int i = 0; i < TILE_KEYS; i++) {
    if (kind == BOOL_MASK) s[i] = *at ? s[i] : -INFINITY;
    if (kind == HALF_MASK) s[i] += widen(*(const global ushort*)at);
    if (kind == FLOAT_MASK) s[i] += *(const global float*)at;
    at += tile.first + i + 1 < tile.end ? mask->stride_n : 0;
  }
}

INLINE void apply_mask(float* s, const Mask* mask, Tile tile) {
  int m = min(mask->first_m + unhoisted(LANE, tile.first), mask->last_m);
  if (mask->kind == BOOL_MASK) read_mask(s, mask, m, tile, BOOL_MASK);
  if (mask->kind == HALF_MASK) read_mask(s, mask, m, tile, HALF_MASK);
  if (mask->kind == FLOAT_MASK) read_mask(s, mask, m, tile, FLOAT_MASK);
  int allowed = (mask->causal ? min(tile.end, m + 1) : tile.end) - tile.first;
  UNROLL for (int i = 0; i < TILE_KEYS; i++) s[i] = i < allowed ? s[i] : -INFINITY;
}

// The shift as the usual path takes it, or NaN if that path is closed.
INLINE float offset_of(float shift) { return fabs(shift) <= MAX_SHIFT ? -shift * M_LOG2E_F : NAN; }

// Raises the shift to the largest of `s` if any query needs it, and says whether it did.
INLINE bool raise_shift(Rows* rows, const float* s) {
  float top = rows->shift;
  UNROLL for (int i = 0; i < TILE_KEYS; i++) top = fmax(top, s[i]);
  if (!must_branch(top - rows->shift > MARGIN)) return false;
  float shrink = native_exp2((rows->shift - top) * M_LOG2E_F);
  rescale(&rows->output, shrink);
  rows->shift = top;
  rows->offset = offset_of(top);
  rows->sum *= shrink;
  return true;
}

// Given a `zero` that the compiler cannot see through, the scores stay where the product left them until they are
// read here. Otherwise it copies them out on the usual path, in case the careful one wants them.
INLINE void unpack(float* s, const Scores* scores, int zero) {
  UNROLL for (int i = 0; i < TILE_KEYS; i++) s[i] = scores->part[i / TILE_ROWS][i % TILE_ROWS + zero];
}

// exp2(s * factor + offset), rounded to 16 bits and paired up as dpas wants it. The two forms are the same, and each
// family's compiler makes needless copies for the other.
INLINE int8 weigh(const float* s, float factor, float offset) {
#define WEIGHT(i) native_exp2(fma(s[i], factor, offset))
#if LANES == 16
  int8 p;
  UNROLL for (int j = 0; j < TILE_KEYS / 2; j++) p[j] = narrow_pair(WEIGHT(2 * j), WEIGHT(2 * j + 1));
#else
  ushort16 p;
  UNROLL for (int i = 0; i < TILE_KEYS; i++) p[i] = narrow(WEIGHT(i));
#endif
  return as_int8(p);
}

// Each path sets the weights of the run that starts at `run`, and returns their sum. It sums them as rounded,
// since the output is made of those: here, by multiplying them with a row of ones.
INLINE float usual_path(Scores* scores, Rows* rows, const Stream* stream, Tile run) {
  float sum = 0, offset = LANES == 8 ? rows->offset : offset_of(rows->shift);  // 16 lanes have no register for it
  recall_query(stream, rows->query, run);
  UNROLL for (int t = 0; t < RUN_TILES; t++) {
    *scores = score(stream, later(run, t), rows->query);
    float s[TILE_KEYS];
    unpack(s, scores, 0);
    int8 p = weigh(s, rows->factor * M_LOG2E_F, offset);
    sum = MAD_16(ROW_OF_ONES, p, sum);
    set_weights(&rows->weights, stream, later(run, t), p);
  }
  return sum;
}

// Scores stay in natural units until the shift is off them: log2(e) would overflow a mask's lowest value.
INLINE float careful_path(Scores scores, Rows* rows, const Stream* stream, Tile run, const Mask* mask, bool edge) {
  float sum = 0;
  NO_UNROLL for (int t = 0; t < RUN_TILES; t++) {
    Tile tile = later(run, t);
    if (!KEEPS_SCORES) {
      recall_query(stream, rows->query, run);
      scores = score(stream, tile, rows->query);
    }
    float s[TILE_KEYS];
    unpack(s, &scores, KEEPS_SCORES && !edge ? unhoisted(0, tile.first) : 0);
    UNROLL for (int i = 0; i < TILE_KEYS; i++) s[i] *= rows->factor;
    if (edge) apply_mask(s, mask, tile);
    if (raise_shift(rows, s) && t > 0) {
      t = -1;  // start again, since the run's earlier weights are stale
      sum = 0;
    } else {
      UNROLL for (int i = 0; i < TILE_KEYS; i++) s[i] -= rows->shift;
      int8 p = weigh(s, M_LOG2E_F, 0);
      UNROLL for (int j = 0; j < TILE_KEYS / 2; j++) sum += widen(p[j]) + widen(p[j] >> 16);
      set_weights(&rows->weights, stream, tile, p);
    }
  }
  return sum;
}

INLINE void attend_run(Rows* rows, const Stream* stream, Tile run, const Mask* mask, bool edge) {
  Scores scores;
  float sum;
  bool careful = edge;
  if (!edge) {
    sum = usual_path(&scores, rows, stream, run);
    careful = must_branch(!(sum <= MAX_RUN_SUM));
  } else if (KEEPS_SCORES) {
    scores = score(stream, run, rows->query);
  }
  if (careful) sum = careful_path(scores, rows, stream, run, mask, edge);
  rows->sum += sum;
  accumulate(&rows->output, stream, run, rows->weights);
}

// All the edge steps, or all the whole ones.
INLINE void attend_steps(Rows* rows, const Stream* stream, Walk* walk, const Mask* mask, float scale, bool edge) {
  int turn = edge ? 1 : WHOLE_TURN;
  for (; walk->step < (edge ? 0 : walk->whole); walk->step += turn) {
    int first = walk->first;
    walk->first = first_key(walk, walk->step + turn);
    rows->factor = INT8 ? scale * walk->k_scale[(uint)first / KEY_BLOCK] : scale;
    UNROLL for (int i = 0; i < turn; i++) {
      Tile tile = {edge ? walk->step & 1 : i, 0, first + i * STEP, end_of(walk, edge), first};
      int ahead = i + 1 < turn ? tile.first + STEP : walk->first;
      fetch(stream, ahead, end_of(walk, edge && walk->step < -1), tile.parity ^ 1, !edge);
      if (!has_work(walk->queries, tile)) continue;
      UNROLL for (int t = 0; t < STEP / TILE_KEYS; t += RUN_TILES) attend_run(rows, stream, later(tile, t), mask, edge);
    }
  }
}

// Strides are in bytes. A pointer that is not used may be null.
__attribute__((intel_reqd_sub_group_size(LANES), reqd_work_group_size(QUERY_BLOCK, 1, 1)))
kernel void attention(const global char* q, const global char* k, const global char* v, global char* out,
                      global float* lse, const global char* mask_base, const global int* index,
                      const global int* counts, const global int* key_end, const global float* q_scale,
                      const global float* k_scale,
                      long q_b, long q_h, long q_m, long k_b, long k_h, long v_b, long v_h,
                      long mask_b, long mask_h, long mask_m, long mask_n,
                      long index_b, long index_h, long index_m, long counts_b, long counts_h, long counts_m,
                      int k_pitch, int v_pitch, int qk_bytes, int v_bytes, int queries, int keys, int heads,
                      int kv_heads, int mask_kind, int causal, int listed, int has_key_end, float scale,
                      int first_group) {
  local Shared shared __attribute__((aligned(64)));

  // Neighbouring groups share K and V, and under the causal rule the longest start first.
  uint group = first_group + get_group_id(0);
  uint slices = OUT_DIM == HEAD_DIM ? 1 : (v_bytes + OUT_BYTES - 1u) / OUT_BYTES;
  uint blocks = (queries + QUERY_BLOCK - 1u) / QUERY_BLOCK;
  int slice = group % slices, block = blocks - 1 - group / slices % blocks;
  int h = group / slices / blocks % heads, b = group / slices / blocks / heads, kv_h = h / (heads / kv_heads);
  int first_query = block * QUERY_BLOCK, first_m = first_query + SUB_GROUP * LANES;
  int m = min(first_m + LANE, queries - 1);  // spare lanes repeat the last query

  // The counts go through local memory: see pairs.h. They borrow it, since more would fit fewer work-groups.
  local int2* steps = (local int2*)&shared;
  if (get_local_id(0) == 0 && listed) {
    *steps = vload2(0, counts + (b * counts_b + h * counts_h + block * counts_m) / sizeof(int)) * STEPS_PER_BLOCK;
  } else if (get_local_id(0) == 0) {
    int whole = mask_kind ? 0 : causal ? min(keys, first_query) : keys;
    int total = causal ? min(keys, first_query + QUERY_BLOCK) : keys;
    *steps = (int2)(whole / KEY_BLOCK * STEPS_PER_BLOCK, (total + STEP - 1) / STEP);
  }
  barrier(CLK_LOCAL_MEM_FENCE);
  Walk walk = {.whole = steps->x, .total = steps->y, .keys = keys, .queries = queries - first_query};
  barrier(CLK_LOCAL_MEM_FENCE);
  walk.index = listed ? index + (b * index_b + h * index_h + block * index_m) / sizeof(int) : 0;
  walk.edge_end = has_key_end ? min(key_end[b], keys) : keys;
  Mask mask = {mask_base + b * mask_b + h * mask_h, mask_m, mask_n, mask_kind, first_m, queries - 1, causal};

  int first_byte = slice * OUT_BYTES, out_bytes = min(v_bytes - first_byte, OUT_BYTES);
  Stream stream = open_stream(&shared, (Matrix){k + b * k_b + kv_h * k_h, qk_bytes, keys, k_pitch},
                              (Matrix){v + b * v_b + kv_h * v_h + first_byte, out_bytes, keys, v_pitch});
  if (INT8) {
    scale *= q_scale[((long)b * heads + h) * queries + m];
    walk.k_scale = k_scale + ((long)b * kv_heads + kv_h) * ((keys + KEY_BLOCK - 1) / KEY_BLOCK);
  }

  Rows rows;
  load_query(rows.query, (const global int8*)(q + b * q_b + h * q_h + m * q_m), qk_bytes);
  park_query(&stream, rows.query);
  UNROLL for (int t = 0; t < OUT_TILES; t++) rows.output.tile[t] = 0;
  rows.shift = -FLT_MAX;
  rows.offset = NAN;
  rows.sum = 0;

  // The edge steps come first, so that what only they need is out of the registers in the loop that counts.
  walk.step = walk.whole - walk.total;
  if (walk.total > 0) {
    walk.first = first_key(&walk, walk.step);
    fetch(&stream, walk.first, end_of(&walk, walk.step < 0), walk.step & 1, false);
  }
#if WHOLE_TURN > 1
  attend_steps(&rows, &stream, &walk, &mask, scale, true);
  attend_steps(&rows, &stream, &walk, &mask, scale, false);
#else  // a copy of the loop for each kind would spill
  NO_UNROLL for (int edge = 1; edge >= 0; edge--) attend_steps(&rows, &stream, &walk, &mask, scale, edge);
#endif

  int own_rows = queries - first_m;
  if (own_rows <= 0) return;
  long position = ((long)b * queries + first_m) * heads + h;
  bool empty = rows.sum == 0;
  store(&rows.output, empty ? 0 : 1 / rows.sum, out + position * v_bytes + first_byte, out_bytes, heads * v_bytes,
        own_rows);
  if (LANE < own_rows && slice == 0) lse[position + LANE * heads] = empty ? -INFINITY : rows.shift + log(rows.sum);
}
