// What lightx2v_xpu/backends/cpu_sparse.py passes for the loops around a sparse call. Every field is 8 bytes wide.
//
// backends/sparse.py states each loop as the method of the same name, with the same tensors in the same order.
// They are fp32 unless they say otherwise, and their channels are adjacent.
#pragma once

#include "call.h"

enum PassKind : int64_t { kPackTokens, kSumPulls, kMixRows };

struct Pass {
    PassKind kind;
    ParallelFor parallel_for;
    int64_t threads, tasks, heads, dim;
    void* fresh;  // the memory of the first result
    int64_t fresh_bytes;
};

// A task is `kKeyBlock` places of one head.
struct PackTokens : Pass {
    View tokens;  // 16 bits or int8
    View means, distances, moments, scales;
    View given;  // 16 bits
    View order;  // int32
    View weights, k_mean;
    View signs;     // [D]: what each channel is multiplied by before the Hadamard transform
    int64_t group;  // of heads, that read one of those given
};

// A task is one sampled row of one head.
struct SumPulls : Pass {
    View totals, products, pulls, sizes;
    View outputs;  // 16 bits
    View v_means, terms, score, thresholds;
    int64_t term_count, blocks, levels;
};

// A task is one query block of one head.
struct MixRows : Pass {
    View out;  // 16 bits
    View found;
    View kept;  // 16 bits
    View fill, share;
    View order;     // int32
    View q;         // 16 bits or int8
    View far_keys;  // padded to an even number
    View skipped;   // bool
    int64_t queries, blocks;
};

// Each returns false if it could not get the threads' own buffers.
bool run_pass_avx2(const Pass& pass);
bool run_pass_avx512(const Pass& pass);
