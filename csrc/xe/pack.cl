// `Passes.pack`: reorders Q, K and V, rounds Q and K to int8, and takes their blocks' means and distances.
// backends/xe/modules.py defines HEAD_DIM.
//
// A work-group takes 64 tokens of one head of Q, K or V, and each sub-group 16 of them in turn, with a lane for each
// chunk of channels. The tokens are read for their means, and then again from the cache. What is found of a token is
// kept by the work-item of its number.

#include "sparse.h"

#define SUB_GROUPS (KEY_BLOCK / LANES)
#define PARTS (HEAD_DIM / (LANES * CHUNK))
#define EACH_PART UNROLL for (int p = 0; p < PARTS; p++)
#define CHANNEL ((p * LANES + LANE) * CHUNK)
#define INT8_MAX 127

enum { Q, K, V };

// A token, or a vector of weights. Channels past the head dim are zero.
typedef struct {
  float8 part[PARTS];
} Row;

INLINE Row load_vector(const global float* at, int dim) {
  Row x;
  EACH_PART x.part[p] = CHANNEL < dim ? vload8(0, at + CHANNEL) : 0;
  return x;
}

INLINE Row load_token(const global char* at, int dim, Row centre, bool centred) {
  Row x;
  EACH_PART x.part[p] = CHANNEL < dim ? fma(centre.part[p], -(float)centred, load_chunk(at + 2 * CHANNEL, false)) : 0;
  return x;
}

INLINE void store_mean(global char* means, long row, Row x, int dim, bool bf16) {
  EACH_PART {
    if (CHANNEL < dim && bf16) store_chunk(means + 2 * (row * dim + CHANNEL), x.part[p], true);
    if (CHANNEL < dim && !bf16) vstore8(x.part[p], 0, (global float*)means + row * dim + CHANNEL);
  }
}

INLINE void store_int8(global char* at, Row x, float scale, int dim) {
  EACH_PART {
    uchar8 bytes;
    UNROLL for (int i = 0; i < CHUNK; i++) bytes[i] = rounded_byte(x.part[p][i], 1 / scale);
    if (CHANNEL < dim) *(global uint2*)(at + CHANNEL) = as_uint2(bytes);
  }
}

INLINE float8 squared(float8 x) { return x * x; }

// A sum over the channels.
#define SUM(term) ({ float sum = 0; EACH_PART sum += total(term); sub_group_reduce_add(sum); })

// x times `rotation`, as a fast Hadamard transform of each `dim & -dim` channels. A set bit of `signs` is a minus.
INLINE Row rotated(Row x, uint signs, int dim) {
  int group = dim & -dim;
  EACH_PART {
    float8 y = x.part[p] * rsqrt((float)group);
    UNROLL for (int i = 0; i < CHUNK; i++) y[i] = as_float(as_uint(y[i]) ^ (signs << (31 - p * CHUNK - i) & 1u << 31));
    y = (float8)(y.even + y.odd, y.even - y.odd);  // thrice, this is the transform of 8, back in order
    y = (float8)(y.even + y.odd, y.even - y.odd);
    y = (float8)(y.even + y.odd, y.even - y.odd);
    UNROLL for (uint stride = 1; stride < LANES; stride *= 2) {
      if (stride * CHUNK >= group) break;
      float sign = LANE & stride ? -1 : 1;
      UNROLL for (int i = 0; i < CHUNK; i++) y[i] = fma(y[i], sign, intel_sub_group_shuffle_xor(y[i], stride));
    }
    x.part[p] = y;
  }
#if PARTS == 2
  if (group == HEAD_DIM) x = (Row){{x.part[0] + x.part[1], x.part[0] - x.part[1]}};
#endif
  return x;
}

// As bits, among which NaN is the largest.
INLINE uint largest(Row x) {
  uint top = as_uint(TINY);
  EACH_PART UNROLL for (int i = 0; i < CHUNK; i++) top = max(top, as_uint(fabs(x.part[p][i])));
  return sub_group_reduce_max(top);
}

// Strides are in bytes, and rows start on 16. `limit` is where `_log_mean_exp` turns linear.
__attribute__((intel_reqd_sub_group_size(LANES), reqd_work_group_size(KEY_BLOCK, 1, 1)))
kernel void pack(global char* q_out, global char* k_out, global char* v_out, global float* q_scales,
                 global float* k_scales, global char* q_means, global char* v_means, global char* far_keys,
                 global float* peaks, global float* offsets, global float* distances,
                 const global char* q, const global char* k, const global char* v,
                 const global float* q_variance, const global float* q_mean, const global float* k_variance,
                 const global float* k_mean, const global long* q_order, const global long* k_order,
                 const global float* rotation, long q_m, long q_h, long k_n, long k_h, long v_n, long v_h, int queries,
                 int q_blocks, int k_blocks, int heads, int kv_heads, int dim, int bf16_means, float scale, float limit,
                 int first_group) {
  local Row sums[SUB_GROUPS][LANES];
  local float found[KEY_BLOCK];
  local uint tops[SUB_GROUPS];

  // Neighbouring groups take the heads of the same tokens, which lie together.
  uint group = first_group + get_group_id(0), h = group % heads, kv_h = h / (heads / kv_heads), block = group / heads;
  int kind = block < q_blocks ? Q : block < q_blocks + k_blocks ? K : V, blocks = kind == Q ? q_blocks : k_blocks;
  block -= kind == Q ? 0 : q_blocks + (kind - K) * k_blocks;
  long own_block = (long)h * blocks + block, first = own_block * KEY_BLOCK + SUB_GROUP * LANES;
  const global char* source = kind == Q ? q + h * q_h : kind == K ? k + kv_h * k_h : v + kv_h * v_h;
  const global long* order = (kind == Q ? q_order : k_order) + block * KEY_BLOCK;
  long pitch = kind == Q ? q_m : kind == K ? k_n : v_n;
  global char* out = kind == Q ? q_out : kind == K ? k_out : v_out;
  bool in_int8 = q_scales != 0, rounds = in_int8 && kind != V;
#define TOKEN(t) (source + order[SUB_GROUP * LANES + (t)] * pitch)
#define LOAD(t) load_token(TOKEN(t), dim, centre, rounds && kind == K)

  Row centre = load_vector(k_mean + kv_h * dim, dim), mean;
  uint signs = 0, top = 0;
  EACH_PART {
    mean.part[p] = 0;
    if (CHANNEL < dim) NO_UNROLL for (int i = 0; i < CHUNK; i++) {
      signs |= (uint)(rotation[(CHANNEL + i) * dim + (CHANNEL & -(dim & -dim))] < 0) << (p * CHUNK + i);
    }
  }
  _Pragma("unroll 4") for (int t = 0; t < LANES; t++) {  // several loads in flight
    Row x = LOAD(t);
    EACH_PART mean.part[p] += x.part[p];
  }
  if (rounds && kind == K) {
    NO_UNROLL for (int t = 0; t < LANES; t++) top = max(top, largest(rotated(LOAD(t), signs, dim)));
  }
  sums[SUB_GROUP][LANE] = mean;
  tops[SUB_GROUP] = top;
  barrier(CLK_LOCAL_MEM_FENCE);
  EACH_PART {
    mean.part[p] = 0;
    UNROLL for (int i = 0; i < SUB_GROUPS; i++) mean.part[p] += sums[i][LANE].part[p] / KEY_BLOCK;
  }
  if (SUB_GROUP == 0 && kind != K) {
    store_mean(kind == Q ? q_means : v_means, own_block, rounds ? rotated(mean, signs, dim) : mean, dim, bf16_means);
  }
  UNROLL for (int i = 0; i < SUB_GROUPS; i++) top = max(top, tops[i]);

  Row weights = load_vector(kind == Q ? k_variance + kv_h * dim : q_variance + h * dim, dim);
  if (kind == K) {
    Row shift = load_vector(q_mean + h * dim, dim);
    EACH_PART weights.part[p] = fma(shift.part[p], shift.part[p], weights.part[p]);
  }
  if (kind == V) EACH_PART weights.part[p] = 1;
  float distance, deviation, offset = 0, step;
  NO_UNROLL for (int t = 0; t < LANES; t++) {
    Row x = LOAD(t);
#define KEEP(name, value) { float all = value; if (LANE == t) name = all; }
    KEEP(distance, SUM(squared(x.part[p] - mean.part[p]) * weights.part[p]));
    if (kind == Q) KEEP(deviation, SUM(squared(x.part[p]) * weights.part[p]));
    if (kind == Q && !in_int8) KEEP(offset, SUM(x.part[p] * centre.part[p]));
    if (rounds) {
      x = rotated(x, unhoisted(signs, order[t]), dim);
      float own_step = as_float(kind == Q ? largest(x) : top) / INT8_MAX;
      KEEP(step, own_step);
      store_int8(out + (first + t) * dim, x, own_step, dim);
    } else EACH_PART if (CHANNEL < dim) {
      store_chunk(out + 2 * ((first + t) * dim + CHANNEL), load_chunk(TOKEN(t) + 2 * CHANNEL, false), in_int8);
    }
  }

  found[get_local_id(0)] = kind == Q ? log(distance + TINY) : distance;
  barrier(CLK_LOCAL_MEM_FENCE | CLK_GLOBAL_MEM_FENCE);  // the far key is read back
  float4 all = (float4)(found[LANE], found[LANE + LANES], found[LANE + 2 * LANES], found[LANE + 3 * LANES]);
  if (kind == Q) {
    float usual = sub_group_reduce_add(total((float8)(all, (float4)0))) / KEY_BLOCK;
    distances[first + LANE] = exp(found[get_local_id(0)] - usual);
    deviation = sqrt(deviation) * fabs(scale);
    float spread = deviation < limit ? deviation * deviation / 2 : limit * (deviation - limit / 2);
    offsets[first + LANE] = fma(offset, scale, spread);
    int m = block * KEY_BLOCK + get_local_id(0);
    if (in_int8 && m < queries) q_scales[(long)h * queries + m] = step;
  } else if (SUB_GROUP == 0) {
    uint4 bits = as_uint4(fabs(all));
    uint peak = sub_group_reduce_max(max(max(bits.x, bits.y), max(bits.z, bits.w))), place = KEY_BLOCK;
    UNROLL for (int i = SUB_GROUPS - 1; i >= 0; i--) place = bits[i] == peak ? i * LANES + LANE : place;
    place = sub_group_reduce_min(place);
    if (LANE == 0) peaks[(kind == V) * (long)heads * blocks + own_block] = log(as_float(peak) + TINY);
    if (kind == V) return;
    int pieces = dim * (in_int8 ? 1 : 2) / sizeof(uint2);
    const global uint2* far = (const global uint2*)k_out + (first + place) * pieces;
    for (int i = LANE; i < pieces; i += LANES) ((global uint2*)far_keys)[own_block * pieces + i] = far[i];
    if (LANE == 0 && in_int8) k_scales[own_block] = step;
  }
}
