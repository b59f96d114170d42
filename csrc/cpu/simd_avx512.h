// Vector primitives for AVX-512. simd_avx2.h has the same names, and explains them.

using Vec = __m512;
using Condition = __mmask16;
constexpr int kLanes = 16;
constexpr int kPatchRows[] = {16, 8, 8, 4};

INLINE __m512i bits(Vec x) { return _mm512_castps_si512(x); }
INLINE Vec words(__m512i x) { return _mm512_castsi512_ps(x); }
INLINE __mmask16 first_lanes(int n) { return __mmask16((1u << n) - 1); }

INLINE Vec zero() { return _mm512_setzero_ps(); }
INLINE Vec splat(float x) { return _mm512_set1_ps(x); }
INLINE Vec lane_numbers() { return _mm512_set_ps(15, 14, 13, 12, 11, 10, 9, 8, 7, 6, 5, 4, 3, 2, 1, 0); }
INLINE Vec load(const void* p) { return _mm512_loadu_ps(p); }
INLINE void store(void* p, Vec x) { _mm512_storeu_ps(p, x); }
INLINE Vec load_first(const void* p, int n) { return _mm512_maskz_loadu_ps(first_lanes(n), p); }
INLINE void store_first(void* p, Vec x, int n) { _mm512_mask_storeu_ps(p, first_lanes(n), x); }

INLINE Vec add(Vec a, Vec b) { return _mm512_add_ps(a, b); }
INLINE Vec sub(Vec a, Vec b) { return _mm512_sub_ps(a, b); }
INLINE Vec mul(Vec a, Vec b) { return _mm512_mul_ps(a, b); }
INLINE Vec divide(Vec a, Vec b) { return _mm512_div_ps(a, b); }
INLINE Vec mul_add(Vec a, Vec b, Vec c) { return _mm512_fmadd_ps(a, b, c); }
INLINE Vec maximum(Vec a, Vec b) { return _mm512_max_ps(a, b); }
INLINE Vec from_int(Vec x) { return _mm512_cvtepi32_ps(bits(x)); }
INLINE Vec bit_xor(Vec a, Vec b) { return _mm512_xor_ps(a, b); }

INLINE Condition equal(Vec a, Vec b) { return _mm512_cmp_ps_mask(a, b, _CMP_EQ_OQ); }
INLINE Condition at_most(Vec a, Vec b) { return _mm512_cmp_ps_mask(a, b, _CMP_LE_OQ); }
INLINE bool all(Condition c) { return c == 0xffff; }
INLINE Vec choose(Condition c, Vec yes, Vec no) { return _mm512_mask_blend_ps(c, no, yes); }

INLINE Vec exponent_range(Vec x) { return x; }  // these two instructions are right for any x, infinities too
INLINE Vec fraction(Vec x) { return _mm512_reduce_ps(x, _MM_FROUND_TO_NEG_INF | _MM_FROUND_NO_EXC); }
INLINE Vec scale_by_floor(Vec y, Vec x) { return _mm512_scalef_ps(y, x); }

INLINE Vec low_halves(Vec a, Vec b) {
    return words(_mm512_mask_blend_epi16(0xaaaaaaaa, bits(a), _mm512_slli_epi32(bits(b), 16)));
}
INLINE Vec high_halves(Vec a, Vec b) {
    return words(_mm512_mask_blend_epi16(0xaaaaaaaa, _mm512_srli_epi32(bits(a), 16), bits(b)));
}

INLINE Vec widen(const void* p, Type type) {
    const __m256i x = _mm256_loadu_si256(static_cast<const __m256i*>(p));
    return type == kFloat16 ? _mm512_cvtph_ps(x) : words(_mm512_slli_epi32(_mm512_cvtepu16_epi32(x), 16));
}
INLINE Vec widen_bytes(const void* p) {
    return _mm512_cvtepi32_ps(_mm512_cvtepu8_epi32(_mm_loadu_si128(static_cast<const __m128i*>(p))));
}

INLINE Vec narrow(Vec x, Type type) {
    if (type == kFloat16) {
        return words(_mm512_slli_epi32(_mm512_cvtepu16_epi32(_mm512_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT)), 16));
    }
    const __m512i odd = _mm512_and_si512(_mm512_srli_epi32(bits(x), 16), _mm512_set1_epi32(1));
    return words(
        _mm512_mask_add_epi32(bits(x), equal(x, x), bits(x), _mm512_add_epi32(odd, _mm512_set1_epi32(0x7fff))));
}

INLINE void store_halves(void* p, Vec x) {
    _mm256_storeu_si256(static_cast<__m256i*>(p), _mm512_cvtepi32_epi16(_mm512_srli_epi32(bits(x), 16)));
}

INLINE void transpose(Vec (&r)[kLanes]) {
    Vec t[kLanes];
    UNROLL for (int i = 0; i < kLanes; i += 2) {
        t[i] = _mm512_unpacklo_ps(r[i], r[i + 1]);
        t[i + 1] = _mm512_unpackhi_ps(r[i], r[i + 1]);
    }
    UNROLL for (int i = 0; i < kLanes; i += 2) {
        const int from = i / 4 * 4 + i / 2 % 2;
        r[i] = _mm512_shuffle_ps(t[from], t[from + 2], 0x44);
        r[i + 1] = _mm512_shuffle_ps(t[from], t[from + 2], 0xee);
    }
    UNROLL for (int i = 0; i < 4; ++i) {
        const Vec even_a = _mm512_shuffle_f32x4(r[i], r[i + 4], 0x88);
        const Vec odd_a = _mm512_shuffle_f32x4(r[i], r[i + 4], 0xdd);
        const Vec even_b = _mm512_shuffle_f32x4(r[i + 8], r[i + 12], 0x88);
        const Vec odd_b = _mm512_shuffle_f32x4(r[i + 8], r[i + 12], 0xdd);
        r[i] = _mm512_shuffle_f32x4(even_a, even_b, 0x88);
        r[i + 4] = _mm512_shuffle_f32x4(odd_a, odd_b, 0x88);
        r[i + 8] = _mm512_shuffle_f32x4(even_a, even_b, 0xdd);
        r[i + 12] = _mm512_shuffle_f32x4(odd_a, odd_b, 0xdd);
    }
}
