// Packed key blocks, shared by the threads that work on one K and V head.
//
// A block is packed by the first thread to need it, so blocks that no list names are never read. Tasks are taken in
// order of head, so only a few heads are in use at a time, and their memory is reused for the next ones.
#pragma once

#include "support.h"

class PackedHead {
public:
    PackedHead(int64_t ids, int64_t capacity, size_t block_bytes)
        : places_(ids), ids_(capacity), data_(capacity * block_bytes), block_bytes_(block_bytes) {}

    // Where to pack block `id`, to be followed by `publish`; or null, if a thread already has the job.
    float* claim(int64_t id, int& place) {
        int state = places_[id].load(std::memory_order_relaxed);
        if (state != kAbsent || !places_[id].compare_exchange_strong(state, kPacking)) return nullptr;
        place = used_++;
        ids_[place] = id;
        return block(place);
    }

    void publish(int64_t id, int place) { places_[id].store(place + 1, std::memory_order_release); }

    // A claimed block, once it is published.
    const float* await(int64_t id) const {
        int state;
        while ((state = places_[id].load(std::memory_order_acquire)) == kPacking) std::this_thread::yield();
        return block(state - 1);
    }

    void clear() {
        for (int place = used_; place--;) places_[ids_[place]].store(kAbsent, std::memory_order_relaxed);
        used_.store(0, std::memory_order_relaxed);
    }

private:
    friend class KeyCache;
    static constexpr int kAbsent = 0, kPacking = -1;  // any other state is the place plus one

    float* block(int place) const { return reinterpret_cast<float*>(data_.as<char>() + place * block_bytes_); }

    std::vector<std::atomic<int>> places_;
    std::vector<int64_t> ids_;
    std::atomic<int> used_{0};
    Buffer data_;
    size_t block_bytes_;
    int64_t head_ = -1;
    int users_ = 0;
};

class KeyCache {
public:
    // A head has up to `capacity` of the blocks numbered below `ids`.
    KeyCache(int64_t ids, int64_t capacity, size_t block_bytes)
        : ids_(ids), capacity_(capacity), block_bytes_(block_bytes) {}

    // Trades `held`, which may be null, for the blocks of `head`.
    PackedHead* exchange(PackedHead* held, int64_t head) {
        if (held && held->head_ == head) return held;
        const std::lock_guard<std::mutex> lock(mutex_);
        // The thread's last head comes first, being in its core's cache.
        PackedHead* chosen = held && --held->users_ == 0 ? held : nullptr;
        for (PackedHead& other : heads_) {
            if (other.head_ == head || (!chosen && other.users_ == 0)) chosen = &other;
        }
        if (!chosen) chosen = &heads_.emplace_back(ids_, capacity_, block_bytes_);
        if (chosen->head_ != head) {
            chosen->clear();
            chosen->head_ = head;
        }
        ++chosen->users_;
        return chosen;
    }

private:
    int64_t ids_, capacity_;
    size_t block_bytes_;
    std::mutex mutex_;
    std::list<PackedHead> heads_;
};
