// How a call is cut into tasks, and which key blocks each task visits.
//
// A task is a run of query rows of one head. No row's arithmetic depends on the cut, so neither does the result.
#pragma once

#include "support.h"

constexpr int kFewestTaskRows = 64;  // a whole number of strips on every instruction set
constexpr int kMostTaskRows = 256;

struct Task {
    int64_t b, h, kv_head, first_row;
    int rows;
};

class Schedule {
public:
    explicit Schedule(const Call& call) : call_(call), group_(call.heads / call.kv_heads) {
        const bool one_list = !call.index.data || (call.index.stride[2] == 0 && call.counts.stride[2] == 0);
        task_rows = one_list ? kMostTaskRows : kQueryBlock;
        const int64_t all_heads = call.batch * call.heads;
        const int64_t keys = call.index.data ? call.longest_list * kKeyBlock : call.keys;
        const double row_work = double(std::max<int64_t>(keys, kKeyBlock)) * double(call.head_dim);
        // All threads or one: OpenMP would end those of PyTorch's threads that a smaller team left out.
        threads = double(all_heads * call.queries) * row_work < kParallelWork ? 1 : int(call.threads);
        const int64_t enough = threads == 1 ? 1 : kTasksPerThread * threads;
        while (task_rows > kFewestTaskRows && all_heads * ceil_div(call.queries, task_rows) < enough) task_rows /= 2;
        per_head_ = ceil_div(call.queries, task_rows);
        task_rows = int(std::min<int64_t>(task_rows, call.queries));
        per_kv_head = per_head_ * group_;
        total_ = per_head_ * all_heads;

        const int64_t most_kv_heads = call.batch * call.kv_heads / enough;
        const auto wanted = int64_t(kRunWork / (double(group_ * call.queries) * row_work));
        run_ = std::max<int64_t>(1, std::min(wanted, most_kv_heads) * per_kv_head);
        // The heads that consecutive tasks can span, and one for a thread that has fallen behind.
        const int64_t spanned = run_ > 1 ? threads : (threads - 1) / per_kv_head + 3;
        live_kv_heads = std::min({spanned, int64_t(threads), call.batch * call.kv_heads});
    }

    // Takes the next run of tasks: either one task, or all those of some short K and V heads.
    bool next_run(int64_t& first, int64_t& end) {
        first = next_.fetch_add(run_, std::memory_order_relaxed);
        end = std::min(first + run_, total_);
        return first < end;
    }

    Task task(int64_t number) const {
        const int64_t head = number / per_head_, h = head % call_.heads;
        // Last rows first, since under a causal rule they take longest.
        const int64_t row = (per_head_ - 1 - number % per_head_) * task_rows;
        return {head / call_.heads, h, h / group_, row, int(std::min<int64_t>(task_rows, call_.queries - row))};
    }

    int threads, task_rows;
    int64_t per_kv_head;    // tasks
    int64_t live_kv_heads;  // that may be packed at one time

private:
    static constexpr int kTasksPerThread = 12;
    // Work is counted in queries times keys times channels.
    static constexpr double kParallelWork = 1 << 19, kRunWork = 1 << 24;

    const Call& call_;
    int64_t group_, per_head_, total_, run_;
    alignas(kCacheLine) std::atomic<int64_t> next_{0};
};

struct Visit {
    int64_t id;  // in the key cache
    int64_t first_key;
    int keys;
    bool edge;
};

// A block cut short by `key_end` must have zeros in V past that point, yet may also be visited whole. So it is
// cached under an id of its own, the one after the last block's.
inline int64_t cache_ids(const Call& call) { return ceil_div(call.keys, kKeyBlock) + (call.key_end != nullptr); }

// The most blocks that the tasks of one K and V head can name.
inline int64_t cache_capacity(const Call& call) {
    if (!call.index.data) return cache_ids(call);
    const int64_t lists = (call.index.stride[1] ? call.heads / call.kv_heads : 1) *
                          (call.index.stride[2] ? ceil_div(call.queries, kQueryBlock) : 1);
    return std::min(cache_ids(call), lists * call.longest_list + 1);
}

inline void list_visits(const Call& call, const Task& task, std::vector<Visit>& visits) {
    const int32_t* index = nullptr;
    int64_t whole = 0, total = ceil_div(call.keys, kKeyBlock);
    if (call.index.data) {
        const int64_t list = task.first_row / kQueryBlock;
        const auto* counts = reinterpret_cast<const int32_t*>(call.counts.at(task.b, task.h, list));
        index = reinterpret_cast<const int32_t*>(call.index.at(task.b, task.h, list));
        whole = counts[0];
        total = counts[1];
    }
    const int64_t key_end = call.key_end ? std::min<int64_t>(call.key_end[task.b], call.keys) : call.keys;
    visits.clear();
    for (int64_t i = 0; i < total; ++i) {
        const int64_t block = index ? index[i] : i, first = block * kKeyBlock;
        const bool edge = i >= whole;
        const int64_t end = edge ? key_end : call.keys;
        if (first >= end || (edge && call.causal && first >= task.first_row + task.rows)) continue;
        const bool cut = end < std::min(first + kKeyBlock, call.keys);
        visits.push_back(
            {cut ? cache_ids(call) - 1 : block, first, int(std::min<int64_t>(kKeyBlock, end - first)), edge});
    }
}
