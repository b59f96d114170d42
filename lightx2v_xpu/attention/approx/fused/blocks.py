"""The passes that fill or read a table of key blocks, for `pooling`, `sums` and `listing`."""

import triton
import triton.language as tl

from lightx2v_xpu.backends.triton.kernels.attention import INF, LN_2, LOG2_E


@triton.jit
def _group_scores(q, K, first, count, D: tl.constexpr, BLOCKS: tl.constexpr, GROUPS: tl.constexpr):
    """Against the groups of BLOCKS key blocks. A block's groups lie BLOCKS apart, so one thread holds them all."""
    n, d = tl.arange(0, GROUPS * BLOCKS), tl.arange(0, q.shape[1])[None, :]
    block = first + n % BLOCKS
    k = tl.load(K + (tl.minimum(block, count - 1) * GROUPS + n // BLOCKS)[:, None] * D + d, d < D, 0)
    return tl.where((block < count)[None, :], tl.dot(q, k.T), -INF)


@triton.jit(do_not_specialize=["query_blocks", "count", "key_boxes"])
def pool_blocks(
    Q, K, Total, query_blocks, count, key_boxes, scale,
    D: tl.constexpr, BLOCK_D: tl.constexpr, ROWS: tl.constexpr, BLOCKS: tl.constexpr,
    BOXES: tl.constexpr, QUERY_GROUPS: tl.constexpr, KEY_GROUPS: tl.constexpr,
):  # fmt: skip
    """A program takes ROWS query groups, of BOXES boxes each, through the keys twice: first for the softmax's sum."""
    h = tl.program_id(1).to(tl.int64)
    d = tl.arange(0, BLOCK_D)[None, :]
    groups = tl.minimum(tl.program_id(0) * ROWS + tl.arange(0, ROWS), query_blocks * QUERY_GROUPS - 1)
    boxes = (h * query_blocks * QUERY_GROUPS + groups) * BOXES
    q = tl.zeros([ROWS, BLOCK_D], tl.float32)
    for i in tl.static_range(BOXES):
        q += tl.load(Q + (boxes + i)[:, None] * D + d, d < D, 0)
    q = (q * (scale * LOG2_E / BOXES)).to(K.dtype.element_ty)
    K += h * key_boxes * D

    top, total = tl.full([ROWS], -INF, tl.float32), tl.zeros([ROWS], tl.float32)
    for first in range(0, count, BLOCKS):
        s = _group_scores(q, K, first, count, D, BLOCKS, KEY_GROUPS)
        raised = tl.maximum(top, tl.max(s, 1))
        top, total = raised, total * tl.exp2(top - raised) + tl.sum(tl.exp2(s - raised[:, None]), 1)
    lse = top + tl.log2(total)

    OWN: tl.constexpr = ROWS // QUERY_GROUPS
    own = (tl.program_id(0) * OWN + tl.arange(0, OWN))[:, None]
    for first in range(0, count, BLOCKS):
        p = tl.exp2(_group_scores(q, K, first, count, D, BLOCKS, KEY_GROUPS) - lse[:, None])
        shares = tl.sqrt(tl.sum(tl.sum(tl.reshape(p * p, OWN, QUERY_GROUPS, KEY_GROUPS, BLOCKS), 2), 1))
        blocks = (first + tl.arange(0, BLOCKS))[None, :]
        tl.store(Total + (h * query_blocks + own) * count + blocks, shares, (own < query_blocks) & (blocks < count))


@triton.jit(do_not_specialize=["sampled", "q_length", "k_length", "keys"])
def sum_blocks(
    Q, K, Sketch, Rows, LogMass, Values, sampled, q_length, k_length, keys, scale,
    D: tl.constexpr, BLOCK_D: tl.constexpr, ROWS: tl.constexpr, KEYS: tl.constexpr, BLOCKS: tl.constexpr,
    COLUMNS: tl.constexpr,
):  # fmt: skip
    """A program takes ROWS sampled rows of one head through BLOCKS key blocks."""
    h = tl.program_id(2).to(tl.int64)
    r = tl.program_id(0) * ROWS + tl.arange(0, ROWS)
    n, d, c = tl.arange(0, KEYS), tl.arange(0, BLOCK_D)[None, :], tl.arange(0, COLUMNS)[None, :]
    live = r < sampled
    q = tl.load(Q + (h * q_length + tl.load(Rows + r, live, 0))[:, None] * D + d, d < D, 0)

    count, first = tl.cdiv(keys, KEYS), tl.program_id(1) * BLOCKS
    for block in range(first, tl.minimum(first + BLOCKS, count)):
        start = h * k_length + block * KEYS
        k = tl.load(K + start * D + (n[:, None] * D + d), d < D, 0)
        sketch = tl.load(Sketch + start * COLUMNS + (n[:, None] * COLUMNS + c))
        s = tl.where((block * KEYS + n < keys)[None, :], tl.dot(q, k.T) * (scale * LOG2_E), -INF)
        top = tl.max(s, 1)
        p = tl.exp2(s - top[:, None])
        total = tl.sum(p, 1)
        entries = (h * sampled + r) * count + block
        tl.store(LogMass + entries, (top + tl.log2(total)) * LN_2, live)
        values = tl.dot(p.to(sketch.dtype), sketch) * (1 / total)[:, None]
        tl.store(Values + entries[:, None] * COLUMNS + c, values, live[:, None])


@triton.jit(do_not_specialize=["count"])
def sum_levels(
    TrueMass, TrueValues, GuessMass, GuessValues, Tilts, Importance, Threshold, Mass, Values, Tilt, Exact, count,
    LEVELS: tl.constexpr, BLOCK_L: tl.constexpr, BLOCKS: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    """A program takes one row of one head. The two masses and the tilt are summed as columns of a third product.

    One more level, which skips every block, gives the exact sum.
    """
    h = tl.program_id(1).to(tl.int64)
    row = h * tl.num_programs(0) + tl.program_id(0)
    level, c = tl.arange(0, BLOCK_L)[:, None], tl.arange(0, COLUMNS)[None, :]
    real = level < LEVELS
    threshold = tl.load(Threshold + h * LEVELS + level, real, 0)
    lost, guess, rest = (tl.zeros([BLOCK_L, COLUMNS], tl.float32),) * 3
    for first in range(0, count, BLOCKS):
        blocks = first + tl.arange(0, BLOCKS)
        skip = tl.load(Importance + row * count + blocks, blocks < count, 0)[None, :] < threshold
        skip = tl.where(skip | (level == LEVELS), 1.0, 0.0).to(TrueValues.dtype.element_ty)
        live, entries = blocks[:, None] < count, row * count + blocks[:, None]
        true, guessed = tl.load(TrueMass + entries, live, 0), tl.load(GuessMass + entries, live, 0)
        values = tl.load(TrueValues + entries * COLUMNS + c, live, 0)
        lost = tl.dot(skip, (true * values).to(skip.dtype), lost)
        values = tl.load(GuessValues + (h * count + blocks[:, None]) * COLUMNS + c, live, 0)
        guess = tl.dot(skip, (guessed * values).to(skip.dtype), guess)
        columns = tl.where(c == 0, true, tl.where(c == 1, guessed, guessed * tl.load(Tilts + entries, live, 0)))
        rest = tl.dot(skip, columns.to(skip.dtype), rest)

    places, half = row * LEVELS + level, tl.num_programs(0).to(tl.int64) * tl.num_programs(1) * LEVELS
    tl.store(Values + places * COLUMNS + c, lost, real)
    tl.store(Values + (half + places) * COLUMNS + c, guess, real)
    tl.store(Exact + (row + level - LEVELS) * COLUMNS + c, lost, level == LEVELS)
    tl.store(Mass + c * half + places, rest, real & (c < 2))
    tl.store(Tilt + places + (c - 2), rest, real & (c == 2))


@triton.jit(do_not_specialize=["count"])
def list_blocks(Skip, Visited, Whole, Index, Counts, visited_strides, whole_strides, count, BLOCKS: tl.constexpr):
    """A program lists one query block of one head: the whole blocks, and then the edge blocks."""
    m, h = tl.program_id(0).to(tl.int64), tl.program_id(1).to(tl.int64)
    row = h * tl.num_programs(0) + m
    Visited += h * visited_strides[0] + m * visited_strides[1]
    Whole += h * whole_strides[0] + m * whole_strides[1]
    listed = 0
    for edge in tl.static_range(2):
        for first in range(0, count, BLOCKS):
            blocks = first + tl.arange(0, BLOCKS)
            live = blocks < count
            wanted = tl.load(Visited + blocks, live, 0) > tl.load(Skip + row * count + blocks, live, 0)
            taken = (wanted & (tl.load(Whole + blocks, live, 0) != edge)).to(tl.int32)
            tl.store(Index + row * count + listed + tl.cumsum(taken, 0) - 1, blocks, taken != 0)
            listed += tl.sum(taken)
        tl.store(Counts + 2 * row + edge, listed)
