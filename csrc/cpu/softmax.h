// The running softmax of one column of queries. Each lane is a query, so nothing here crosses lanes.
//
// Weights are exp(score - shift). The shift is a score that the row has had, so the sum is at least 1 and cannot
// underflow. It need not be the largest: it moves only when the weights would grow too big.

constexpr float kLog2E = 1.44269504f;
constexpr float kLargestBlockSum = 1 << 24;
constexpr float kLargestExcess = 11;         // of a score over the shift; kKeyBlock * e^11 < kLargestBlockSum
constexpr float kLargestFoldedShift = 1024;  // up to here, shift * kLog2E is rounded by under 1e-4

// 2^x, exact at whole numbers. The relative error is 9e-5 if `kCoarse`, far below bf16's rounding, and 3e-6 if not.
template <bool kCoarse>
INLINE Vec power_of_two(Vec x) {
    x = exponent_range(x);
    const Vec f = fraction(x);
    Vec y;
    if constexpr (kCoarse) {
        y = mul_add(mul_add(splat(0.07706704f), f, splat(0.22764498f)), f, splat(0.69511679f));
    } else {
        y = mul_add(mul_add(splat(0.01342668f), f, splat(0.05224247f)), f, splat(0.24128021f));
        y = mul_add(y, f, splat(0.69304484f));
    }
    return scale_by_floor(mul_add(y, f, splat(1)), x);
}

struct Sums {
    Vec rounded;  // of the weights as V is multiplied by them, so that their rounding cancels in the output
    Vec exact;    // for the log-sum-exp
};

// Writes 2^(scores * factor + offset) as `Engine`'s operand, zero-padded to its depth, and returns the sums.
template <class Engine, bool kIntegers, bool kExactSum>
INLINE Sums exponentiate(const Vec* scores, int count, Vec factor, Vec offset, Vec* weights) {
    constexpr bool kPairs = Engine::kPerWord == 2;
    Vec sums[2] = {zero(), zero()}, exact = zero();  // two, to halve the chain of dependent additions
    const auto weight = [&](int n) {
        return power_of_two<kPairs>(mul_add(kIntegers ? from_int(scores[n]) : scores[n], factor, offset));
    };
    const auto put = [&](int n, Vec a, Vec b, Vec& sum) {
        if constexpr (kPairs) {
            const Vec pair = weights[n / 2] = Engine::pair(a, b);
            sum = Engine::step(pair, splat_bits(0x3f803f80), sum);  // times a pair of ones
            if constexpr (kExactSum) exact = add(exact, add(a, b));
        } else {
            weights[n] = a;
            weights[n + 1] = b;
            sum = add(sum, add(a, b));
        }
    };
    int n = 0;
    for (; n + 4 <= count; n += 4) {
        put(n, weight(n), weight(n + 1), sums[0]);
        put(n + 2, weight(n + 2), weight(n + 3), sums[1]);
    }
    for (; n < count; n += 2) put(n, weight(n), n + 1 < count ? weight(n + 1) : zero(), sums[0]);
    for (int word = n / Engine::kPerWord; word % Engine::kDepthStep; ++word) weights[word] = zero();
    const Vec sum = add(sums[0], sums[1]);
    return {sum, kPairs ? exact : sum};
}

struct RunningSoftmax {
    Vec shift;  // -inf until the row meets an allowed key
    Sums sums;
    bool foldable;  // whether every lane's shift is small enough to be folded into the multiply-add

    void reset() {
        shift = splat(-kInfinity);
        sums = {zero(), zero()};
        foldable = false;
    }

    Vec finite_shift() const { return choose(equal(shift, splat(-kInfinity)), zero(), shift); }

    void count(const Sums& block) { sums = {add(sums.rounded, block.rounded), add(sums.exact, block.exact)}; }

    // Raises the shift to `top` where that is higher. Returns the factor by which all earlier weights shrink.
    Vec raise(Vec top) {
        const Vec before = shift;
        shift = maximum(top, shift);
        foldable = all(at_most(maximum(shift, sub(zero(), shift)), splat(kLargestFoldedShift)));
        const Vec factor = power_of_two<false>(mul(sub(before, finite_shift()), splat(kLog2E)));
        sums = {mul(sums.rounded, factor), mul(sums.exact, factor)};
        return factor;
    }
};
