// The rounding pass of backends/int8.py: rotates groups of a row's channels, and rounds the row to int8.
//
// A work-group takes one row, and a sub-group 256 channels at a time, 16 to a lane. The rotation is one step for each
// base-4 digit of a channel's index: two within the lane, then one or two across lanes. The row is read twice, to find
// its scale and then, from the cache, to round it; so it may have any length.

#include "common.h"

#define SUB_GROUPS 4
#define WIDTH 16

// A step is y[i] = (x[i] + x[i ^ 1] + x[i ^ 2] - x[i ^ 3]) / 2. These two leave the halving to the caller.
INLINE void step_in_lane(float* x, const int stride) {
  UNROLL for (int i = 0; i < WIDTH; i++) {
    if (i / stride % 4) continue;
    float a = x[i] + x[i + stride], b = x[i] - x[i + stride];
    float c = x[i + 2 * stride] + x[i + 3 * stride], d = x[i + 2 * stride] - x[i + 3 * stride];
    x[i] = a + d, x[i + stride] = a - d, x[i + 2 * stride] = c + b, x[i + 3 * stride] = c - b;
  }
}

INLINE void step_across_lanes(float* x, const uint stride) {
  UNROLL for (int i = 0; i < WIDTH; i++) {
    float other = intel_sub_group_shuffle_xor(x[i], stride);
    x[i] = x[i] + other + intel_sub_group_shuffle_xor(x[i] - other, 2 * stride);
  }
}

// A lane past the row's end repeats the last group of 64, whose four lanes turn by themselves.
INLINE void rotated(float* x, const global uint8* row, int part, int parts) {
  uint8 words = row[part < parts ? part : parts - 4 + part % 4];
  bool wide = parts % LANES == 0;
  float halving = wide ? 1 / 16.0f : 1 / 8.0f;
  UNROLL for (int i = 0; i < WIDTH; i++) x[i] = widen(words[i / 2] >> 16 * (i % 2)) * halving;
  step_in_lane(x, 1);
  step_in_lane(x, 4);
  step_across_lanes(x, 1);
  if (wide) step_across_lanes(x, 4);
}

// Rows of `x` start on 32 bytes, `pitch` apart.
__attribute__((intel_reqd_sub_group_size(LANES), reqd_work_group_size(SUB_GROUPS * LANES, 1, 1)))
kernel void rounding(const global char* x, global char* values, global float* scales, long pitch, int channels,
                     float peak, int first_group) {
  local uint tops[SUB_GROUPS];
  long m = first_group + get_group_id(0);
  const global uint8* row = (const global uint8*)(x + m * pitch);
  int parts = channels / WIDTH;
  float y[WIDTH];

  uint top = 0;  // as bits, among which NaN is the largest
  for (int first = SUB_GROUP * LANES; first < parts; first += SUB_GROUPS * LANES) {
    rotated(y, row, first + LANE, parts);
    UNROLL for (int i = 0; i < WIDTH; i++) top = max(top, as_uint(fabs(y[i])));
  }
  tops[SUB_GROUP] = sub_group_reduce_max(top);
  barrier(CLK_LOCAL_MEM_FENCE);
  UNROLL for (int i = 0; i < SUB_GROUPS; i++) top = max(top, tops[i]);
  if (get_local_id(0) == 0) scales[m] = as_float(top) / peak;

  float factor = top ? peak / as_float(top) : 0;
  for (int first = SUB_GROUP * LANES; first < parts; first += SUB_GROUPS * LANES) {
    rotated(y, row, first + LANE, parts);
    uchar16 bytes;
    UNROLL for (int i = 0; i < WIDTH; i++) bytes[i] = rounded_byte(y[i], factor);
    if (first + LANE < parts) ((global uint4*)(values + m * channels))[first + LANE] = as_uint4(bytes);
  }
}
