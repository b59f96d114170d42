// Flash attention, transposed so that vector lanes are queries: S' = K Q', then O' += V' P'.
//
// A task's queries are packed once, into columns of `kLanes`; a few columns make a strip. For a few key blocks at a
// time, each strip gets the blocks' scores, turns them into weights, and adds their product with V to its output.
// Only K and V come from beyond the core's own caches.
//
// `Score` and `Value` are the engines (product.h) for the two products. They fix the operands' formats: floats,
// widened from either 16-bit type as each block is used; pairs of bf16; or, for scores, four int8.

#include "layout.h"
#include "softmax.h"

template <class Score, class Value>
class Worker {
    static constexpr bool kIntScores = Score::kPerWord == 4;
    static constexpr bool kFloatKeys = Score::kPerWord == 1, kFloatValues = Value::kPerWord == 1;
    static constexpr int kBlocks = Value::kBlocks, kStripColumns = std::min(Score::kMostColumns, Value::kMostColumns);
    static constexpr int kWeightWords = kKeyBlock / Value::kPerWord;  // also the pitch of V's rows
    static constexpr int kWeightPitch = kBlocks * kWeightWords;
    static_assert(kBlocks == 1 || !(kFloatKeys || kFloatValues), "there is room to widen one block");
    static_assert(kBlocks <= Lookahead::kMostBlocks && kFewestTaskRows % (kStripColumns * kLanes) == 0);

    // The int8 instructions take one unsigned operand, so K is packed plus 128, and scores are 128 * sum(Q) too high.
    static constexpr uint32_t kKeyFlip = kIntScores ? 0x80808080 : 0;

    struct Column {
        RunningSoftmax softmax;
        Vec scale;   // of each query's scores
        Vec excess;  // of its int8 scores
    };

    // The state of the strip being worked on.
    struct Strip {
        int first_column, columns;
        Term pending[kBlocks];  // weights that are not yet multiplied by V
        int pending_count;
    };

public:
    // A packed block is K as [kKeyBlock][key_words], then V as [value_rows][kKeyBlock] in 16 bits.
    static int row_words(const Call& call) { return int(call.head_dim) * size_of(call.q.type) / kWord; }
    static int key_words(const Call& call) { return round_up(row_words(call), Score::kDepthStep); }
    static int value_rows(const Call& call) { return round_up(int(call.head_dim), Value::kRowStep); }
    static int block_bytes(const Call& call) { return kKeyBlock * (key_words(call) * kWord + value_rows(call) * 2); }

    Worker(const Call& call, int task_rows)
        : call_(call),
          dim_(int(call.head_dim)),
          key_words_(key_words(call)),
          depth_(kFloatKeys ? dim_ : key_words_),
          query_pitch_(round_up(depth_, kLanes)),
          output_pitch_(round_up(dim_, kLanes)),
          queries_(ceil_div(task_rows, kLanes) * query_pitch_ * sizeof(Vec)),
          outputs_(ceil_div(task_rows, kLanes) * output_pitch_ * sizeof(Vec)),
          scores_(kStripColumns * kKeyBlock * sizeof(Vec)),
          weights_(kStripColumns * kWeightPitch * sizeof(Vec)),
          wide_keys_(kFloatKeys ? kKeyBlock * dim_ * kWord : 0),
          wide_values_(kFloatValues ? kKeyBlock * dim_ * kWord : 0),
          lookahead_(block_bytes(call)) {
        Score::begin();
    }

    ~Worker() { Score::end(); }

    void run(const Task& task, PackedHead& head) {
        task_ = task;
        const int columns = ceil_div(task.rows, kLanes);
        list_visits(call_, task, visits_);
        for (const Visit& visit : visits_) pack_block(visit, head);
        for (int column = 0; column < columns; ++column) start_column(column);
        std::fill_n(has_output_, kTaskColumns / kStripColumns, false);

        for (size_t first = 0; first < visits_.size(); first += kBlocks) {
            const int count = int(std::min<size_t>(kBlocks, visits_.size() - first));
            const float *keys[kBlocks], *values[kBlocks];
            for (int i = 0; i < count; ++i) fetch_block(visits_[first + i], head, keys[i], values[i]);
            lookahead_.clear();
            for (size_t i = first + kBlocks; i < std::min(first + 2 * kBlocks, visits_.size()); ++i) {
                lookahead_.add(head.await(visits_[i].id));
            }
            for (int column = 0; column < columns; column += kStripColumns) {
                Strip strip{column, std::min(kStripColumns, columns - column), {}, 0};
                for (int i = 0; i < count; ++i) weigh_block(strip, visits_[first + i], i, keys[i], values[i]);
                add_values(strip);
            }
        }
        for (int column = 0; column < columns; ++column) finish_column(column);
    }

private:
    static constexpr int kTaskColumns = kMostTaskRows / kLanes;

    int64_t first_row(int column) const { return task_.first_row + column * kLanes; }
    int rows(int column) const { return std::min(kLanes, task_.rows - column * kLanes); }
    Vec* output(int column) const { return outputs_.as<Vec>() + column * output_pitch_; }
    bool& has_output(int column) { return has_output_[column / kStripColumns]; }

    void pack_block(const Visit& visit, PackedHead& head) const {
        int place;
        float* block = head.claim(visit.id, place);
        if (!block) return;
        const View &k = call_.k, &v = call_.v;
        copy_rows(k.at(task_.b, visit.first_key, task_.kv_head), k.pitch(1), visit.keys, row_words(call_), block,
                  key_words_, kKeyFlip);
        transpose_values(v.at(task_.b, visit.first_key, task_.kv_head), v.pitch(1), visit.keys, dim_,
                         block + kKeyBlock * key_words_);
        head.publish(visit.id, place);
    }

    void fetch_block(const Visit& visit, const PackedHead& head, const float*& keys, const float*& values) const {
        keys = head.await(visit.id);
        values = keys + kKeyBlock * key_words_;
        if constexpr (kFloatKeys) {
            widen_all(keys, call_.k.type, visit.keys * dim_, wide_keys_.as<float>());
            keys = wide_keys_.as<float>();
        }
        if constexpr (kFloatValues) {
            for (int d = 0; d < dim_; ++d) {
                widen_all(values + d * kKeyBlock / 2, call_.v.type, visit.keys,
                          wide_values_.as<float>() + d * kKeyBlock);
            }
            values = wide_values_.as<float>();
        }
    }

    void start_column(int index) {
        const char* from = call_.q.at(task_.b, first_row(index), task_.h);
        int64_t pitch = call_.q.pitch(1);
        Vec* queries = queries_.as<Vec>() + index * query_pitch_;
        if constexpr (kFloatKeys) {
            float* wide = wide_keys_.as<float>();  // free until the first block
            for (int i = 0; i < rows(index); ++i) {
                copy_rows(from + i * pitch, 0, 1, dim_ / 2, scores_.as<float>(), dim_ / 2, 0);
                widen_all(scores_.as<float>(), call_.q.type, dim_, wide + i * dim_);
            }
            from = reinterpret_cast<const char*>(wide);
            pitch = dim_ * kWord;
        }
        rows_to_column(from, pitch, rows(index), dim_ / Score::kPerWord, queries, query_pitch_);

        Column& column = columns_[index];
        column.softmax.reset();
        column.scale = splat(float(call_.scale));
        column.excess = zero();
        if constexpr (kIntScores) {
            const float* scales = call_.q_scale + (task_.b * call_.heads + task_.h) * call_.queries + first_row(index);
            column.scale = mul(column.scale, load_first(scales, rows(index)));
            for (int k = 0; k < depth_; ++k)
                column.excess = Score::step(splat_bits(kKeyFlip), queries[k], column.excess);
            column.excess = from_int(column.excess);
        }
    }

    // Leaves the weights of a block in the strip's `slot`, pending.
    void weigh_block(Strip& strip, const Visit& visit, int slot, const float* keys, const float* values) {
        const bool causal = visit.edge && call_.causal;
        if (causal && visit.first_key >= first_row(strip.first_column + strip.columns)) return;
        const Term term{keys, queries_.as<Vec>() + strip.first_column * query_pitch_, depth_};
        Score::multiply({&term, 1, scores_.as<Vec>(), round_up(visit.keys, Score::kRowStep), strip.columns, depth_,
                         query_pitch_, kKeyBlock, false, lookahead_});

        Vec* const weights = weights_.as<Vec>() + slot * kWeightWords;
        for (int i = 0; i < strip.columns; ++i) {
            const int index = strip.first_column + i;
            Column& column = columns_[index];
            Vec* const scores = scores_.as<Vec>() + i * kKeyBlock;
            const Vec scale = kIntScores ? mul(column.scale, splat(key_scale(visit))) : column.scale;
            const bool masked =
                (visit.edge && call_.mask.data) || (causal && visit.first_key + visit.keys - 1 > first_row(index));
            if (masked || !weigh_quickly(column, scores, visit.keys, scale, weights + i * kWeightPitch)) {
                weigh_carefully(strip, index, visit, scores, scale, weights + i * kWeightPitch);
            }
        }
        const int depth = round_up(ceil_div(visit.keys, Value::kPerWord), Value::kDepthStep);
        strip.pending[strip.pending_count++] = {values, weights, depth};
    }

    float key_scale(const Visit& visit) const {
        const int64_t head = task_.b * call_.kv_heads + task_.kv_head;
        return call_.k_scale[head * ceil_div(call_.keys, kKeyBlock) + visit.first_key / kKeyBlock];
    }

    template <bool kIntegers>
    INLINE Sums weigh(const Vec* scores, int count, Vec factor, Vec offset, Vec* weights) const {
        return call_.lse ? exponentiate<Value, kIntegers, true>(scores, count, factor, offset, weights)
                         : exponentiate<Value, kIntegers, false>(scores, count, factor, offset, weights);
    }

    // The usual path: one pass, with the shift as it is. Returns false, having counted nothing, if that will not do.
    INLINE bool weigh_quickly(Column& column, const Vec* scores, int count, Vec scale, Vec* weights) const {
        if (!column.softmax.foldable) return false;
        const Vec shift = kIntScores ? mul_add(column.excess, scale, column.softmax.shift) : column.softmax.shift;
        const Sums sums =
            weigh<kIntScores>(scores, count, mul(scale, splat(kLog2E)), mul(shift, splat(-kLog2E)), weights);
        if (!all(at_most(sums.rounded, splat(kLargestBlockSum)))) return false;
        column.softmax.count(sums);
        return true;
    }

    // Scales and masks the scores, and raises the shift if they are far above it.
    NOINLINE void weigh_carefully(Strip& strip, int index, const Visit& visit, Vec* scores, Vec scale, Vec* weights) {
        RunningSoftmax& softmax = columns_[index].softmax;
        const int count = visit.keys;
        const Vec excess = columns_[index].excess;
        for (int n = 0; n < count; ++n)
            scores[n] = mul(kIntScores ? sub(from_int(scores[n]), excess) : scores[n], scale);
        if (visit.edge && call_.mask.data) apply_mask(index, visit, scores);
        if (visit.edge && call_.causal) apply_causal_rule(index, visit, scores);

        Vec tops[2] = {splat(-kInfinity), splat(-kInfinity)};
        for (int n = 0; n < count; n += 2) {
            tops[0] = maximum(scores[n], tops[0]);
            tops[1] = maximum(scores[std::min(n + 1, count - 1)], tops[1]);
        }
        const Vec top = maximum(tops[0], tops[1]);
        if (!all(at_most(top, add(softmax.shift, splat(kLargestExcess))))) {
            add_values(strip);  // pending weights belong to the old shift
            const Vec factor = softmax.raise(top);
            if (has_output(index)) {
                Vec* const out = output(index);
                for (int d = 0, end = dim_; d < end; ++d) out[d] = mul(out[d], factor);
            }
        }

        const Vec shift = softmax.finite_shift();
        if (!softmax.foldable) {
            for (int n = 0; n < count; ++n) scores[n] = sub(scores[n], shift);
        }
        const Vec offset = softmax.foldable ? mul(shift, splat(-kLog2E)) : zero();
        softmax.count(weigh<false>(scores, count, splat(kLog2E), offset, weights));
    }

    // A forbidden key leaves no trace, even if its score is NaN or infinite.
    static INLINE Vec biased(Vec score, Vec bias) {
        return choose(equal(bias, splat(-kInfinity)), bias, add(score, bias));
    }

    void apply_mask(int index, const Visit& visit, Vec* scores) const {
        const View& mask = call_.mask;
        const int count = visit.keys, distinct = mask.stride[2] ? rows(index) : 1;
        const char* from = mask.at(task_.b, task_.h, first_row(index), visit.first_key);
        alignas(kCacheLine) float bias[kLanes][kKeyBlock];
        for (int i = 0; i < distinct; ++i) mask_row(from + i * mask.pitch(2), mask.type, mask.pitch(3), count, bias[i]);
        if (distinct == 1) {
            for (int n = 0; n < count; ++n) scores[n] = biased(scores[n], splat(bias[0][n]));
            return;
        }
        Vec column[kKeyBlock];
        rows_to_column(reinterpret_cast<const char*>(bias), sizeof bias[0], distinct, count, column,
                       round_up(count, kLanes));
        for (int n = 0; n < count; ++n) scores[n] = biased(scores[n], column[n]);
    }

    void apply_causal_rule(int index, const Visit& visit, Vec* scores) const {
        const int64_t lead = visit.first_key - first_row(index);  // key n is allowed in lanes from n + lead on
        for (int64_t n = std::max<int64_t>(0, 1 - lead); n < visit.keys; ++n) {
            scores[n] = choose(at_most(splat(float(n + lead)), lane_numbers()), scores[n], splat(-kInfinity));
        }
    }

    void add_values(Strip& strip) {
        if (strip.pending_count == 0) return;
        Value::multiply({strip.pending, strip.pending_count, output(strip.first_column), value_rows(call_),
                         strip.columns, kWeightWords, kWeightPitch, output_pitch_, has_output(strip.first_column),
                         lookahead_});
        has_output(strip.first_column) = true;
        strip.pending_count = 0;
    }

    void finish_column(int index) {
        const RunningSoftmax& softmax = columns_[index].softmax;
        const Condition empty = equal(softmax.sums.rounded, zero());
        const Vec factor = divide(splat(1), softmax.sums.rounded);
        const Type type = call_.v.type;
        Vec* const out = output(index);
        for (int d = 0, end = dim_; d < end; d += 2) {
            const Vec a = mul(out[d], factor), b = mul(out[d + 1], factor);
            if constexpr (kFloatValues) {
                out[d / 2] = choose(empty, zero(), high_halves(narrow(a, type), narrow(b, type)));
            } else {
                out[d / 2] = choose(empty, zero(), Value::pair(a, b));
            }
        }
        const int64_t row = (task_.b * call_.queries + first_row(index)) * call_.heads + task_.h;
        column_to_rows(out, dim_ / 2, reinterpret_cast<char*>(call_.out + row * dim_), call_.heads * dim_ * 2,
                       rows(index));
        if (!call_.lse) return;
        float shift[kLanes], sum[kLanes];
        store(shift, softmax.shift);
        store(sum, softmax.sums.exact);
        for (int i = 0; i < rows(index); ++i) call_.lse[row + i * call_.heads] = shift[i] + std::log(sum[i]);
    }

    const Call& call_;
    const int dim_, key_words_, depth_, query_pitch_, output_pitch_;
    const Buffer queries_, outputs_, scores_, weights_, wide_keys_, wide_values_;
    Lookahead lookahead_;
    Task task_;
    std::vector<Visit> visits_;
    Column columns_[kTaskColumns];
    bool has_output_[kTaskColumns / kStripColumns];
};

template <class Score, class Value>
NOINLINE void work(const Call& call, Schedule& schedule, KeyCache& cache) {
    const FlushDenormals flush;
    Worker<Score, Value> worker(call, schedule.task_rows);
    KeyCache::Lease lease(cache);
    for (int64_t first, end; schedule.next_run(first, end);) {
        PackedHead& head = lease.of(first / schedule.per_kv_head);
        for (int64_t number = first; number < end; ++number) {
            // A run that spans heads has them to itself, so it can go on in the same memory without a lock.
            if (number > first && number % schedule.per_kv_head == 0) head.clear();
            worker.run(schedule.task(number), head);
        }
    }
}

template <class Score, class Value>
int64_t attend(const Call& call) {
    return launch(call, work<Score, Value>, Worker<Score, Value>::block_bytes(call));
}
