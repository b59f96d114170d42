// Vector primitives for AVX2. simd_avx512.h has the same names.
//
// A `Vec` is `kLanes` words of 32 bits. A word is a float, an integer, or a pair of 16-bit numbers.

using Vec = __m256;
using Condition = __m256;
constexpr int kLanes = 8;
constexpr int kPatchRows[] = {8, 6};  // the rows of accumulators to keep in registers, for 1, 2, ... columns

INLINE __m256i bits(Vec x) { return _mm256_castps_si256(x); }
INLINE Vec words(__m256i x) { return _mm256_castsi256_ps(x); }
INLINE __m256i first_lanes(int n) {
    return _mm256_cmpgt_epi32(_mm256_set1_epi32(n), _mm256_setr_epi32(0, 1, 2, 3, 4, 5, 6, 7));
}

INLINE Vec zero() { return _mm256_setzero_ps(); }
INLINE Vec splat(float x) { return _mm256_set1_ps(x); }
INLINE Vec lane_numbers() { return _mm256_setr_ps(0, 1, 2, 3, 4, 5, 6, 7); }
INLINE Vec load(const void* p) { return _mm256_loadu_ps(static_cast<const float*>(p)); }
INLINE void store(void* p, Vec x) { _mm256_storeu_ps(static_cast<float*>(p), x); }

// These touch only the first `n` words, where 0 < n <= kLanes. The other lanes load as zero.
INLINE Vec load_first(const void* p, int n) {
    return n == kLanes ? load(p) : _mm256_maskload_ps(static_cast<const float*>(p), first_lanes(n));
}
INLINE void store_first(void* p, Vec x, int n) {
    n == kLanes ? store(p, x) : _mm256_maskstore_ps(static_cast<float*>(p), first_lanes(n), x);
}

INLINE Vec add(Vec a, Vec b) { return _mm256_add_ps(a, b); }
INLINE Vec sub(Vec a, Vec b) { return _mm256_sub_ps(a, b); }
INLINE Vec mul(Vec a, Vec b) { return _mm256_mul_ps(a, b); }
INLINE Vec divide(Vec a, Vec b) { return _mm256_div_ps(a, b); }
INLINE Vec mul_add(Vec a, Vec b, Vec c) { return _mm256_fmadd_ps(a, b, c); }
INLINE Vec maximum(Vec a, Vec b) { return _mm256_max_ps(a, b); }  // b, if either is NaN
INLINE Vec from_int(Vec x) { return _mm256_cvtepi32_ps(bits(x)); }
INLINE Vec bit_xor(Vec a, Vec b) { return _mm256_xor_ps(a, b); }

INLINE Condition equal(Vec a, Vec b) { return _mm256_cmp_ps(a, b, _CMP_EQ_OQ); }
INLINE Condition at_most(Vec a, Vec b) { return _mm256_cmp_ps(a, b, _CMP_LE_OQ); }
INLINE bool all(Condition c) { return _mm256_movemask_ps(c) == 0xff; }
INLINE Vec choose(Condition c, Vec yes, Vec no) { return _mm256_blendv_ps(no, yes, c); }

// 2^x is `scale_by_floor(2^fraction(x), x)`, with x first passed through `exponent_range`.
INLINE Vec exponent_range(Vec x) { return _mm256_min_ps(splat(127), maximum(splat(-127), x)); }
INLINE Vec fraction(Vec x) { return sub(x, _mm256_floor_ps(x)); }
INLINE Vec scale_by_floor(Vec y, Vec x) {
    const __m256i biased = _mm256_add_epi32(_mm256_cvtps_epi32(_mm256_floor_ps(x)), _mm256_set1_epi32(127));
    return mul(y, words(_mm256_slli_epi32(biased, 23)));
}

// Pairs made of the low halves of a's and b's words, or of the high halves.
INLINE Vec low_halves(Vec a, Vec b) { return words(_mm256_blend_epi16(bits(a), _mm256_slli_epi32(bits(b), 16), 0xaa)); }
INLINE Vec high_halves(Vec a, Vec b) {
    return words(_mm256_blend_epi16(_mm256_srli_epi32(bits(a), 16), bits(b), 0xaa));
}

// `kLanes` adjacent elements as floats.
INLINE Vec widen(const void* p, Type type) {
    const __m128i x = _mm_loadu_si128(static_cast<const __m128i*>(p));
    return type == kFloat16 ? _mm256_cvtph_ps(x) : words(_mm256_slli_epi32(_mm256_cvtepu16_epi32(x), 16));
}
INLINE Vec widen_bytes(const void* p) {
    return _mm256_cvtepi32_ps(_mm256_cvtepu8_epi32(_mm_loadl_epi64(static_cast<const __m128i*>(p))));
}

// x rounded to the nearest value of a 16-bit type, in the high half of each word.
INLINE Vec narrow(Vec x, Type type) {
    if (type == kFloat16) {
        return words(_mm256_slli_epi32(_mm256_cvtepu16_epi32(_mm256_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT)), 16));
    }
    const __m256i odd = _mm256_and_si256(_mm256_srli_epi32(bits(x), 16), _mm256_set1_epi32(1));
    return choose(equal(x, x), words(_mm256_add_epi32(bits(x), _mm256_add_epi32(odd, _mm256_set1_epi32(0x7fff)))), x);
}

// Stores the high half of each word.
INLINE void store_halves(void* p, Vec x) {
    const __m256i halves = _mm256_srli_epi32(bits(x), 16);
    const __m128i packed = _mm_packus_epi32(_mm256_castsi256_si128(halves), _mm256_extracti128_si256(halves, 1));
    _mm_storeu_si128(static_cast<__m128i*>(p), packed);
}

INLINE void transpose(Vec (&r)[kLanes]) {
    Vec t[kLanes];
    UNROLL for (int i = 0; i < kLanes; i += 2) {
        t[i] = _mm256_unpacklo_ps(r[i], r[i + 1]);
        t[i + 1] = _mm256_unpackhi_ps(r[i], r[i + 1]);
    }
    UNROLL for (int i = 0; i < kLanes; i += 2) {
        const int from = i / 4 * 4 + i / 2 % 2;
        r[i] = _mm256_shuffle_ps(t[from], t[from + 2], 0x44);
        r[i + 1] = _mm256_shuffle_ps(t[from], t[from + 2], 0xee);
    }
    UNROLL for (int i = 0; i < 4; ++i) {
        const Vec a = r[i], b = r[i + 4];
        r[i] = _mm256_permute2f128_ps(a, b, 0x20);
        r[i + 4] = _mm256_permute2f128_ps(a, b, 0x31);
    }
}
