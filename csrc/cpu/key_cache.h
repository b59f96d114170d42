// Packed key blocks, shared by the threads that work on one K and V head.
//
// A block is packed by the first thread to need it, so blocks that no list names are never read. Tasks are taken in
// order of head, so only a few heads are in use at a time, and their memory is reused for the next ones.
#pragma once

#include "support.h"

class alignas(kCacheLine) PackedHead {
public:
    PackedHead(char* memory, int64_t ids, int64_t capacity, int64_t block_bytes)
        : places_(ids), ids_(capacity), data_(memory), block_bytes_(block_bytes) {}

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

    float* block(int place) const { return reinterpret_cast<float*>(data_ + place * block_bytes_); }

    std::vector<std::atomic<int>> places_;
    std::vector<int64_t> ids_;
    std::atomic<int> used_{0};
    char* data_;
    int64_t block_bytes_;
    int64_t head_ = -1;
    std::atomic<int> users_{0};
};

class KeyCache {
public:
    // `memory` holds `heads` heads. Each has up to `capacity` of the blocks numbered below `ids`.
    KeyCache(char* memory, int64_t heads, int64_t ids, int64_t capacity, int64_t block_bytes)
        : memory_(memory), most_heads_(heads), ids_(ids), capacity_(capacity), block_bytes_(block_bytes) {}

    // One thread's hold on one head at a time.
    class Lease {
    public:
        explicit Lease(KeyCache& cache) : cache_(cache) {}
        Lease(const Lease&) = delete;
        ~Lease() { release(); }

        PackedHead& of(int64_t head) {
            if (held_ && held_->head_ == head) return *held_;
            PackedHead* const last = held_;
            release();
            while (!(held_ = cache_.acquire(head, last))) std::this_thread::yield();
            return *held_;
        }

    private:
        void release() {
            if (held_) --held_->users_;
            held_ = nullptr;
        }

        KeyCache& cache_;
        PackedHead* held_ = nullptr;
    };

private:
    // Null if all the memory is in use for other heads. `last` is preferred, being in the core's own cache.
    PackedHead* acquire(int64_t head, PackedHead* last) {
        const std::lock_guard<std::mutex> lock(mutex_);
        PackedHead* chosen = last && last->users_ == 0 ? last : nullptr;
        for (PackedHead& other : heads_) {
            if (other.head_ == head || (!chosen && other.users_ == 0)) chosen = &other;
        }
        if (!chosen) {
            const auto count = int64_t(heads_.size());
            if (count == most_heads_) return nullptr;
            chosen = &heads_.emplace_back(memory_ + count * capacity_ * block_bytes_, ids_, capacity_, block_bytes_);
        }
        if (chosen->head_ != head) {
            chosen->clear();
            chosen->head_ = head;
        }
        ++chosen->users_;
        return chosen;
    }

    char* memory_;
    int64_t most_heads_, ids_, capacity_, block_bytes_;
    std::mutex mutex_;
    std::list<PackedHead> heads_;
};
