// The one matrix product that serves both halves of attention: C[row][lane] += A[row][depth] * B[depth][lane].
//
// Lanes are queries. A is K or transposed V, in rows of 32-bit words. B (Q or the weights) and C (the scores or the
// output) are columns: runs of vectors, each vector holding one word for each of `kLanes` queries.
//
// An engine multiplies. It states how many elements a word holds (`kPerWord`), the multiples that depth in words
// and rows are padded to (`kDepthStep`, `kRowStep`), and the most terms and columns that one product may have
// (`kBlocks`, `kMostColumns`).

struct Term {
    const float* a;
    const Vec* b;
    int depth;
};

// Brings the next key blocks into the L2 cache, a few lines at a time from inside the products. Their rows are read
// too unevenly for the processor's own prefetcher, and asking for them all at once would stall.
class Lookahead {
public:
    static constexpr int kMostBlocks = 4;
    static constexpr int kStepBytes = 4 * kCacheLine;  // divides every block's size

    explicit Lookahead(int block_bytes) : block_bytes_(block_bytes) {}

    void clear() { first_ = count_ = offset_ = 0; }
    void add(const void* block) { blocks_[count_++] = static_cast<const char*>(block); }

    INLINE void step(int steps = 1) {
        while (steps-- && first_ < count_) {
            const char* const next = blocks_[first_] + offset_;
            UNROLL for (int i = 0; i < kStepBytes; i += kCacheLine) _mm_prefetch(next + i, _MM_HINT_T1);
            if ((offset_ += kStepBytes) == block_bytes_) offset_ = 0, ++first_;
        }
    }

private:
    const char* blocks_[kMostBlocks];
    int block_bytes_, first_ = 0, count_ = 0, offset_ = 0;
};

// C is, or grows by, the sum of the terms' products. A pitch is from one row of A, or one column, to the next.
struct Product {
    const Term* terms;
    int term_count;
    Vec* c;
    int rows, columns;
    int a_pitch, b_pitch, c_pitch;
    bool accumulate;
    Lookahead& lookahead;
};

// An engine that keeps a patch of C in vector registers, and gives `Dot::step` a broadcast word of A and a vector of B.
template <class Dot>
struct RegisterEngine : Dot {
    static constexpr int kPerWord = Dot::kPerWord, kDepthStep = 1, kRowStep = 2;
    static constexpr int kBlocks = 1, kMostColumns = int(std::size(kPatchRows));

    static void begin() {}
    static void end() {}

    template <int kColumns = kMostColumns>
    static void multiply(const Product& p) {
        if constexpr (kColumns > 1) {
            if (p.columns < kColumns) return multiply<kColumns - 1>(p);
        }
        patches<kPatchRows[kColumns - 1], kColumns>(p, 0);
    }

private:
    template <int kRows, int kColumns>
    static NOINLINE void patches(const Product& p, int row) {
        for (; row + kRows <= p.rows; row += kRows) patch<kRows, kColumns>(p, row);
        if constexpr (kRows > kRowStep) {
            if (row < p.rows) patches<round_up(kRows / 2, kRowStep), kColumns>(p, row);
        }
    }

    template <int kRows, int kColumns>
    static INLINE void patch(const Product& p, int row) {
        const ptrdiff_t a_pitch = p.a_pitch, b_pitch = p.b_pitch, c_pitch = p.c_pitch;
        Vec* const c = p.c + row;
        Vec sum[kRows][kColumns];
        UNROLL for (int j = 0; j < kColumns; ++j) {
            UNROLL for (int i = 0; i < kRows; ++i) sum[i][j] = p.accumulate ? c[j * c_pitch + i] : zero();
        }
        p.lookahead.step(2);
        const float* a = p.terms->a + row * a_pitch;
        const Vec* b = p.terms->b;
        const Vec* const end = b + p.terms->depth;
        do {
            Vec operand[kColumns];
            UNROLL for (int j = 0; j < kColumns; ++j) operand[j] = b[j * b_pitch];
            UNROLL for (int i = 0; i < kRows; ++i) {
                const Vec word = splat(a[i * a_pitch]);
                UNROLL for (int j = 0; j < kColumns; ++j) sum[i][j] = Dot::step(word, operand[j], sum[i][j]);
            }
            ++a;
        } while (++b != end);
        UNROLL for (int j = 0; j < kColumns; ++j) {
            UNROLL for (int i = 0; i < kRows; ++i) c[j * c_pitch + i] = sum[i][j];
        }
    }
};

struct FloatDot {
    static constexpr int kPerWord = 1;
    static INLINE Vec step(Vec a, Vec b, Vec sum) { return mul_add(a, b, sum); }
};

using FloatEngine = RegisterEngine<FloatDot>;
