// Moves between the tensors' rows and the layouts that product.h multiplies. Pitches of tensors are in bytes.

constexpr int kWord = 4;

INLINE Vec splat_bits(uint32_t word) {
    float x;
    std::memcpy(&x, &word, sizeof x);
    return splat(x);
}

// The words of a row from `word` on, with zeros past its `length`.
INLINE Vec load_words(const char* row, int word, int length) {
    return word < length ? load_first(row + word * kWord, std::min(kLanes, length - word)) : zero();
}

// Up to `kLanes` rows become one column, zero-padded to `padded` words, a multiple of `kLanes`.
inline void rows_to_column(const char* rows, int64_t pitch, int count, int length, Vec* column, int padded) {
    for (int word = 0; word < padded; word += kLanes) {
        Vec square[kLanes];
        UNROLL for (int i = 0; i < kLanes; ++i) {
            square[i] = i < count ? load_words(rows + i * pitch, word, length) : zero();
        }
        transpose(square);
        UNROLL for (int i = 0; i < kLanes; ++i) column[word + i] = square[i];
    }
}

// The reverse. The column is read up to a multiple of `kLanes` words.
inline void column_to_rows(const Vec* column, int length, char* rows, int64_t pitch, int count) {
    for (int word = 0; word < length; word += kLanes) {
        Vec square[kLanes];
        UNROLL for (int i = 0; i < kLanes; ++i) square[i] = column[word + i];
        transpose(square);
        UNROLL for (int i = 0; i < kLanes; ++i) {
            if (i < count) store_first(rows + i * pitch + word * kWord, square[i], std::min(kLanes, length - word));
        }
    }
}

// Copies rows, zero-padding each to `padded` words, then flips the bits in `flip`.
inline void copy_rows(const char* rows, int64_t pitch, int count, int length, float* to, int padded, uint32_t flip) {
    for (int i = 0; i < count; ++i) {
        for (int word = 0; word < padded; word += kLanes) {
            const Vec x = bit_xor(load_words(rows + i * pitch, word, length), splat_bits(flip));
            store_first(to + i * padded + word, x, std::min(kLanes, padded - word));
        }
    }
}

// Up to `kKeyBlock` rows of 16-bit values become [channel][kKeyBlock], with zeros after the last row up to a
// multiple of 2 * kLanes.
inline void transpose_values(const char* rows, int64_t pitch, int count, int channels, float* to) {
    const int length = channels / 2;
    for (int first = 0; first < count; first += 2 * kLanes) {
        for (int word = 0; word < length; word += kLanes) {
            Vec squares[2][kLanes];  // even channels, then odd ones
            UNROLL for (int i = 0; i < kLanes; ++i) {
                const int n = first + 2 * i;
                const Vec a = n < count ? load_words(rows + n * pitch, word, length) : zero();
                const Vec b = n + 1 < count ? load_words(rows + (n + 1) * pitch, word, length) : zero();
                squares[0][i] = low_halves(a, b);
                squares[1][i] = high_halves(a, b);
            }
            UNROLL for (int odd = 0; odd < 2; ++odd) {
                transpose(squares[odd]);
                UNROLL for (int i = 0; i < kLanes; ++i) {
                    const int d = 2 * (word + i) + odd;
                    if (d < channels) store(to + (d * kKeyBlock + first) / 2, squares[odd][i]);
                }
            }
        }
    }
}

// Widens `count` 16-bit values, rounded up to a multiple of `kLanes`.
inline void widen_all(const void* from, Type type, int count, float* to) {
    for (int i = 0; i < count; i += kLanes) store(to + i, widen(static_cast<const uint16_t*>(from) + i, type));
}

// Up to `kKeyBlock` mask entries as floats to add to the scores. All `kKeyBlock` floats are written.
inline void mask_row(const char* from, Type type, int64_t pitch, int count, float* to) {
    const int size = size_of(type);
    char gathered[kKeyBlock * kWord];
    if (pitch != size || count < kKeyBlock) {
        std::memset(gathered, 0, sizeof gathered);
        for (int n = 0; n < count; ++n) {
            if (size == 1) gathered[n] = from[n * pitch];
            if (size == 2) std::memcpy(gathered + 2 * n, from + n * pitch, 2);
            if (size == 4) std::memcpy(gathered + 4 * n, from + n * pitch, 4);
        }
        from = gathered;
    }
    if (type == kFloat32) {
        std::memcpy(to, from, kKeyBlock * kWord);
    } else if (type == kBool) {
        for (int n = 0; n < kKeyBlock; n += kLanes) {
            store(to + n, choose(equal(widen_bytes(from + n), zero()), splat(-kInfinity), zero()));
        }
    } else {
        widen_all(from, type, kKeyBlock, to);
    }
}
