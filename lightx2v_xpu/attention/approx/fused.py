"""The passes of `packing`, `rehearsal` and `unpacking` that touch every token, as one Triton kernel each."""

import triton
import triton.language as tl

# Adding 1.5 * 2^23 leaves the nearest integer in a float's low bits, much faster than a conversion.
ROUNDER = tl.constexpr(12582912.0)


@triton.jit
def _hadamard(x, MIXED: tl.constexpr):
    """Of each MIXED channels. A round turns every pair (a, b) into (a + b, a - b), the pairs twice as far apart."""
    ROWS: tl.constexpr = x.shape[0]
    WIDTH: tl.constexpr = x.shape[1]
    twice_second = 2.0 * tl.arange(0, 2)[None, None, :, None]
    for i in tl.static_range(8):
        if 2**i < MIXED:
            pairs = tl.reshape(x, ROWS, WIDTH // 2 ** (i + 1), 2, 2**i)
            x = tl.reshape(tl.sum(pairs, 2, keep_dims=True) - twice_second * pairs, ROWS, WIDTH)
    return x


@triton.jit(do_not_specialize=["tokens", "heads"])
def pack_block(
    X, Order, Centre, Weights, Signs, Rows, Means, Energy, Int8, Scales, strides, tokens, length, heads,
    D: tl.constexpr, BLOCK_D: tl.constexpr, ROWS: tl.constexpr, BOX: tl.constexpr, INT8_MAX: tl.constexpr,
    MIXED: tl.constexpr, SCALE_EACH_ROW: tl.constexpr,
):  # fmt: skip
    h = (tl.program_id(0) % heads).to(tl.int64)
    m = tl.program_id(0) // heads * ROWS
    # Eight channels to a thread suit the 16-bit loads and stores. The int8 store would ask for sixteen.
    d = tl.multiple_of(tl.max_contiguous(tl.arange(0, BLOCK_D), 8), 8)[None, :]
    real = d < D
    # The boxes take turns by pairs of rows, so that one warp holds a whole box and sums it by itself.
    BOXES: tl.constexpr = ROWS // BOX
    turn = tl.arange(0, ROWS) // 2
    place = turn % BOXES * BOX + turn // BOXES * 2 + tl.arange(0, ROWS) % 2
    source = tl.load(Order + tl.minimum(m + place, tokens - 1))
    # Loads of one shape get one layout, which spares a trip through shared memory.
    channels = tl.broadcast_to(h * D + d, ROWS, BLOCK_D)
    x = tl.load(X + source[:, None] * strides[0] + h * strides[1] + d.to(tl.int64) * strides[2], real, 0).to(tl.float32)
    if Centre is not None:
        x -= tl.load(Centre + channels, real, 0)

    first = h * length + m
    rows = first + place
    tl.store(Rows + rows[:, None] * D + d, x, real)
    boxes = first // BOX + tl.arange(0, BOXES)
    sums = tl.sum(tl.sum(tl.reshape(x, BOX // 2, BOXES, 2, BLOCK_D), 0), 1)
    tl.store(Means + boxes[:, None] * D + d, sums / BOX, real)
    squares = x * x
    if Weights is not None:
        squares *= tl.load(Weights + channels, real, 0)
    tl.store(Energy + rows, tl.sum(squares, 1))

    if Int8 is not None:
        x = _hadamard(x * tl.load(Signs + tl.broadcast_to(d, ROWS, BLOCK_D), real, 0), MIXED)
        scale = tl.maximum(tl.max(tl.abs(x), 1), 1e-30) / INT8_MAX
        if SCALE_EACH_ROW:
            tl.store(Scales + rows, scale * MIXED**-0.5)
            x *= (1 / scale)[:, None]
        else:
            shared = tl.max(scale)
            tl.store(Scales + first // ROWS, shared * MIXED**-0.5)
            x *= 1 / shared
        tl.store(Int8 + rows[:, None] * D + d, (x + ROUNDER).to(tl.int32, bitcast=True).to(tl.int8), real)


@triton.jit(do_not_specialize=["tokens", "length", "heads"])
def unpack_rows(
    Kept, KeptLse, Values, LogMass, Order, Out, Lse, Guessed, Size, tokens, length, heads,
    D: tl.constexpr, BLOCK_D: tl.constexpr, ROWS: tl.constexpr, QUERY_BLOCK: tl.constexpr,
):  # fmt: skip
    h = (tl.program_id(0) % heads).to(tl.int64)
    m = (tl.program_id(0) // heads * ROWS).to(tl.int64)
    rows = m + tl.arange(0, ROWS)
    d = tl.arange(0, BLOCK_D)[None, :]
    live = rows < tokens
    real = live[:, None] & (d < D)

    kept, rest = tl.load(KeptLse + rows * heads + h, live, 0), tl.load(LogMass + h * length + rows)
    top = tl.maximum(tl.maximum(kept, rest), -1e30)
    total = tl.exp(kept - top) + tl.exp(rest - top)
    guessed = tl.exp(rest - top) / tl.maximum(total, 1)
    x = tl.load(Kept + (rows * heads + h)[:, None] * D + d, real, 0).to(tl.float32)
    x += guessed[:, None] * (
        tl.load(Values + tl.broadcast_to((h * length + m) // QUERY_BLOCK * D + d, ROWS, BLOCK_D), d < D, 0) - x
    )

    target = tl.load(Order + rows, live, 0) * heads + h
    tl.store(Out + target[:, None] * D + d, x, real)
    tl.store(Lse + target, top + tl.log(total), live)
    tl.store(Guessed + target, guessed, live)
    tl.store(Size + target, tl.sum(x * x, 1), live)


@triton.jit(do_not_specialize=["lse_head_stride", "lse_row_stride", "sampled", "q_length", "k_length", "keys"])
def sum_blocks(
    Q, K, V, Rows, Directions, Lse, Sums, Means, lse_head_stride, lse_row_stride, sampled, q_length, k_length, keys,
    scale, D: tl.constexpr, BLOCK_D: tl.constexpr, ROWS: tl.constexpr, KEYS: tl.constexpr, BLOCKS: tl.constexpr,
    COLUMNS: tl.constexpr,
):  # fmt: skip
    """A program takes ROWS sampled rows of one head through BLOCKS key blocks."""
    h = tl.program_id(2).to(tl.int64)
    r = tl.program_id(0) * ROWS + tl.arange(0, ROWS)
    n, d, c = tl.arange(0, KEYS), tl.arange(0, BLOCK_D), tl.arange(0, COLUMNS)
    live, real = r < sampled, d < D
    rows = h * q_length + tl.load(Rows + r, live, 0)
    q = tl.load(Q + rows[:, None] * D + d[None, :], real[None, :], 0)
    lse = tl.load(Lse + h * lse_head_stride + r * lse_row_stride, live, 0)
    directions = tl.load(Directions + (h * D + d)[:, None] * COLUMNS + c[None, :], real[:, None], 0)

    count, first = tl.cdiv(keys, KEYS), tl.program_id(1) * BLOCKS
    for block in range(first, tl.minimum(first + BLOCKS, count)):
        offsets = (h * k_length + block * KEYS) * D + n[:, None] * D + d[None, :]
        sketch = tl.where(c[None, :] == 0, 1.0, tl.dot(tl.load(V + offsets, real[None, :], 0), directions))
        k = tl.load(K + offsets, real[None, :], 0)
        p = tl.where((block * KEYS + n < keys)[None, :], tl.exp(tl.dot(q, k.T) * scale - lse[:, None]), 0.0)
        sums = tl.dot(p.to(k.dtype), sketch.to(k.dtype))
        tl.store(Sums + ((h * sampled + r[:, None]) * count + block) * COLUMNS + c[None, :], sums, live[:, None])
        if tl.program_id(0) == 0:
            tl.store(Means + (h * count + block) * COLUMNS + c, tl.sum(sketch, 0) / KEYS)


@triton.jit(do_not_specialize=["count"])
def sum_levels(
    Sums, Means, Masses, Importance, Threshold, Exact, Lost, Guess, count,
    LEVELS: tl.constexpr, BLOCK_L: tl.constexpr, BLOCKS: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    """A program takes one row of one head. One more level, which skips every block, gives the exact sum."""
    h = tl.program_id(1).to(tl.int64)
    row = h * tl.num_programs(0) + tl.program_id(0)
    level, c = tl.arange(0, BLOCK_L)[:, None], tl.arange(0, COLUMNS)[None, :]
    threshold = tl.load(Threshold + h * LEVELS + level, level < LEVELS, 0)
    lost, guess = tl.zeros([BLOCK_L, COLUMNS], tl.float32), tl.zeros([BLOCK_L, COLUMNS], tl.float32)
    for first in range(0, count, BLOCKS):
        blocks = first + tl.arange(0, BLOCKS)
        live = blocks < count
        skip = (tl.load(Importance + row * count + blocks, live, 0)[None, :] < threshold) | (level == LEVELS)
        masses = tl.load(Masses + row * count + blocks, live, 0)
        true = tl.load(Sums + (row * count + blocks)[:, None] * COLUMNS + c, live[:, None], 0)
        means = tl.load(Means + (h * count + blocks)[:, None] * COLUMNS + c, live[:, None], 0)
        lost = tl.dot(tl.where(skip, 1.0, 0.0).to(true.dtype), true, lost)
        guess = tl.dot(tl.where(skip, masses[None, :], 0.0).to(true.dtype), means, guess)
    tl.store(Exact + (row + level - LEVELS) * COLUMNS + c, lost, level == LEVELS)
    tl.store(Lost + (row * LEVELS + level) * COLUMNS + c, lost, level < LEVELS)
    tl.store(Guess + (row * LEVELS + level) * COLUMNS + c, guess, level < LEVELS)
