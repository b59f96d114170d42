// Starts a call on PyTorch's threads. A pool of our own would fight them for the cores, as they spin between ops.
#pragma once

#include "key_cache.h"
#include "pass.h"
#include "schedule.h"

// Runs `work` on up to `threads` threads at once. Returns false if any could not start or ran out of memory.
template <class Work>
bool run_team(ParallelFor parallel_for, int threads, Work work) {
    std::atomic<bool> finished{true};
    auto body = [&] {
        try {
            work();
        } catch (const std::bad_alloc&) {
            finished = false;
        }
    };
    using Body = decltype(body);
    if (parallel_for) {
        const auto start = [](int64_t, int64_t, void* context) { (*static_cast<Body*>(context))(); };
        return parallel_for(0, threads, 1, start, &body) == 0 && finished;
    }
    // With GCC on Linux this is PyTorch's pool too.
#pragma omp parallel num_threads(threads)
    body();
    return finished;
}

// Has each thread do `work`, and returns what call.h says.
inline int64_t launch(const Call& call, void (*work)(const Call&, Schedule&, KeyCache&), int64_t block_bytes) {
    Schedule schedule(call);
    const int64_t workspace_bytes = schedule.live_kv_heads * cache_capacity(call) * block_bytes;
    if (!call.workspace) return workspace_bytes;
    use_huge_pages(call.workspace, workspace_bytes);
    use_huge_pages(call.out, call.batch * call.queries * call.heads * call.head_dim * size_of(call.v.type));
    KeyCache cache(call.workspace, schedule.live_kv_heads, cache_ids(call), cache_capacity(call), block_bytes);
    return run_team(call.parallel_for, schedule.threads, [&] { work(call, schedule, cache); }) ? 0 : kOutOfMemory;
}

// `work` is given the number of the first task that no thread has taken.
inline bool launch(const Pass& pass, void (*work)(const Pass&, std::atomic<int64_t>&)) {
    use_huge_pages(pass.fresh, pass.fresh_bytes);
    std::atomic<int64_t> next{0};
    return run_team(pass.parallel_for, int(pass.threads), [&] { work(pass, next); });
}
