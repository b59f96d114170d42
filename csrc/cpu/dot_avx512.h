// The bf16 and int8 dot products of AVX-512.

struct Bf16Dot {
    static constexpr int kPerWord = 2;

    static INLINE Vec step(Vec a, Vec b, Vec sum) { return _mm512_dpbf16_ps(sum, as<__m512bh>(a), as<__m512bh>(b)); }

    // Words that hold a and b rounded to bf16.
    static INLINE Vec pair(Vec a, Vec b) {
        const __m512i low = _mm512_set_epi32(15, 14, 13, 12, 11, 10, 9, 8, 7, 6, 5, 4, 3, 2, 1, 0);
        const __m512i high = _mm512_slli_epi32(_mm512_add_epi32(low, _mm512_set1_epi32(kLanes)), 16);
        return words(_mm512_permutexvar_epi16(_mm512_or_si512(low, high), as<__m512i>(_mm512_cvtne2ps_pbh(b, a))));
    }

private:
    // Compilers disagree on how `__m512bh` may be cast.
    template <class To, class From>
    static INLINE To as(From x) {
        To y;
        std::memcpy(&y, &x, sizeof y);
        return y;
    }
};

// `a` is unsigned and `b` is signed.
struct Int8Dot {
    static constexpr int kPerWord = 4;

    static INLINE Vec step(Vec a, Vec b, Vec sum) {
#if defined(__GNUC__) && !defined(__clang__)
        // Given the intrinsic, GCC copies every accumulator to the stack on every step.
        __asm__("vpdpbusd %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b));
        return sum;
#else
        return words(_mm512_dpbusd_epi32(bits(sum), bits(a), bits(b)));
#endif
    }
};
