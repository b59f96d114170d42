// What the Python launcher passes, and what each instruction set's build of the kernel exports.
#pragma once

#include <cstdint>

constexpr int kQueryBlock = 128;
constexpr int kKeyBlock = 64;

// These two follow the order of `_TYPES` and `ISAS` in lightx2v_xpu/backends/cpu.py.
enum Type : int64_t { kFloat16, kBFloat16, kFloat32, kBool, kInt8, kInt32 };
enum Isa : int { kAvx2, kAvx512, kAvx512Bf16, kAmx };

constexpr int size_of(Type type) { return type == kBool || type == kInt8 ? 1 : type <= kBFloat16 ? 2 : 4; }

// A tensor of four dimensions, with strides in elements. `data` is null for an absent one.
struct View {
    const char* data;
    Type type;
    int64_t stride[4];

    const char* at(int64_t i, int64_t j, int64_t k, int64_t l = 0) const {
        return data + (i * stride[0] + j * stride[1] + k * stride[2] + l * stride[3]) * size_of(type);
    }
    template <class T>
    T* row(int64_t i, int64_t j = 0, int64_t k = 0, int64_t l = 0) const {
        return reinterpret_cast<T*>(const_cast<char*>(at(i, j, k, l)));
    }
    int64_t pitch(int dimension) const { return stride[dimension] * size_of(type); }
};

// `torch_parallel_for`, of PyTorch's stable C interface.
using ParallelFor = int32_t (*)(int64_t begin, int64_t end, int64_t grain, void (*body)(int64_t, int64_t, void*),
                                void* context);

// `Call` and `Result` of lightx2v_xpu/backends/contract.py. Every field is 8 bytes wide, so none is padded.
struct Call {
    View q, k, v, mask, index, counts;
    const int32_t* key_end;
    const float* q_scale;
    const float* k_scale;
    uint16_t* out;
    float* lse;
    ParallelFor parallel_for;  // null before torch 2.10
    int64_t batch, queries, keys, heads, kv_heads, head_dim, longest_list, causal, threads;
    double scale;
    char* workspace;  // passed apart from the rest; starts on a cache line
};

// Without a workspace, each returns the bytes that it needs. With one it computes the call, and returns 0.
// It returns `kOutOfMemory` if it could not get the threads' own buffers.
constexpr int64_t kOutOfMemory = -1;
int64_t attend_avx2(const Call& call);
int64_t attend_avx512(const Call& call);
int64_t attend_avx512_bf16(const Call& call);
int64_t attend_amx(const Call& call);
