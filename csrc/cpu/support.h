// The standard headers, compiler differences and small helpers that the kernel uses.
//
// An instruction set's source file includes this first, and the kernel between BEGIN_TARGET and END_TARGET, in an
// unnamed namespace. So no function that the linker may share between files holds an instruction that x86-64 lacks.
#pragma once

#include <immintrin.h>

#include <algorithm>
#include <atomic>
#include <cmath>
#include <cstring>
#include <iterator>
#include <limits>
#include <list>
#include <memory>
#include <mutex>
#include <new>
#include <thread>
#include <type_traits>
#include <vector>

#ifdef __linux__
#include <sys/mman.h>
#endif

#include "call.h"

#define PRAGMA(text) _Pragma(#text)
#if defined(__clang__)
#define BEGIN_TARGET(features) PRAGMA(clang attribute push(__attribute__((target(features))), apply_to = function))
#define END_TARGET PRAGMA(clang attribute pop)
#elif defined(__GNUC__)
#define BEGIN_TARGET(features) PRAGMA(GCC push_options) PRAGMA(GCC target(features))
#define END_TARGET PRAGMA(GCC pop_options)
#else  // MSVC takes any intrinsic anywhere.
#define BEGIN_TARGET(features)
#define END_TARGET
#endif

#if defined(__GNUC__) || defined(__clang__)
#define INLINE inline __attribute__((always_inline))
#define NOINLINE __attribute__((noinline))
#define UNROLL PRAGMA(GCC unroll 16)
#else
#define INLINE __forceinline
#define NOINLINE __declspec(noinline)
#define UNROLL
#endif

constexpr int kCacheLine = 64;
constexpr float kInfinity = std::numeric_limits<float>::infinity();

template <class T>
constexpr T ceil_div(T x, int step) {
    return (x + step - 1) / step;
}

template <class T>
constexpr T round_up(T x, int step) {
    return ceil_div(x, step) * step;
}

// Uninitialised memory that starts on a cache line.
class Buffer {
public:
    explicit Buffer(size_t bytes) : data_(::operator new(bytes, std::align_val_t(kCacheLine))) {}
    Buffer(const Buffer&) = delete;
    ~Buffer() { ::operator delete(data_, std::align_val_t(kCacheLine)); }

    template <class T>
    T* as() const {
        return static_cast<T*>(data_);
    }

private:
    void* data_;
};

// A hint for fresh memory. Taking its page faults 4 KB at a time can cost more than attending to a few keys.
inline void use_huge_pages([[maybe_unused]] void* start, [[maybe_unused]] int64_t bytes) {
#ifdef MADV_HUGEPAGE
    constexpr int kHugePage = 2 << 20;
    const uintptr_t address = reinterpret_cast<uintptr_t>(start);
    const uintptr_t first = round_up(address, kHugePage), end = (address + bytes) / kHugePage * kHugePage;
    if (first < end) madvise(reinterpret_cast<void*>(first), end - first, MADV_HUGEPAGE);
#endif
}

// Far keys have denormal weights, on which many processors are a hundred times slower. This flushes them to zero.
class FlushDenormals {
public:
    FlushDenormals() : saved_(_mm_getcsr()) { _mm_setcsr(kFlushToZero | kDenormalsAreZero | kMaskExceptions); }
    ~FlushDenormals() { _mm_setcsr(saved_); }

private:
    static constexpr unsigned kFlushToZero = 0x8000, kDenormalsAreZero = 0x40, kMaskExceptions = 0x1f80;
    unsigned saved_;
};
