// A slow stand-in for the AMX instructions, so that any processor with AVX-512 BF16 can test the AMX kernel.
// check.py puts it before every source file. It knows only full tiles, and aborts where the hardware would fault.
#pragma once

#include <immintrin.h>

#include <cstdint>
#include <cstdlib>
#include <cstring>

#define SOFTWARE_TILES

namespace software_tiles {

constexpr int kTiles = 8, kRows = 16, kRowBytes = 64;

struct State {
    bool configured;
    uint32_t tiles[kTiles][kRows][kRowBytes / 4];
};
inline thread_local State state;

inline auto& tile(int number) {
    if (!state.configured) std::abort();
    return state.tiles[number];
}

inline void configure(const void* config) {
    uint8_t full[64] = {1};
    for (int i = 0; i < kTiles; ++i) full[16 + 2 * i] = kRowBytes, full[48 + i] = kRows;
    if (std::memcmp(config, full, sizeof full)) std::abort();
    state = {true, {}};
}

inline void load(int number, const void* from, int64_t pitch) {
    for (int i = 0; i < kRows; ++i) std::memcpy(tile(number)[i], static_cast<const char*>(from) + i * pitch, kRowBytes);
}

inline void store(int number, void* to, int64_t pitch) {
    for (int i = 0; i < kRows; ++i) std::memcpy(static_cast<char*>(to) + i * pitch, tile(number)[i], kRowBytes);
}

// c[m][n] += the dot product of words a[m][k] and b[k][n], over k.
template <bool kInt8>
__attribute__((target("avx512f,avx512vnni,avx512bf16"))) void dot(int c, int a, int b) {
    for (int m = 0; m < kRows; ++m) {
        __m512i sum = _mm512_loadu_si512(tile(c)[m]);
        for (int k = 0; k < kRows; ++k) {
            const __m512i x = _mm512_set1_epi32(int(tile(a)[m][k])), y = _mm512_loadu_si512(tile(b)[k]);
            sum = kInt8 ? _mm512_dpbusd_epi32(sum, x, y)
                        : __m512i(_mm512_dpbf16_ps(__m512(sum), __m512bh(x), __m512bh(y)));
        }
        _mm512_storeu_si512(tile(c)[m], sum);
    }
}

}  // namespace software_tiles

#undef _tile_loadd
#undef _tile_stream_loadd
#undef _tile_stored
#undef _tile_zero
#undef _tile_dpbf16ps
#undef _tile_dpbusd
#define _tile_loadconfig software_tiles::configure
#define _tile_release() (software_tiles::state.configured = false)
#define _tile_loadd software_tiles::load
#define _tile_stream_loadd software_tiles::load
#define _tile_stored software_tiles::store
#define _tile_zero(number) std::memset(software_tiles::tile(number), 0, sizeof software_tiles::tile(number))
#define _tile_dpbf16ps software_tiles::dot<false>
#define _tile_dpbusd software_tiles::dot<true>
