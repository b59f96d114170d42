// The engine for AMX. Tiles 0 to 3 hold a 2 x 2 patch of C, tiles 4 and 5 are from A, and 6 and 7 from B.
// A is read once and B once for each patch, so A is loaded with the hint that leaves B in the L1 cache.

constexpr int kTileRows = 16;

struct alignas(kCacheLine) TileShapes {
    uint8_t palette, start_row, reserved[14];
    uint16_t row_bytes[16];
    uint8_t rows[16];
};
constexpr TileShapes kTileShapes = {1, 0, {}, {64, 64, 64, 64, 64, 64, 64, 64}, {16, 16, 16, 16, 16, 16, 16, 16}};

// A macro, because tile numbers must be literals.
#define TILE_DOT(c, a, b)          \
    if constexpr (kPerWord == 2) { \
        _tile_dpbf16ps(c, a, b);   \
    } else {                       \
        _tile_dpbusd(c, a, b);     \
    }

template <class Dot>
struct TileEngine : Dot {
    static constexpr int kPerWord = Dot::kPerWord, kDepthStep = kTileRows, kRowStep = kTileRows;
    static constexpr int kBlocks = 4, kMostColumns = 2;

    static void begin() { _tile_loadconfig(&kTileShapes); }
    static void end() { _tile_release(); }

    static NOINLINE void multiply(const Product& p) {
        // GCC's tile loads do not tell the optimiser that they read memory.
        std::atomic_signal_fence(std::memory_order_seq_cst);
        p.columns == 2 ? patches<true>(p) : patches<false>(p);
        std::atomic_signal_fence(std::memory_order_seq_cst);
    }

private:
    template <bool kWide>
    static INLINE void patches(const Product& p) {
        int row = 0;
        for (; row + 2 * kTileRows <= p.rows; row += 2 * kTileRows) patch<true, kWide>(p, row);
        if (row < p.rows) patch<false, kWide>(p, row);
    }

    template <bool kTall, bool kWide>
    static INLINE void patch(const Product& p, int row) {
        const int64_t a_bytes = p.a_pitch * sizeof(float);
        Vec* const c = p.c + row;
        if (p.accumulate) {
            _tile_loadd(0, c, sizeof(Vec));
            if (kWide) _tile_loadd(1, c + p.c_pitch, sizeof(Vec));
            if (kTall) _tile_loadd(2, c + kTileRows, sizeof(Vec));
            if (kTall && kWide) _tile_loadd(3, c + p.c_pitch + kTileRows, sizeof(Vec));
        } else {
            _tile_zero(0);
            _tile_zero(1);
            _tile_zero(2);
            _tile_zero(3);
        }
        for (const Term* term = p.terms; term != p.terms + p.term_count; ++term) {
            const float* a = term->a + row * p.a_pitch;
            const Vec* b = term->b;
            for (int k = 0; k < term->depth; k += kDepthStep) {
                _tile_stream_loadd(4, a + k, a_bytes);
                _tile_loadd(6, b + k, sizeof(Vec));
                TILE_DOT(0, 4, 6)
                p.lookahead.step();
                if (kWide) {
                    _tile_loadd(7, b + p.b_pitch + k, sizeof(Vec));
                    TILE_DOT(1, 4, 7)
                }
                if (kTall) {
                    _tile_stream_loadd(5, a + kTileRows * p.a_pitch + k, a_bytes);
                    TILE_DOT(2, 5, 6)
                    if (kWide) {
                        TILE_DOT(3, 5, 7)
                    }
                }
            }
        }
        _tile_stored(0, c, sizeof(Vec));
        if (kWide) _tile_stored(1, c + p.c_pitch, sizeof(Vec));
        if (kTall) _tile_stored(2, c + kTileRows, sizeof(Vec));
        if (kTall && kWide) _tile_stored(3, c + p.c_pitch + kTileRows, sizeof(Vec));
    }
};
