"""The passes of backends/sparse.py, which states what each computes.

Tables are contiguous unless strides are given. `count` is the number of key blocks; a step takes BLOCKS of them.
"""

import math

import triton
import triton.language as tl

from lightx2v_xpu.backends import sparse_contract as sparse
from lightx2v_xpu.backends.triton.kernels.attention import INF, KEY_BLOCK, LN_2, LOG2_E, QUERY_BLOCK

ABSENT, OPTIONAL, EDGE = map(tl.constexpr, (sparse.ABSENT, sparse.OPTIONAL, sparse.EDGE))
LEVELS, LOWEST_LEVEL, LEVEL_STEP = map(tl.constexpr, (sparse.LEVELS, sparse.LOWEST_LEVEL, sparse.LEVEL_STEP))
INT8_MAX, LOG_LOUD, ROUNDING = map(tl.constexpr, (sparse.INT8_MAX, math.log(sparse.LOUD), sparse.ROUNDING))
RARE_SPREAD, RARE_WEIGHT = map(tl.constexpr, (sparse.RARE_SPREAD, sparse.RARE_WEIGHT))
RARE_LIMIT, SEEN_WEIGHT = map(tl.constexpr, (sparse.RARE_LIMIT, sparse.SEEN_WEIGHT))
PRICE_STEPS, LOWEST_PRICE, PRICE_RANGE = map(
    tl.constexpr, (sparse.PRICE_STEPS, sparse.LOWEST_PRICE, sparse.PRICE_RANGE)
)
LOWEST_SCORE, INT8_VARIANCE, TINY = map(tl.constexpr, (sparse.LOWEST_SCORE, sparse.INT8_VARIANCE, sparse.TINY))
FAR_KEY_SUSPICION, MOST_SUSPICION = map(tl.constexpr, (sparse.FAR_KEY_SUSPICION, sparse.MOST_SUSPICION))
COLUMNS, STRATUM, FILL_TICKETS = map(tl.constexpr, (sparse.COLUMNS, sparse.STRATUM, sparse.FILL_TICKETS))
QUIET, SUSPECT_TICKETS = map(tl.constexpr, (sparse.QUIET, sparse.SUSPECT_TICKETS))
LOWEST = tl.constexpr(-1 / sparse.TINY)
# Adding 1.5 * 2^23 leaves the nearest integer in a float's low bits, much faster than a conversion.
ROUNDER = tl.constexpr(12582912.0)


@triton.jit
def _read(X, strides, Order, place, head, d, D: tl.constexpr):
    pointers = X + head * strides[2] + tl.load(Order + place)[:, None] * strides[1] + d.to(tl.int64) * strides[3]
    return tl.load(pointers, d < D, 0).to(tl.float32)


@triton.jit
def _channels(Table, head, d, D: tl.constexpr, ROWS: tl.constexpr = KEY_BLOCK):
    """Loads of one shape get one layout, which spares a trip through shared memory."""
    return tl.load(Table + tl.broadcast_to(head * D + d, ROWS, d.shape[1]), d < D, 0).to(tl.float32)


@triton.jit
def _distances(x, weights):
    mean = tl.sum(x, 0, keep_dims=True) / KEY_BLOCK
    return mean, tl.sum((x - mean) * (x - mean) * weights, 1)


@triton.jit
def _rotate(x, Signs, d, D: tl.constexpr):
    """A round turns every pair (a, b) into (a + b, a - b), the pairs twice as far apart as in the round before."""
    MIXED: tl.constexpr = D & -D
    ROWS: tl.constexpr = x.shape[0]
    x *= _channels(Signs, 0, d, D, ROWS)
    twice_second = 2.0 * tl.arange(0, 2)[None, None, :, None]
    for i in tl.static_range(8):
        if 2**i < MIXED:
            pairs = tl.reshape(x, ROWS, d.shape[1] // 2 ** (i + 1), 2, 2**i)
            x = tl.reshape(tl.sum(pairs, 2, keep_dims=True) - twice_second * pairs, ROWS, d.shape[1])
    return x


@triton.jit
def _huber(x, knee):
    bent = tl.minimum(x, knee)
    return bent * (x - bent / 2)


@triton.jit
def _steps(x):
    return tl.maximum(tl.max(tl.abs(x), 1), TINY) / INT8_MAX


@triton.jit
def _rounded(x):
    return (x + ROUNDER).to(tl.int32, bitcast=True).to(tl.int8)


@triton.jit(do_not_specialize=["queries", "q_blocks", "count", "heads", "group"])
def pack(
    OutQ, OutK, OutV, QScales, KScales, QMeans, VMeans, FarKeys, Peaks, Offsets, Distances,
    Q, K, V, QVariance, QMean, KVariance, KMean, QOrder, KOrder, Signs, q_strides, k_strides, v_strides,
    queries, q_blocks, count, heads, group, scale, knee, D: tl.constexpr, BLOCK_D: tl.constexpr,
):  # fmt: skip
    """A program takes KEY_BLOCK tokens of one head: Q's `q_blocks` come first, then K's and V's."""
    h, block = (tl.program_id(0) % heads).to(tl.int64), tl.program_id(0) // heads
    kv, row = h // group, tl.arange(0, KEY_BLOCK)
    # Eight channels to a thread suit the 16-bit loads and stores. The int8 store would ask for sixteen.
    d = tl.multiple_of(tl.max_contiguous(tl.arange(0, BLOCK_D), 8), 8)[None, :]
    if block < q_blocks:
        entry, place = h * q_blocks + block, block * KEY_BLOCK + row
        x, weights = _read(Q, q_strides, QOrder, place, h, d, D), _channels(KVariance, kv, d, D)
        mean, distances = _distances(x, weights)
        logs = tl.log(distances + TINY)
        tl.store(Distances + entry * KEY_BLOCK + row, tl.exp(logs - tl.sum(logs) / KEY_BLOCK))
        deviation = tl.sqrt(tl.sum(x * x * weights, 1)) * tl.abs(scale)
        offset = _huber(deviation, knee)
        if QScales is None:
            offset += tl.sum(x * _channels(KMean, kv, d, D), 1) * scale
            tl.store(OutQ + (entry * KEY_BLOCK + row)[:, None] * D + d, x, d < D)
        else:
            x = _rotate(x, Signs, d, D)
            mean, steps = tl.sum(x, 0, keep_dims=True) / KEY_BLOCK, _steps(x)
            tl.store(QScales + h * queries + place, steps, place < queries)
            tl.store(OutQ + (entry * KEY_BLOCK + row)[:, None] * D + d, _rounded(x * (1 / steps)[:, None]), d < D)
        tl.store(QMeans + entry * D + d, mean, d < D)
        tl.store(Offsets + entry * KEY_BLOCK + row, offset)
    elif block < q_blocks + count:
        entry, place = h * count + block - q_blocks, (block - q_blocks) * KEY_BLOCK + row
        x, q_mean = _read(K, k_strides, KOrder, place, kv, d, D), _channels(QMean, h, d, D)
        mean, distances = _distances(x, _channels(QVariance, h, d, D) + q_mean * q_mean)
        peak = tl.max(distances)
        far = tl.min(tl.where(distances < peak, KEY_BLOCK - 1, row))
        tl.store(Peaks + entry, tl.log(peak + TINY))
        if KScales is None:
            keys = x.to(OutK.dtype.element_ty)
        else:
            x = _rotate(x - _channels(KMean, kv, d, D), Signs, d, D)
            step = tl.max(_steps(x))
            tl.store(KScales + entry, step)
            keys = _rounded(x * (1 / step))
        tl.store(OutK + (entry * KEY_BLOCK + row)[:, None] * D + d, keys, d < D)
        tl.store(FarKeys + entry * D + tl.broadcast_to(d, KEY_BLOCK, BLOCK_D), keys, (row == far)[:, None] & (d < D))
    else:
        entry, place = h * count + block - q_blocks - count, (block - q_blocks - count) * KEY_BLOCK + row
        x = _read(V, v_strides, KOrder, place, kv, d, D)
        tl.store(OutV + (entry * KEY_BLOCK + row)[:, None] * D + d, x, d < D)
        mean, distances = _distances(x, 1.0)
        tl.store(VMeans + entry * D + d, mean, d < D)
        tl.store(Peaks + heads * count + entry, tl.log(tl.max(distances) + TINY))


@triton.jit(do_not_specialize=["rows", "count", "group"])
def score_blocks(
    Blocks, QMeans, K, KScales, KMean, rows, count, group, scale,
    D: tl.constexpr, BLOCK_D: tl.constexpr, ROWS: tl.constexpr, BLOCKS: tl.constexpr,
):  # fmt: skip
    """A program takes the means of ROWS query blocks through BLOCKS key blocks."""
    HALVES: tl.constexpr = QUERY_BLOCK // KEY_BLOCK
    h, m = tl.program_id(2).to(tl.int64), tl.program_id(0) * ROWS + tl.arange(0, ROWS)
    d, mean = tl.arange(0, BLOCK_D)[None, :], tl.zeros([ROWS, BLOCK_D], tl.float32)
    for i in tl.static_range(HALVES):
        mean += tl.load(QMeans + ((h * rows + m) * HALVES + i)[:, None] * D + d, (m < rows)[:, None] & (d < D), 0)
    mean /= HALVES
    if KScales is None:
        q, factor = mean.to(K.dtype.element_ty), tl.full([ROWS], scale * LOG2_E, tl.float32)
        shift = tl.sum(q.to(tl.float32) * _channels(KMean, h // group, d, D, ROWS), 1) * scale
    else:
        steps = _steps(mean)
        q, factor, shift = _rounded(mean / steps[:, None]), steps * (scale * LOG2_E), 0.0
    first = tl.program_id(1) * BLOCKS
    for n in range(first, tl.minimum(first + BLOCKS, count)):
        k = tl.load(K + (h * count + n) * KEY_BLOCK * D + (tl.arange(0, KEY_BLOCK)[:, None] * D + d), d < D, 0)
        s = (
            tl.dot(q, k.T).to(tl.float32)
            * (factor if KScales is None else factor * tl.load(KScales + h * count + n))[:, None]
        )
        top = tl.max(s, 1)
        mass = (top + tl.log2(tl.sum(tl.exp2(s - top[:, None]), 1))) * LN_2
        tl.store(Blocks + (h * rows + m) * count + n, mass - shift, m < rows)


@triton.jit(do_not_specialize=["count"])
def rank_blocks(Blocks, Lse, Sums, Peaks, Kinds, kind_strides, count, BLOCKS: tl.constexpr):
    """A program holds all the scores of one query block."""
    m, h, n = tl.program_id(0), tl.program_id(1).to(tl.int64), tl.arange(0, BLOCKS)
    row, live = h * tl.num_programs(0) + m, n < count
    kind = tl.load(Kinds + h * kind_strides[0] + m * kind_strides[1] + n, live, ABSENT)
    optional, mass = kind == OPTIONAL, tl.load(Blocks + row * count + n, live, 0)
    for i in tl.static_range(2):
        peaks = tl.load(Peaks + (i * tl.num_programs(1) + h) * count + n, live, 0)
        usual = live & (peaks > tl.sum(peaks) / count - QUIET)
        optional &= ~(peaks > tl.sum(tl.where(usual, peaks, 0.0)) / tl.sum(usual.to(tl.float32)) + LOG_LOUD)
    whole = tl.where((kind != ABSENT) & (kind != EDGE), mass, LOWEST)
    lse = tl.max(whole) + tl.log(tl.sum(tl.exp(whole - tl.max(whole))))
    share = tl.where(optional, tl.maximum(mass - lse, LOWEST_SCORE), 0.0)
    tl.store(Blocks + row * count + n, tl.where(optional, share, tl.where(kind == ABSENT, -INF, INF)), live)
    tl.store(Lse + row, lse)
    sums = (optional.to(tl.float32), share, share * share, (kind != ABSENT).to(tl.float32))
    for i in tl.static_range(4):
        tl.store(Sums + row * 4 + i, tl.sum(sums[i]))


@triton.jit
def _thresholds(Totals):
    number, level = tl.maximum(tl.load(Totals), 1.0), tl.arange(0, LEVELS)
    mean = tl.load(Totals + 1) / number
    deviation = tl.sqrt(tl.maximum(tl.load(Totals + 2) / number - mean * mean, 1e-4))
    return tl.where(level > 0, mean + deviation * (LOWEST_LEVEL + LEVEL_STEP * level), -INF)


@triton.jit(do_not_specialize=["queries", "rows", "count"])
def sum_levels(
    Skipped, RowSums, Rows, Out, Lse, QScales, KScales, VMeans, Offsets, Blocks, BlockLse, Totals,
    queries, rows, count, scale, D: tl.constexpr, BLOCK_D: tl.constexpr, BLOCKS: tl.constexpr, ALL_BLOCKS: tl.constexpr,
):  # fmt: skip
    """A program takes one sampled row of one head: all its masses at once, then its values twice."""
    r, h = tl.program_id(0).to(tl.int64), tl.program_id(1).to(tl.int64)
    sampled, heads = tl.num_programs(0), tl.num_programs(1)
    d, row, every = tl.arange(0, BLOCK_D)[None, :], tl.load(Rows + r), tl.arange(0, ALL_BLOCKS).to(tl.int64)
    Blocks += (h * rows + row // QUERY_BLOCK) * count

    log_masses = tl.load(Lse + (every * sampled + r) * heads + h, every < count, -INF)
    scores, top = tl.load(Blocks + every, every < count, INF), tl.maximum(tl.max(log_masses), LOWEST)
    lse = top + tl.log(tl.maximum(tl.sum(tl.exp(log_masses - top)), 1.0))
    among = tl.abs(scores) < INF
    each = 1 / tl.maximum(tl.sum(among.to(tl.float32)), 1.0)
    miss = tl.where(among, tl.maximum(log_masses - lse, LOWEST_SCORE) - scores, 0.0)
    bias = tl.sum(miss) * each
    spread = RARE_SPREAD * tl.sqrt(tl.maximum(tl.sum(tl.where(among, (miss - bias) * (miss - bias), 0.0)) * each, 1e-4))

    weighted = tl.zeros([BLOCKS, BLOCK_D], tl.float32)
    for first in range(0, count, BLOCKS):
        n = first + tl.arange(0, BLOCKS)[:, None]
        entry = (n.to(tl.int64) * sampled + r) * heads + h
        weighted += tl.exp(tl.load(Lse + entry, n < count, -INF) - lse) * tl.load(
            Out + entry * D + d, (n < count) & (d < D), 0
        )
    out = tl.sum(weighted, 0, keep_dims=True)

    dtype: tl.constexpr = VMeans.dtype.element_ty
    threshold = _thresholds(Totals + h * 4)[:, None]
    a, b = (tl.zeros([LEVELS, BLOCK_D], tl.float32),) * 2
    number, true, guessed, rates = (tl.zeros([LEVELS, BLOCKS], tl.float32),) * 4
    pulls, rounding, noises = (tl.zeros([BLOCKS], tl.float32),) * 3
    for first in range(0, count, BLOCKS):
        n = first + tl.arange(0, BLOCKS)
        entry, inside = (n.to(tl.int64) * sampled + r) * heads + h, (n < count)[:, None] & (d < D)
        mass, score = tl.exp(tl.load(Lse + entry, n < count, -INF) - lse), tl.load(Blocks + n, n < count, INF)
        values = tl.load(Out + entry[:, None] * D + d, inside, 0).to(tl.float32) - out
        means = tl.load(VMeans + (h * count + n)[:, None] * D + d, inside, 0)
        skip = (score[None, :] > -INF) & (score[None, :] < threshold)
        shares, guesses = tl.where(skip, mass[None, :], 0.0), tl.where(skip, tl.exp(score)[None, :], 0.0).to(dtype)
        a, b = tl.dot(shares.to(dtype), values.to(dtype), a), tl.dot(guesses, means, b)
        number, true, guessed = number + skip.to(tl.float32), true + shares, guessed + guesses.to(tl.float32)
        rates += tl.where(skip, tl.exp(-_huber(tl.maximum(-(score + bias) / spread, 0.0), 2 * spread))[None, :], 0.0)
        pull = tl.sum(values * values, 1)
        pulls += tl.where(tl.abs(score) < INF, pull, 0.0)
        if KScales is not None:
            steps = tl.load(KScales + h * count + n, n < count, 0)
            rounding, noises = rounding + steps * steps * mass * mass * pull, noises + steps * steps * mass

    guess, typical = tl.maximum(tl.sum(guessed, 1), TINY), tl.sum(pulls) * each
    b = b / guess[:, None] - out
    base = tl.load(Offsets + h * rows * QUERY_BLOCK + row) + tl.load(BlockLse + h * rows + row // QUERY_BLOCK) - lse
    by_level = (tl.sum(number, 1), tl.sum(true, 1), tl.log(guess) + base)
    by_level += (tl.sum(a * a, 1), tl.sum(a * b, 1), tl.sum(b * b, 1))
    by_level += (tl.minimum(tl.sum(rates, 1) * RARE_WEIGHT, RARE_LIMIT) * typical,)
    for i in tl.static_range(len(by_level)):
        tl.store(Skipped + ((i * heads + h) * sampled + r) * LEVELS + tl.arange(0, LEVELS), by_level[i])
    step = 0.0 if QScales is None else tl.load(QScales + h * queries + row) * scale
    unit = step * step * (INT8_VARIANCE * D)
    noise = tl.minimum(tl.sum(noises) * unit, 1.0)
    by_row = (tl.sum(out * out), tl.sum(rounding) * unit + noise * noise * typical / 4, typical)
    for i in tl.static_range(len(by_row)):
        tl.store(RowSums + (i * heads + h) * sampled + r, by_row[i])


@triton.jit(do_not_specialize=["rows"])
def error_curves(Table, Skipped, RowSums, Totals, rows, SAMPLED: tl.constexpr):
    """A program takes one head."""
    h, heads = tl.program_id(0), tl.num_programs(0)
    r, level, sums = tl.arange(0, SAMPLED), tl.arange(0, LEVELS), ()
    for i in tl.static_range(7):
        sums += (tl.load(Skipped + ((i * heads + h) * SAMPLED + r)[:, None] * LEVELS + level[None, :]),)
    number, true, log_guess, aa, ab, bb, rare = sums
    skips = true > TINY
    gain = tl.sum(tl.where(skips, tl.log(true) - log_guess, 0.0), 0) / tl.maximum(tl.sum(skips.to(tl.float32), 0), 1.0)
    guess = tl.where(number > 0, tl.exp(tl.minimum(log_guess + gain[None, :], -LOWEST_SCORE / 2)), 0.0)
    error = tl.sqrt(tl.maximum(aa - 2 * guess * ab + guess * guess * bb, 0.0)) / tl.maximum(1 - true + guess, 1e-6)
    means = ()
    for i in tl.static_range(3):
        means += (tl.sum(tl.load(RowSums + (i * heads + h) * SAMPLED + r)) / SAMPLED,)
    seen = tl.sum(error, 0) / SAMPLED
    expected = tl.associative_scan(seen * seen * SEEN_WEIGHT + tl.sum(rare, 0) / SAMPLED, 0, _larger)
    by_level = (_thresholds(Totals + h * 4), gain, tl.sum(number, 0) / SAMPLED, expected)
    overall = (tl.load(Totals + h * 4 + 3) / rows, means[0], means[1], means[2])
    for i in tl.static_range(COLUMNS):
        tl.store(Table + (h * (LEVELS + 1) + level) * COLUMNS + i, by_level[i])
        tl.store(Table + (h * (LEVELS + 1) + LEVELS) * COLUMNS + i, overall[i])


@triton.jit
def _larger(a, b):
    return tl.maximum(a, b, propagate_nan=tl.PropagateNan.ALL)


@triton.jit
def _at(table, levels):
    return tl.sum(tl.where(tl.arange(0, LEVELS)[None, :] == levels[:, None], table, 0.0), 1)


@triton.jit(do_not_specialize=["heads"])
def choose_levels(Levels, Figures, Table, Earlier, heads, error, spare_rows, density, rounding, HEADS: tl.constexpr):
    """One program holds every head's curves."""
    h, ladder = tl.arange(0, HEADS), tl.arange(0, LEVELS)[None, :]
    live, last = h < heads, Table + (h * (LEVELS + 1) + LEVELS) * COLUMNS
    size, entries = tl.sum(tl.load(last + 1, live, 0)) + TINY, Table + (h[:, None] * (LEVELS + 1) + ladder) * COLUMNS
    skipped = tl.load(entries + 2, live[:, None], 0) / tl.sum(tl.load(last, live, 0))
    covered = tl.full([HEADS], LEVELS, tl.int64) if Earlier is None else tl.load(Earlier + h, live, 0)
    errors = tl.where(ladder <= covered[:, None], tl.load(entries + 3, live[:, None], 0) / size, INF)
    floor = tl.sum(tl.load(last + 2, live, 0)) / size + ROUNDING
    spoiled = tl.max(tl.load(last + 3, live, 0)) / size
    room = error - spare_rows * spoiled - floor
    price, step = tl.full([], LOWEST_PRICE, tl.float32), tl.full([], PRICE_RANGE / 2, tl.float32)
    levels = tl.zeros([HEADS], tl.int32)
    for _ in range(PRICE_STEPS):
        offered = tl.argmin(errors - tl.exp(price + step) * skipped, 1)
        fits = tl.sum(_at(errors, offered)) <= room
        price, step, levels = tl.where(fits, price + step, price), step / 2, tl.where(fits, offered, levels)
    spent = _at(errors, levels)
    further = tl.where(errors <= (spent + room - tl.sum(spent))[:, None], skipped, -1.0) - _at(skipped, levels)[:, None]
    gain = tl.max(further, 1)
    levels = tl.where((h == tl.argmax(gain, 0)) & (gain > 0), tl.argmax(further, 1), levels)
    spent, saved = _at(errors, levels), _at(skipped, levels)
    good = ((1 - tl.sum(saved) <= density) & (floor <= rounding * error) & (tl.sum(spent) < INF)).to(tl.int32)
    work = tl.where(live, tl.where(saved > 0, saved * 2**24, 0.0).to(tl.int64), 2**25) * HEADS + h
    tl.store(Levels + h, levels * good, live)
    tl.store(Levels + heads + h, covered * good, live)
    tl.store(Levels + 2 * heads + tl.sum((work[None, :] < work[:, None]).to(tl.int32), 1), h, live)
    tl.store(Figures + 2 * h, spent, live)
    tl.store(Figures + 2 * h + 1, saved, live)
    overall = (floor, good.to(tl.float32), spoiled, good.to(tl.float32))
    for i in tl.static_range(4):
        tl.store(Figures + 2 * heads + i, overall[i])


@triton.jit
def _at_level(Table, h, level, column):
    return tl.load(Table + (h * (LEVELS + 1) + level) * COLUMNS + column)


@triton.jit(do_not_specialize=["rows", "count"])
def list_blocks(
    Index, Counts, Fill, FillMass, VMeans, Blocks, Kinds, Table, Plan, kind_strides, rows, count,
    D: tl.constexpr, BLOCK_D: tl.constexpr, ROWS: tl.constexpr, BLOCKS: tl.constexpr,
):  # fmt: skip
    """A program takes ROWS query blocks of one head through the keys twice: for the whole blocks, then the edges."""
    h = tl.program_id(1).to(tl.int64)
    m, d = (tl.program_id(0) * ROWS + tl.arange(0, ROWS))[:, None], tl.arange(0, BLOCK_D)[None, :]
    level, earlier = tl.load(Plan + h), tl.load(Plan + tl.num_programs(1) + h)
    threshold, covered = _at_level(Table, h, level, 0), tl.where(earlier < LEVELS, _at_level(Table, h, earlier, 0), INF)
    row, listed = h * rows + m, tl.zeros([ROWS, 1], tl.int32)
    fill, total = tl.zeros([ROWS, BLOCK_D], tl.float32), tl.zeros([ROWS, BLOCKS], tl.float32)
    for edge in tl.static_range(2):
        for first in range(0, count, BLOCKS):
            n = first + tl.arange(0, BLOCKS)
            live = (m < rows) & (n[None, :] < count)
            score = tl.load(Blocks + row * count + n[None, :], live, -INF)
            is_edge = tl.load(Kinds + h * kind_strides[0] + m * kind_strides[1] + n[None, :], live, ABSENT) == EDGE
            skip = score < threshold
            wanted = (score > -INF) & ~skip & (tl.minimum(score, -LOWEST) < covered) & (is_edge if edge else ~is_edge)
            ends = listed + tl.cumsum(wanted.to(tl.int32), 1)
            tl.store(Index + row * count + ends - 1, tl.broadcast_to(n[None, :], ROWS, BLOCKS), wanted)
            listed = tl.max(ends, 1, keep_dims=True)
            if edge == 0:
                means = tl.load(VMeans + (h * count + n)[:, None] * D + d, (n < count)[:, None] & (d < D), 0)
                weights = tl.where(skip, tl.exp(score), 0.0).to(means.dtype)
                fill, total = tl.dot(weights, means, fill), total + weights.to(tl.float32)
        tl.store(Counts + 2 * row + edge, listed, m < rows)
    mass = tl.sum(total, 1, keep_dims=True)
    tl.store(Fill + row * D + d, fill / tl.maximum(mass, TINY), (m < rows) & (d < D))
    tl.store(FillMass + row, tl.log(mass) + _at_level(Table, h, level, 1), m < rows)


@triton.jit(do_not_specialize=["count"])
def score_far_keys(
    Best, Q, FarKeys, KScales, Blocks, Table, Levels, count, scale,
    D: tl.constexpr, BLOCK_D: tl.constexpr, BLOCKS: tl.constexpr,
):  # fmt: skip
    """For `unpack`: each row's highest score for the far key of a skipped block, but for its own int8 scale."""
    h = tl.program_id(1).to(tl.int64)
    block = h * tl.num_programs(0) + tl.program_id(0)
    rows, d = block * QUERY_BLOCK + tl.arange(0, QUERY_BLOCK), tl.arange(0, BLOCK_D)[None, :]
    threshold = _at_level(Table, h, tl.load(Levels + h), 0)
    q, best = tl.load(Q + rows[:, None] * D + d, d < D, 0), tl.full([QUERY_BLOCK], -INF, tl.float32)
    for first in range(0, count, BLOCKS):
        n = first + tl.arange(0, BLOCKS)
        far = tl.load(FarKeys + (h * count + n)[:, None] * D + d, (n < count)[:, None] & (d < D), 0)
        score = tl.load(Blocks + block * count + n, n < count, INF)
        factor = scale if KScales is None else tl.load(KScales + h * count + n, n < count, 0)[None, :] * scale
        bias = tl.where((score > -INF) & (score < threshold), 0.0, -INF)
        best = tl.maximum(best, tl.max(tl.dot(q, far.T).to(tl.float32) * factor + bias[None, :], 1))
    tl.store(Best + rows, best)


@triton.jit(do_not_specialize=["queries", "heads"])
def unpack(
    Out, Risks, Kept, KeptLse, Best, QScales, Offsets, Distances, BlockLse, Fill, FillMass, Order, queries, heads,
    D: tl.constexpr, BLOCK_D: tl.constexpr, ROWS: tl.constexpr,
):  # fmt: skip
    """A program takes ROWS rows of one head."""
    h, first = (tl.program_id(0) % heads).to(tl.int64), (tl.program_id(0) // heads * ROWS).to(tl.int64)
    place, start = first + tl.arange(0, ROWS), h * tl.cdiv(queries, QUERY_BLOCK) * QUERY_BLOCK
    block, d, live = (start + first) // QUERY_BLOCK, tl.arange(0, BLOCK_D)[None, :], place < queries
    inside, target = live[:, None] & (d < D), tl.load(Order + place)
    x = tl.load(Kept + (place * heads + h)[:, None] * D + d, inside, 0).to(tl.float32)

    fill = tl.load(FillMass + block) + tl.load(BlockLse + block) + tl.load(Offsets + start + place)
    kept, best = tl.load(KeptLse + place * heads + h, live, 0), tl.load(Best + start + place)
    if QScales is not None:
        best *= tl.load(QScales + h * queries + place, live, 1)
    top = tl.maximum(tl.maximum(kept, fill), LOWEST)
    lse = top + tl.log(tl.maximum(tl.exp(kept - top) + tl.exp(fill - top), 1.0))
    share, taken, suspicion = tl.exp(fill - lse), tl.sigmoid(best - lse), tl.load(Distances + start + place)
    for _ in tl.static_range(3):
        suspicion *= suspicion
    x += share[:, None] * (tl.load(Fill + block * D + tl.broadcast_to(d, ROWS, BLOCK_D), d < D, 0) - x)
    tl.store(Out + (target * heads + h)[:, None] * D + d, x, inside)
    risks = (tl.sum(x * x, 1), share, tl.minimum(suspicion + FAR_KEY_SUSPICION * taken * taken, MOST_SUSPICION))
    for i in tl.static_range(3):
        tl.store(Risks + (i * heads + h) * queries + target, risks[i], live)


@triton.jit(do_not_specialize=["queries", "video_start", "video_stop", "each", "turn"])
def draw_rows(Rows, Chances, Sizes, Risks, Luck, queries, video_start, video_stop, each, turn):
    """A program holds one stratum of one head, and finds the least priority that is drawn, a bit at a time."""
    s, h, strata, heads = tl.program_id(0), tl.program_id(1).to(tl.int64), tl.num_programs(0), tl.num_programs(1)
    i, stratum = tl.arange(0, STRATUM), h * strata + s
    row = i * strata + s
    size = tl.load(Risks + h * queries + row, row < queries, 0)
    fill = tl.load(Risks + (heads + h) * queries + row, row < queries, 0)
    suspicion = tl.load(Risks + (2 * heads + h) * queries + row, row < queries, 0)
    tl.store(Sizes + stratum, tl.sum(size))
    fill *= tl.sqrt(fill)
    tickets = size / (tl.sum(size) + TINY) + suspicion / (tl.sum(suspicion) + TINY)
    suspect = (suspicion >= MOST_SUSPICION).to(tl.float32)
    tickets += FILL_TICKETS * fill / (tl.sum(fill) + TINY) + SUSPECT_TICKETS * suspect / (tl.sum(suspect) + TINY)
    tickets = tl.where((row < video_start) | (row >= video_stop), INF, tl.where(tickets > TINY, tickets, TINY))
    priority = tl.where(row < queries, tickets / tl.load(Luck + (i + stratum + turn) % STRATUM), 0.0)
    bits, least = priority.to(tl.int32, bitcast=True), tl.zeros([], tl.int32)
    for bit in range(31):
        trial = least + (1 << (30 - bit))
        least = tl.where(tl.sum((bits >= trial).to(tl.int32)) >= each, trial, least)
    at = tl.cumsum((bits >= least).to(tl.int32), 0) - 1
    drawn = (bits >= least) & (at < each)
    tl.store(Rows + stratum * each + at, row, drawn)
    tl.store(Chances + stratum * each + at, tl.minimum(tickets / least.to(tl.float32, bitcast=True), 1.0), drawn)


@triton.jit(do_not_specialize=["drawn", "ranges"])
def compare(
    Out, Errors, Parts, PartLse, Rows, drawn, ranges, D: tl.constexpr, BLOCK_D: tl.constexpr, ROWS: tl.constexpr
):
    """A program takes ROWS drawn rows of one head."""
    h, heads = tl.program_id(1).to(tl.int64), tl.num_programs(1)
    r, d = tl.program_id(0) * ROWS + tl.arange(0, ROWS).to(tl.int64)[:, None], tl.arange(0, BLOCK_D)[None, :]
    live = r < drawn
    top, total, exact = (
        tl.full([ROWS, 1], LOWEST, tl.float32),
        tl.zeros([ROWS, 1], tl.float32),
        tl.zeros([ROWS, BLOCK_D], tl.float32),
    )
    for part in range(ranges):
        entry = (part * drawn + r) * heads + h
        lse = tl.load(PartLse + entry, live, 0)
        raised = tl.maximum(top, lse)
        decay, weight = tl.exp(top - raised), tl.exp(lse - raised)
        exact = exact * decay + weight * tl.load(Parts + entry * D + d, live & (d < D), 0).to(tl.float32)
        top, total = raised, total * decay + weight
    exact /= tl.maximum(total, 1.0)
    pointers = Out + (tl.load(Rows + h * drawn + r, live, 0) * heads + h) * D + d
    error = tl.load(pointers, live & (d < D), 0).to(tl.float32) - exact
    tl.store(Errors + h * drawn + r, tl.sum(error * error, 1, keep_dims=True), live)
    tl.debug_barrier()  # Another thread may write the element that this one reads.
    tl.store(pointers, exact, live & (d < D))
