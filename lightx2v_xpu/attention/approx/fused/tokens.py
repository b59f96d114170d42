"""The passes that read and write every token, for `packing` and `unpacking`."""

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


@triton.jit(do_not_specialize=["tokens", "heads", "group"])
def pack_block(
    X, Shift, Order, Centre, Weights, Signs, Rows, Means, Energy, Int8, Scales, Sketch, strides, tokens, length,
    heads, group, D: tl.constexpr, BLOCK_D: tl.constexpr, ROWS: tl.constexpr, BOX: tl.constexpr, INT8_MAX: tl.constexpr,
    MIXED: tl.constexpr, SCALE_EACH_ROW: tl.constexpr, COLUMNS: tl.constexpr,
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
    if Shift is not None:
        X += tl.multiple_of(tl.load(Shift), 8)
    X += h // group * strides[1]
    x = tl.load(X + source[:, None] * strides[0] + d.to(tl.int64) * strides[2], real, 0).to(tl.float32)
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

    x *= tl.load(Signs + tl.broadcast_to(d, ROWS, BLOCK_D), real, 0)
    if Sketch is not None:
        columns = tl.sum(tl.reshape(x, ROWS, COLUMNS, BLOCK_D // COLUMNS), 2)
        tl.store(Sketch + rows[:, None] * COLUMNS + tl.arange(0, COLUMNS)[None, :], columns)
    if Int8 is not None:
        x = _hadamard(x, MIXED)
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
    Kept, KeptLse, Values, Keys, Offset, Spread, Q, Order, Out, Figures, tokens, length, heads, scale,
    D: tl.constexpr, BLOCK_D: tl.constexpr, ROWS: tl.constexpr, QUERY_BLOCK: tl.constexpr,
):  # fmt: skip
    h = (tl.program_id(0) % heads).to(tl.int64)
    m = (tl.program_id(0) // heads * ROWS).to(tl.int64)
    rows = m + tl.arange(0, ROWS)
    d = tl.arange(0, BLOCK_D)[None, :]
    live = rows < tokens
    real = live[:, None] & (d < D)

    block, packed = (h * length + m) // QUERY_BLOCK, h * length + rows
    channels = tl.broadcast_to(block * D + d, ROWS, BLOCK_D)
    scores = tl.sum(tl.load(Q + packed[:, None] * D + d, d < D, 0) * tl.load(Keys + channels, d < D, 0), 1)
    rest = scores * scale + tl.load(Offset + block) + tl.load(Spread + packed)
    kept = tl.load(KeptLse + rows * heads + h, live, 0)
    top = tl.maximum(tl.maximum(kept, rest), -1e30)
    total = tl.exp(kept - top) + tl.exp(rest - top)
    guessed = tl.exp(rest - top) / tl.maximum(total, 1)
    x = tl.load(Kept + (rows * heads + h)[:, None] * D + d, real, 0).to(tl.float32)
    x += guessed[:, None] * (tl.load(Values + channels, d < D, 0) - x)

    target = tl.load(Order + rows, live, 0)
    tl.store(Out + (target * heads + h)[:, None] * D + d, x, real)
    Figures += h * tokens + target
    stride = heads.to(tl.int64) * tokens
    tl.store(Figures, tl.sum(x * x, 1), live)
    tl.store(Figures + stride, guessed, live)
    tl.store(Figures + 2 * stride, top + tl.log(total), live)
