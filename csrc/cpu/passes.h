// The loops of pass.h. Each widens a few rows to floats, zero-padded to whole vectors, and works on them in cache.

constexpr float kInt8Max = 127, kTiny = 1e-30f;

// Rows of floats, in memory of the thread's own.
class Rows {
public:
    Rows(int64_t count, int64_t dim)
        : dim(int(dim)), width(int(ceil_div(dim, kLanes))), buffer_(count * width * sizeof(Vec)) {}

    Vec* operator[](int64_t row) const { return buffer_.as<Vec>() + row * width; }
    void clear(int64_t row, int64_t count = 1) const { std::memset((*this)[row], 0, count * width * sizeof(Vec)); }

    INLINE Vec* read(int64_t row, const char* from, Type type) const {
        Vec* const to = (*this)[row];
        const int whole = dim / kLanes, bytes = kLanes * size_of(type);
        for (int i = 0; i < whole; ++i) to[i] = as_floats(from + i * bytes, type);
        if (whole < width) {  // Half a vector is left.
            const Vec last = load_first(from + whole * bytes, bytes / 2 / kWord);
            to[whole] = as_floats(&last, type);
        }
        return to;
    }

    // One head's 16-bit rows lie too far apart for the processor's own prefetcher.
    INLINE void prefetch(const char* row) const {
        for (int i = 0; i < 2 * dim; i += kCacheLine) _mm_prefetch(row + i, _MM_HINT_T1);
    }

    // To 16 bits.
    INLINE void write(int64_t row, char* to, Type type) const {
        const Vec* const from = (*this)[row];
        const int whole = dim / kLanes;
        for (int i = 0; i < whole; ++i) store_halves(to + i * kLanes * 2, narrow(from[i], type));
        if (whole < width) {
            Vec last;
            store_halves(&last, narrow(from[whole], type));
            std::memcpy(to + whole * kLanes * 2, &last, kLanes);
        }
    }

    INLINE void add_to(int64_t row, const Vec* x, float factor) const {
        Vec* const to = (*this)[row];
        for (int i = 0, end = width; i < end; ++i) to[i] = mul_add(x[i], splat(factor), to[i]);
    }

    // The sum over a row's channels of what `term` gives for each vector.
    template <class Terms>
    INLINE float sum(Terms term) const {
        Vec sums = zero();
        for (int i = 0; i < width; ++i) sums = add(sums, term(i));
        float lanes[kLanes];
        store(lanes, sums);
        UNROLL for (int half = kLanes / 2; half > 0; half /= 2) {
            UNROLL for (int i = 0; i < half; ++i) lanes[i] += lanes[i + half];
        }
        return lanes[0];
    }

    INLINE float dot(const Vec* a, const Vec* b) const {
        return sum([&](int i) { return mul(a[i], b[i]); });
    }

    // `kLanes` rows from `row` on become a column of `width * kLanes` vectors.
    void to_column(int64_t row, Vec* column) const {
        rows_to_column(reinterpret_cast<const char*>((*this)[row]), width * sizeof(Vec), kLanes, dim, column,
                       width * kLanes);
    }

    const int dim, width;

private:
    static INLINE Vec as_floats(const void* p, Type type) {
        if (type != kInt8) return type == kFloat32 ? load(p) : widen(p, type);
        const Vec x = widen_bytes(p);
        return choose(at_most(x, splat(kInt8Max)), x, sub(x, splat(256)));
    }

    const Buffer buffer_;
};

// Unlike `maximum`, NaN if either is.
INLINE Vec greatest(Vec a, Vec b) { return choose(equal(a, a), maximum(a, b), a); }

class Packer {
    enum { kMean = kKeyBlock, kWeights, kKeyMean, kSigns, kRows };

public:
    using Arguments = PackTokens;
    explicit Packer(const PackTokens& p) : p_(p), rows_(kRows, p.dim), columns_(kKeyBlock, p.dim) {}

    void run(int64_t task) const {
        const int64_t blocks = p_.tasks / p_.heads, h = task / blocks, block = task % blocks, first = block * kKeyBlock;
        const int64_t given_head = h / p_.group;
        const auto token = [&](int64_t place) { return p_.given.at(*p_.order.row<int32_t>(place), given_head, 0); };
        for (int n = 0; n < kKeyBlock; ++n) rows_.read(n, token(first + n), p_.given.type);
        rows_.clear(kMean);
        for (int n = 0; n < kKeyBlock; ++n) rows_.add_to(kMean, rows_[n], 1.f / kKeyBlock);
        const Vec *const mean = rows_[kMean], *const weights = rows_.read(kWeights, p_.weights.at(h, 0, 0), kFloat32);
        std::memcpy(p_.means.row<float>(h, block), mean, p_.dim * kWord);
        rows_.read(kKeyMean, p_.k_mean.at(h, 0, 0), kFloat32);

        for (int n = 0; n < kKeyBlock; ++n) {
            if (block + 1 < blocks) rows_.prefetch(token(first + kKeyBlock + n));
            const Vec* const x = rows_[n];
            *p_.distances.row<float>(h, first + n) = rows_.sum([&](int i) {
                const Vec difference = sub(x[i], mean[i]);
                return mul(mul(difference, difference), weights[i]);
            });
            if (p_.moments.data) {
                float* const moments = p_.moments.row<float>(0, h, first + n);
                moments[0] = rows_.sum([&](int i) { return mul(mul(x[i], x[i]), weights[i]); });
                moments[p_.moments.stride[0]] = rows_.dot(x, rows_[kKeyMean]);
            }
            if (!p_.scales.data) rows_.write(n, p_.tokens.row<char>(h, first + n), p_.tokens.type);
        }
        if (p_.scales.data) to_int8(h, block);
    }

private:
    // In columns, where neither the transform nor a token's largest channel crosses lanes.
    void to_int8(int64_t h, int64_t block) const {
        const bool keys = !p_.moments.data;
        const Vec* const signs = rows_.read(kSigns, p_.signs.data, kFloat32);
        for (int n = 0; n < kKeyBlock; ++n) {
            Vec *const x = rows_[n], *const mean = rows_[kKeyMean];
            for (int i = 0, end = rows_.width; i < end; ++i) x[i] = mul(keys ? sub(x[i], mean[i]) : x[i], signs[i]);
        }
        float scales[kKeyBlock];
        for (int n = 0; n < kKeyBlock; n += kLanes) {
            rows_.to_column(n, columns_[n]);
            store(scales + n, divide(transform(columns_[n]), splat(kInt8Max)));
        }
        if (keys) {
            Vec largest = zero();
            for (const float scale : scales) largest = greatest(splat(scale), largest);
            for (int n = 0; n < kKeyBlock; n += kLanes) store(scales + n, largest);
        }
        std::memcpy(p_.scales.row<float>(h, keys ? block : block * kKeyBlock), scales, keys ? kWord : sizeof scales);

        for (int n = 0; n < kKeyBlock; n += kLanes) {
            Vec* const x = columns_[n];
            const Vec factor = divide(splat(1), load(scales + n));
            for (int d = 0, end = rows_.dim; d < end; d += 4) {
                const Vec four = low_halves(two_bytes(x + d, factor), two_bytes(x + d + 2, factor));
                x[d / 4] = bit_xor(four, splat_bits(0x80808080));
            }
            column_to_rows(x, rows_.dim / 4, p_.tokens.row<char>(h, block * kKeyBlock + n), p_.tokens.pitch(1), kLanes);
        }
    }

    // The Hadamard transform of each group of `dim & -dim` channels. Returns the largest magnitudes, or `kTiny`.
    Vec transform(Vec* x) const {
        const int dim = rows_.dim;
        for (int step = 1; step < (dim & -dim); step *= 2) {
            for (int first = 0; first < dim; first += 2 * step) {
                for (int d = first; d < first + step; ++d) {
                    const Vec a = x[d], b = x[d + step];
                    x[d] = add(a, b);
                    x[d + step] = sub(a, b);
                }
            }
        }
        Vec largest = splat(kTiny);
        for (int d = 0; d < dim; ++d) largest = greatest(maximum(x[d], sub(zero(), x[d])), largest);
        return largest;
    }

    // x[0] and x[1], times `factor`, rounded and plus 128, in the low half of each word. NaN counts as 0.
    static INLINE Vec two_bytes(const Vec* x, Vec factor) {
        constexpr float kRounder = 3 << 22;  // Floats of this size are whole numbers, which their low bits hold.
        Vec rounded[2];
        UNROLL for (int i = 0; i < 2; ++i) {
            const Vec y = mul_add(x[i], factor, splat(kRounder + 128));
            rounded[i] = choose(equal(y, y), y, splat(kRounder + 128));
        }
        return mul_add(sub(rounded[1], splat(kRounder)), splat(256), rounded[0]);
    }

    const PackTokens& p_;
    const Rows rows_, columns_;
};

// A level skips all that the one before it does. So each block is added once, to the first level that skips it or to
// one past the last, and the levels' sums accumulate. They start from 0 times everything, so that NaN reaches all.
class Summer {
    enum { kOut, kA, kB, kGuess, kRows };

public:
    using Arguments = SumPulls;
    explicit Summer(const SumPulls& p)
        : p_(p),
          rows_(kRows, p.dim),
          values_(p.blocks, p.dim),
          pulls_(p.levels + 1, p.dim),
          guesses_(p.levels + 1, p.dim),
          terms_(p.term_count, p.levels + 1) {}

    void run(int64_t task) const {
        const int64_t r = task / p_.heads, h = task % p_.heads;
        rows_.clear(0, kRows);
        for (int64_t n = 0; n < p_.blocks; ++n) {
            rows_.add_to(kOut, values_.read(n, p_.outputs.at(n, r, h), p_.outputs.type), term(0, h, r, n));
        }
        *p_.sizes.row<float>(h, r) = rows_.dot(rows_[kOut], rows_[kOut]);
        sort_blocks(h, r);
        accumulate(h, r);
    }

private:
    float term(int64_t t, int64_t h, int64_t r, int64_t n) const { return *p_.terms.row<float>(t, h, r, n); }
    float* by_level(int64_t t) const { return reinterpret_cast<float*>(terms_[t]); }

    void sort_blocks(int64_t h, int64_t r) const {
        pulls_.clear(0, p_.levels + 1);
        guesses_.clear(0, p_.levels + 1);
        terms_.clear(0, p_.term_count);
        const float* const thresholds = p_.thresholds.row<float>(h);
        for (int64_t n = 0; n < p_.blocks; ++n) {
            values_.add_to(n, rows_[kOut], -1);
            *p_.pulls.row<float>(h, r, n) = rows_.dot(values_[n], values_[n]);
            const float score = *p_.score.row<float>(h, r, n);
            int level = 0;
            for (int i = 0; i < p_.levels; ++i) level += !(score < thresholds[i]);
            pulls_.add_to(level, values_[n], term(0, h, r, n));
            guesses_.add_to(level, values_.read(n, p_.v_means.at(h, n, 0), p_.v_means.type), term(1, h, r, n));
            for (int t = 0; t < p_.term_count; ++t) by_level(t)[level] += term(t, h, r, n);
        }
    }

    void accumulate(int64_t h, int64_t r) const {
        for (int t = 0; t < p_.term_count; ++t) {
            float total = 0 * terms_.sum([&](int i) { return terms_[t][i]; });
            for (int i = 0; i < p_.levels; ++i) *p_.totals.row<float>(t, h, r, i) = total += by_level(t)[i];
        }
        for (int level = 0; level <= p_.levels; ++level) {
            rows_.add_to(kA, pulls_[level], 0);
            rows_.add_to(kGuess, guesses_[level], 0);
        }
        const Vec *const a = rows_[kA], *const b = rows_[kB];
        for (int level = 0; level < p_.levels; ++level) {
            rows_.add_to(kA, pulls_[level], 1);
            rows_.add_to(kGuess, guesses_[level], 1);
            rows_.clear(kB);
            rows_.add_to(kB, rows_[kGuess], 1 / std::max(*p_.totals.row<float>(1, h, r, level), kTiny));
            rows_.add_to(kB, rows_[kOut], -1);
            *p_.products.row<float>(0, h, r, level) = rows_.dot(a, a);
            *p_.products.row<float>(1, h, r, level) = rows_.dot(a, b);
            *p_.products.row<float>(2, h, r, level) = rows_.dot(b, b);
        }
    }

    const SumPulls& p_;
    const Rows rows_, values_, pulls_, guesses_, terms_;
};

class Mixer {
    static constexpr int kColumns = kQueryBlock / kLanes, kFarKeys = 48;  // whole patches for both instruction sets

public:
    using Arguments = MixRows;
    explicit Mixer(const MixRows& p) : p_(p), rows_(kLanes, p.dim), columns_(kQueryBlock, p.dim) {}

    void run(int64_t task) const {
        mix(task % p_.heads, task / p_.heads);
        score_far_keys(task % p_.heads, task / p_.heads);
    }

private:
    void mix(int64_t h, int64_t block) const {
        const Vec* const fill = rows_.read(1, p_.fill.at(h, block, 0), kFloat32);
        for (int64_t m = block * kQueryBlock; m < std::min((block + 1) * kQueryBlock, p_.queries); ++m) {
            Vec* const x = rows_.read(0, p_.kept.at(m, h, 0), p_.kept.type);
            const Vec share = splat(*p_.share.row<float>(h, m));
            for (int i = 0, end = rows_.width; i < end; ++i) x[i] = mul_add(share, sub(fill[i], x[i]), x[i]);
            *p_.found.row<float>(0, h, m) = rows_.dot(x, x);
            rows_.write(0, p_.out.row<char>(*p_.order.row<int32_t>(m), h), p_.out.type);
        }
    }

    void score_far_keys(int64_t h, int64_t block) const {
        constexpr int kStrip = FloatEngine::kMostColumns;
        constexpr float kBiases[] = {-kInfinity, 0};
        const int64_t first_row = block * kQueryBlock;
        Vec best[kColumns], scores[kStrip][kFarKeys];
        for (int m = 0; m < kQueryBlock; m += kLanes) {
            for (int i = 0; i < kLanes; ++i) rows_.read(i, p_.q.at(h, first_row + m + i, 0), p_.q.type);
            rows_.to_column(0, columns_[m]);
            best[m / kLanes] = splat(-kInfinity);
        }
        Lookahead none(0);
        for (int64_t first = 0; first < p_.blocks; first += kFarKeys) {
            const int count = int(std::min<int64_t>(kFarKeys, p_.blocks - first));
            for (int column = 0; column < kColumns; column += kStrip) {
                const Term term{p_.far_keys.row<float>(h, first), columns_[column * kLanes], rows_.dim};
                FloatEngine::multiply({&term, 1, scores[0], round_up(count, FloatEngine::kRowStep), kStrip,
                                       int(p_.far_keys.stride[1]), rows_.width * kLanes, kFarKeys, false, none});
                for (int n = 0; n < count; ++n) {
                    const Vec bias = splat(kBiases[*p_.skipped.row<bool>(h, block, first + n)]);
                    UNROLL for (int i = 0; i < kStrip; ++i) {
                        best[column + i] = greatest(add(scores[i][n], bias), best[column + i]);
                    }
                }
            }
        }
        std::memcpy(p_.found.row<float>(1, h, first_row), best, sizeof best);
    }

    const MixRows& p_;
    const Rows rows_, columns_;
};

template <class Loop>
NOINLINE void do_tasks(const Pass& pass, std::atomic<int64_t>& next) {
    const FlushDenormals flush;
    const Loop loop(static_cast<const typename Loop::Arguments&>(pass));
    // Long runs keep threads off each other's pages, and several for each let a slow thread do fewer.
    const int64_t run = pass.tasks / (8 * pass.threads) + 1;
    for (int64_t first; (first = next.fetch_add(run)) < pass.tasks;) {
        for (int64_t task = first; task < std::min(first + run, pass.tasks); ++task) loop.run(task);
    }
}

bool run_pass(const Pass& pass) {
    constexpr decltype(&do_tasks<Packer>) kLoops[] = {do_tasks<Packer>, do_tasks<Summer>, do_tasks<Mixer>};
    return launch(pass, kLoops[pass.kind]);
}
