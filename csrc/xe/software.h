// The built-ins of builtins.h in plain OpenCL C, as the Khronos specifications define them.
//
// The twin includes this file. Without -DTWIN it compiles by itself, to be linked with the shipped SPIR-V.
// A block read or write that breaks one of its specification's restrictions gives NaN.

#pragma OPENCL EXTENSION cl_khr_fp16 : enable

#define BUILTIN __attribute__((overloadable, noinline))
#define HELPER static inline __attribute__((overloadable, always_inline))
#define POISON 0x7fff  // NaN in both formats
#define EACH(i, count) _Pragma("unroll") for (int i = 0; i < (count); i++)
#define LOOP(i, count) _Pragma("nounroll") for (int i = 0; i < (count); i++)
#define SELF ((int)get_sub_group_local_id())

// ---- cl_intel_subgroup_matrix_multiply_accumulate ----

// What a lane holds of one row of A.
#if LANES == 16
typedef short Word;
typedef short8 Words;
#else
typedef int Word;
typedef int8 Words;
#endif

// Element `i` of a word: lower-numbered elements are in the lower bits.
HELPER float bf16_at(uint word, int i) { return as_float(word >> 16 * i << 16); }
HELPER float f16_at(uint word, int i) { return as_half((ushort)(word >> 16 * i)); }
HELPER int i8_at(uint word, int i) { return (char)(word >> 8 * i); }

// The lanes, in order, hold the `depth` elements of a row of A. The words of `b`, in order, hold those of this
// lane's column of B. The result has this lane's column, and a row in each component.
#define MAD(format, depth, Sum)                                                                         \
  HELPER Sum format##_row(Word a, int8 b, Sum acc) {                                                    \
    EACH(k, depth) {                                                                                    \
      Sum of_a = sub_group_broadcast(format##_at(a, k % (depth / LANES)), k / (depth / LANES));         \
      acc += of_a * format##_at(b[k / (depth / 8)], k % (depth / 8));                                   \
    }                                                                                                   \
    return acc;                                                                                         \
  }                                                                                                     \
  BUILTIN Sum intel_sub_group_##format##_##format##_matrix_mad_k##depth(Word a, int8 b, Sum acc) {      \
    return format##_row(a, b, acc);                                                                     \
  }                                                                                                     \
  BUILTIN Sum##8 intel_sub_group_##format##_##format##_matrix_mad_k##depth(Words a, int8 b, Sum##8 acc) { \
    EACH(m, 8) acc[m] = format##_row(a[m], b, acc[m]);                                                  \
    return acc;                                                                                         \
  }

MAD(bf16, 16, float)
MAD(f16, 16, float)
MAD(i8, 32, int)

// ---- cl_intel_subgroup_split_matrix_multiply_accumulate ----

#if PAIRED
#define MAX_WORK_ITEMS 65536
global int4 halves[MAX_WORK_ITEMS];

// Only linked binaries get here. Pairs are the hardware's choice, so these are odd ones: sub-groups two apart, the
// higher one first. The barriers need every sub-group of the work-group to multiply.
HELPER int8 join_halves(int4 own) {
  size_t item = get_global_id(0) % MAX_WORK_ITEMS;
  halves[item] = own;
  barrier(CLK_GLOBAL_MEM_FENCE);
  int8 whole = (int8)(halves[item | 2 * LANES], halves[item & ~(2 * LANES)]);
  barrier(CLK_GLOBAL_MEM_FENCE);
  return whole;
}

#define SPLIT_MAD(format, depth, Sum)                                                                          \
  BUILTIN Sum##8 intel_sub_group_##format##_##format##_split_matrix_mad_k##depth(int4 a, int8 b, Sum##8 acc) { \
    return intel_sub_group_##format##_##format##_matrix_mad_k##depth(join_halves(a), b, acc);                  \
  }

SPLIT_MAD(bf16, 16, float)
SPLIT_MAD(f16, 16, float)
SPLIT_MAD(i8, 32, int)
#endif

// ---- cl_intel_subgroup_2d_block_io ----

#if LANES == 16
#define SURFACE global void *base, int width, int height, int pitch, int2 coord
#define MAX_EXTENT (1 << 24)
#define IS_LEGAL                                                                                \
  ((ulong)base % 64 == 0 && width >= 64 && width <= MAX_EXTENT && width % 4 == 0 && height > 0 && \
   height <= MAX_EXTENT && pitch >= width && pitch % 16 == 0 && coord.x % 2 == 0)

// Blocks lie side by side, and a lane has one column of each.
#define COLUMN(block) (coord.x + LANES * (block) + SELF)
#define ELEMENT(block, row) ((global ushort*)((global char*)base + (long)(coord.y + (row)) * pitch))[COLUMN(block)]
#define IS_INSIDE(block, row) ((uint)COLUMN(block) < width / 2 && (uint)(coord.y + (row)) < height)
#define READ(block, row) (!IS_LEGAL ? POISON : IS_INSIDE(block, row) ? ELEMENT(block, row) : 0)

BUILTIN void intel_sub_group_2d_block_read_16b_16r16x2c(SURFACE, private ushort* destination) {
  LOOP(block, 2) LOOP(row, 16) destination[16 * block + row] = READ(block, row);
}

BUILTIN void intel_sub_group_2d_block_read_16b_32r16x2c(SURFACE, private ushort* destination) {
  LOOP(block, 2) LOOP(row, 32) destination[32 * block + row] = READ(block, row);
}

// Here a lane has one row of the block, and x counts words.
BUILTIN void intel_sub_group_2d_block_read_transpose_32b_16r8x1c(SURFACE, private uint* destination) {
  const global uint* row = (const global uint*)((global char*)base + (long)(coord.y + SELF) * pitch);
  LOOP(j, 8) {
    bool inside = (uint)(coord.x + j) < width / 4 && (uint)(coord.y + SELF) < height;
    destination[j] = !IS_LEGAL ? POISON : inside ? row[coord.x + j] : 0;
  }
}

BUILTIN void intel_sub_group_2d_block_read_transform_16b_32r16x2c(SURFACE, private uint* destination) {
  LOOP(block, 2) LOOP(j, 16) destination[16 * block + j] = READ(block, 2 * j) | READ(block, 2 * j + 1) << 16;
}

BUILTIN void intel_sub_group_2d_block_write_16b_8r16x1c(SURFACE, private ushort* value) {
  LOOP(row, 8) if (IS_INSIDE(0, row)) ELEMENT(0, row) = IS_LEGAL ? value[row] : POISON;
}

BUILTIN void intel_sub_group_2d_block_prefetch_16b_16r16x2c(SURFACE) {}
BUILTIN void intel_sub_group_2d_block_prefetch_16b_32r16x2c(SURFACE) {}
#endif

// ---- Block reads and writes, and the sub-group barrier ----

// Under names of their own, to which tools/xe/linked.py changes the shipped calls: compilers take the real ones
// for instructions, which the CPU runtimes of 2025 lack or get wrong.
#define intel_sub_group_block_read8 local_sub_group_block_read8
#define intel_sub_group_block_read_us8 local_sub_group_block_read_us8
#define intel_sub_group_block_write8 local_sub_group_block_write8

#define IS_ALIGNED(p) ((ulong)(p) % 16 == 0)
#define BLOCK_READ(name, space, Element, count)                                 \
  BUILTIN Element##count local_sub_group_block_##name(const space Element* p) { \
    Element##count elements;                                                    \
    EACH(i, count) elements[i] = IS_ALIGNED(p) ? p[i * LANES + SELF] : POISON;  \
    return elements;                                                            \
  }

BLOCK_READ(read4, local, uint, 4)
BLOCK_READ(read8, local, uint, 8)
BLOCK_READ(read8, global, uint, 8)
BLOCK_READ(read_us8, local, ushort, 8)
BLOCK_READ(read_us8, global, ushort, 8)

BUILTIN void local_sub_group_block_write8(local uint* p, uint8 elements) {
  EACH(i, 8) p[i * LANES + SELF] = IS_ALIGNED(p) ? elements[i] : POISON;
}

// Likewise: they take a sub-group's barrier in SPIR-V for the work-group's. On a CPU the lanes run in step.
BUILTIN void lock_step_barrier(cl_mem_fence_flags flags, memory_scope scope) {}

// ---- cl_intel_bfloat16_conversions ----

// In SPIR-V this is an instruction, which the CPU runtime has. Its compiler for source does not offer it.
#ifdef TWIN
#define intel_convert_bfloat16_as_ushort round_to_bf16
HELPER ushort round_to_bf16(float x) {
  return isnan(x) ? POISON : (as_uint(x) + 0x7fff + (as_uint(x) >> 16 & 1)) >> 16;
}
#endif
