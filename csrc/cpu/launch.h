// Starts a call on PyTorch's threads. A pool of our own would fight them for the cores, as they spin between ops.
#pragma once

#include "key_cache.h"
#include "schedule.h"

// Runs `body` on up to `threads` threads at once. Returns false on failure.
template <class Body>
bool run_team(const Call& call, int threads, Body body) {
    if (call.parallel_for) {
        const auto start = [](int64_t, int64_t, void* context) { (*static_cast<Body*>(context))(); };
        return call.parallel_for(0, threads, 1, start, &body) == 0;
    }
    // With GCC on Linux this is PyTorch's pool too.
#pragma omp parallel num_threads(threads)
    body();
    return true;
}

// Has each thread do `work`, and returns what call.h says.
inline int64_t launch(const Call& call, void (*work)(const Call&, Schedule&, KeyCache&), int64_t block_bytes) {
    Schedule schedule(call);
    const int64_t workspace_bytes = schedule.live_kv_heads * cache_capacity(call) * block_bytes;
    if (!call.workspace) return workspace_bytes;
    use_huge_pages(call.workspace, workspace_bytes);
    use_huge_pages(call.out, call.batch * call.queries * call.heads * call.head_dim * size_of(call.v.type));
    KeyCache cache(call.workspace, schedule.live_kv_heads, cache_ids(call), cache_capacity(call), block_bytes);
    std::atomic<bool> finished{true};
    const bool started = run_team(call, schedule.threads, [&] {
        try {
            work(call, schedule, cache);
        } catch (const std::bad_alloc&) {
            finished = false;
        }
    });
    return started && finished ? 0 : kOutOfMemory;
}
