"""`packing.fill` and `unpacking.fill` as Triton kernels of one pass each. A program takes ROWS rows of one head."""

import triton
import triton.language as tl

# Adding 1.5 * 2^23 leaves the nearest integer in a float's low bits, much faster than a conversion.
ROUNDER = tl.constexpr(12582912.0)


@triton.jit(do_not_specialize=["tokens", "heads"])
def pack_block(
    X, Order, Centre, Weights, Rows, Means, Energy, Int8, Scales, strides, tokens, length, heads,
    D: tl.constexpr, BLOCK_D: tl.constexpr, ROWS: tl.constexpr, BOX: tl.constexpr, INT8_MAX: tl.constexpr,
    SCALE_EACH_ROW: tl.constexpr,
):  # fmt: skip
    h = (tl.program_id(0) % heads).to(tl.int64)
    m = tl.program_id(0) // heads * ROWS
    d = tl.arange(0, BLOCK_D)[None, :]
    real = d < D
    # The boxes take turns, so that one thread holds most of a box's rows and sums them by itself.
    BOXES: tl.constexpr = ROWS // BOX
    place = tl.arange(0, ROWS) % BOXES * BOX + tl.arange(0, ROWS) // BOXES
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
    tl.store(Means + boxes[:, None] * D + d, tl.sum(tl.reshape(x, BOX, BOXES, BLOCK_D), 0) / BOX, real)
    squares = x * x
    if Weights is not None:
        squares *= tl.load(Weights + channels, real, 0)
    tl.store(Energy + rows, tl.sum(squares, 1))

    if Int8 is not None:
        scale = tl.maximum(tl.max(tl.abs(x), 1), 1e-30) / INT8_MAX
        if SCALE_EACH_ROW:
            tl.store(Scales + rows, scale)
            x *= (1 / scale)[:, None]
        else:
            shared = tl.max(scale)
            tl.store(Scales + first // ROWS, shared)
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
