// The Intel built-ins that the kernels call, as the Khronos specifications declare them. The driver
// supplies their bodies on a GPU, and software.h on a CPU.

#define BUILTIN __attribute__((overloadable, convergent))

// cl_intel_bfloat16_conversions
__attribute__((overloadable, const)) ushort intel_convert_bfloat16_as_ushort(float source);

// cl_intel_subgroups and cl_intel_subgroups_short
BUILTIN uint8 intel_sub_group_block_read8(const global uint* p);
BUILTIN ushort8 intel_sub_group_block_read_us8(const global ushort* p);
BUILTIN float intel_sub_group_shuffle_xor(float data, uint value);

// cl_intel_subgroup_local_block_io
BUILTIN uint4 intel_sub_group_block_read4(const local uint* p);
BUILTIN uint8 intel_sub_group_block_read8(const local uint* p);
BUILTIN void intel_sub_group_block_write8(local uint* p, uint8 data);
BUILTIN ushort8 intel_sub_group_block_read_us8(const local ushort* p);

// cl_intel_subgroup_matrix_multiply_accumulate: 16 lanes, then 8
BUILTIN float8 intel_sub_group_bf16_bf16_matrix_mad_k16(short8 a, int8 b, float8 acc);
BUILTIN float8 intel_sub_group_f16_f16_matrix_mad_k16(short8 a, int8 b, float8 acc);
BUILTIN int8 intel_sub_group_i8_i8_matrix_mad_k32(short8 a, int8 b, int8 acc);
BUILTIN float intel_sub_group_bf16_bf16_matrix_mad_k16(short a, int8 b, float acc);
BUILTIN float intel_sub_group_f16_f16_matrix_mad_k16(short a, int8 b, float acc);
BUILTIN float8 intel_sub_group_bf16_bf16_matrix_mad_k16(int8 a, int8 b, float8 acc);
BUILTIN float8 intel_sub_group_f16_f16_matrix_mad_k16(int8 a, int8 b, float8 acc);
BUILTIN int8 intel_sub_group_i8_i8_matrix_mad_k32(int8 a, int8 b, int8 acc);
BUILTIN float intel_sub_group_bf16_bf16_matrix_mad_k16(int a, int8 b, float acc);
BUILTIN float intel_sub_group_f16_f16_matrix_mad_k16(int a, int8 b, float acc);

// cl_intel_subgroup_split_matrix_multiply_accumulate
BUILTIN float8 intel_sub_group_bf16_bf16_split_matrix_mad_k16(int4 a, int8 b, float8 acc);
BUILTIN float8 intel_sub_group_f16_f16_split_matrix_mad_k16(int4 a, int8 b, float8 acc);
BUILTIN int8 intel_sub_group_i8_i8_split_matrix_mad_k32(int4 a, int8 b, int8 acc);

// cl_intel_subgroup_2d_block_io
#define SURFACE global void *base, int width, int height, int pitch, int2 coord
BUILTIN void intel_sub_group_2d_block_read_16b_16r16x2c(SURFACE, private ushort* destination);
BUILTIN void intel_sub_group_2d_block_read_16b_32r16x2c(SURFACE, private ushort* destination);
BUILTIN void intel_sub_group_2d_block_read_transpose_32b_16r8x1c(SURFACE, private uint* destination);
BUILTIN void intel_sub_group_2d_block_read_transform_16b_32r16x2c(SURFACE, private uint* destination);
BUILTIN void intel_sub_group_2d_block_write_16b_8r16x1c(SURFACE, private ushort* value);
BUILTIN void intel_sub_group_2d_block_prefetch_16b_16r16x2c(SURFACE);
BUILTIN void intel_sub_group_2d_block_prefetch_16b_32r16x2c(SURFACE);
