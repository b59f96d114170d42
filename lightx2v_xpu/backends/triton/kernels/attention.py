"""Flash attention in portable Triton.

One program takes BLOCK_M query rows of one head and walks its key blocks, BLOCK_N keys a step. The rows come in
PARTS parts, held in tuples. With two, the softmax of one part runs while the matrix units work on the other.

The fast loop takes the whole blocks. With FIXED_SHIFT it subtracts the first block's row maximum
from every score, so it needs no running maximum and never rescales the accumulator. That shift
cannot exceed the true maximum, so nothing of weight underflows; an overflow leaves an infinity,
which is seen afterwards.

The careful loop, a textbook online softmax, takes the edge blocks, or all of them after an overflow. It is slow, so
in a long call such tiles are only marked in `Redo`, and a second launch takes them through the fast loop with a
running maximum. In one kernel, the two fast loops would slow each other.
"""

import triton
import triton.language as tl

from lightx2v_xpu.backends import contract
from lightx2v_xpu.backends.triton.launch import ALIGNMENT

QUERY_BLOCK = tl.constexpr(contract.QUERY_BLOCK)
KEY_BLOCK = tl.constexpr(contract.KEY_BLOCK)
ROW_ALIGNMENT = tl.constexpr(ALIGNMENT)
LOG2_E = tl.constexpr(1.4426950408889634)
LN_2 = tl.constexpr(0.6931471805599453)
INF = tl.constexpr(float("inf"))
# Sums below this leave room for the careful loop to add to them.
SUM_LIMIT = tl.constexpr(1e37)
# If so many keys' scores span this much in an average row, later ones would very likely overflow a fixed shift.
PROBED_ROWS, PROBED_KEYS, STEEP = tl.constexpr(16), tl.constexpr(32), tl.constexpr(72.0)
# NVIDIA spreads this many adjacent scores over a row's threads, so a sum for each needs no exchange between them.
SUM_LANES = tl.constexpr(8)


@triton.jit
def _rows(base, stride, length, D: tl.constexpr, ROWS: tl.constexpr, BLOCK_D: tl.constexpr):
    """One head as a matrix, for the fast loop. Reads past its edges give zeros."""
    return tl.make_tensor_descriptor(base, [length, D], [stride, 1], [ROWS, BLOCK_D])


@triton.jit
def _tile(base, stride, rows, length, D: tl.constexpr, BLOCK_D: tl.constexpr):
    """Pointers to some rows of one head, and which of them exist. For one use, a descriptor costs too much."""
    d = tl.arange(0, BLOCK_D)[None, :]
    pointers = tl.multiple_of(base + rows.to(tl.int64)[:, None] * stride + d, [1, ROW_ALIGNMENT])
    return pointers, (rows < length)[:, None] & (d < D)


@triton.jit
def _load(base, stride, rows, length, D: tl.constexpr, BLOCK_D: tl.constexpr):
    pointers, inside = _tile(base, stride, rows, length, D, BLOCK_D)
    return tl.load(pointers, inside, 0)


@triton.jit
def _first_key(index, step, BLOCK_N: tl.constexpr):
    n = step * BLOCK_N
    if index is not None:
        place = n // KEY_BLOCK
        n += (tl.load(index + place) - place) * KEY_BLOCK
    return n


@triton.jit
def _key_scale(k_scales, n):
    return 1.0 if k_scales is None else tl.load(k_scales + n // KEY_BLOCK)


@triton.jit
def _products(q, k):
    products = ()
    for i in tl.static_range(len(q)):
        products += (tl.dot(q[i], k.T).to(tl.float32),)
    return products


@triton.jit
def _fast_step(state, s, factor, v, FIXED_SHIFT: tl.constexpr, CUT: tl.constexpr):
    acc, total_p, shift = state
    if not FIXED_SHIFT:
        raised = tl.maximum(shift, tl.max(s, 1) * factor)
        decay = tl.exp2(shift - raised)
        acc *= decay[:, None]
        total_p *= decay
        shift = raised
    p = tl.exp2(s * factor[:, None] - shift[:, None])
    if CUT:
        KEPT_BITS: tl.constexpr = -(2 ** (tl.float32.fp_mantissa_width - v.dtype.fp_mantissa_width))
        p = (p.to(tl.int32, bitcast=True) & KEPT_BITS).to(tl.float32, bitcast=True)
    if len(total_p.shape) == 1:
        total_p += tl.sum(p, 1)
    else:
        total_p += tl.sum(tl.reshape(p, p.shape[0], p.shape[1] // SUM_LANES, SUM_LANES), 1)
    return tl.dot(p.to(v.dtype), v, acc), total_p, shift


@triton.jit
def _fast_loop(q, k_rows, v_rows, index, steps, row_scales, k_scales, FIXED_SHIFT: tl.constexpr):
    """The parts' states after `steps` whole steps, and whether they can be trusted. It works in units of log2."""
    BLOCK_N: tl.constexpr = k_rows.block_shape[0]
    # Under a fixed shift the largest weight is not exactly 1, and its rounding must cancel in the division.
    # Cutting off the low bits is the cheap way to round, once the weights are raised by what it takes on average.
    CUT: tl.constexpr = FIXED_SHIFT and k_scales is None
    RAISE: tl.constexpr = 0.5 ** (v_rows.dtype.fp_mantissa_width + 1) if CUT else 0.0
    IN_LANES: tl.constexpr = FIXED_SHIFT and len(q) > 1

    n = _first_key(index, 0, BLOCK_N)
    key_scale = _key_scale(k_scales, n)
    first, states = _products(q, k_rows.load([n, 0])) if FIXED_SHIFT else None, ()
    for i in tl.static_range(len(q)):
        total_p = tl.zeros_like(row_scales[i])
        shift = tl.max(first[i], 1) * (row_scales[i] * LOG2_E * key_scale) - RAISE if FIXED_SHIFT else total_p - INF
        if IN_LANES:
            total_p = tl.zeros([q[i].shape[0], SUM_LANES], tl.float32)
        states += ((tl.zeros(q[i].shape, tl.float32), total_p, shift),)

    for step in range(steps):
        if k_scales is None:
            n = _first_key(index, step, BLOCK_N)
        # A scale is fetched a step ahead, or the softmax would wait for it.
        following = _first_key(index, tl.minimum(step + 1, steps - 1), BLOCK_N)
        following_scale = _key_scale(k_scales, following)
        k = k_rows.load([n, 0])
        if len(q) > 1:  # A wait for V between the products and the softmax would keep the two from overlapping.
            v = v_rows.load([n, 0])
        s, updated = _products(q, k), ()
        if len(q) == 1:
            v = v_rows.load([n, 0])
        for i in tl.static_range(len(q)):
            updated += (_fast_step(states[i], s[i], row_scales[i] * LOG2_E * key_scale, v, FIXED_SHIFT, CUT),)
        states, n, key_scale = updated, following, following_scale

    # Besides an overflow, the rounding of a vast shift can push every weight to zero.
    sound, totals = tl.full(row_scales[0].shape, 1, tl.int1), ()
    for i in tl.static_range(len(q)):
        acc, total_p, _ = states[i]
        total_p = tl.sum(total_p, 1) if IN_LANES else total_p
        totals += (total_p,)
        sound &= (tl.sum(tl.abs(acc), 1) + total_p < SUM_LIMIT) & (total_p > 0.5)
    trusted, kept = tl.min(sound.to(tl.int32)) == 1, ()
    for i in tl.static_range(len(q)):
        acc, _, shift = states[i]
        shift = tl.where(trusted, (shift + RAISE) * LN_2, -INF)
        kept += ((tl.where(trusted, acc, 0.0), tl.where(trusted, totals[i], 0.0)[:, None], shift[:, None]),)
    return kept, trusted


@triton.jit
def _careful_step(state, s, v):
    """It works in natural units, in which the lowest finite mask value does not overflow."""
    acc, total_p, shift = state
    raised = tl.maximum(shift, tl.max(s, 1, keep_dims=True))
    finite = tl.where(raised == -INF, 0.0, raised)
    decay = tl.exp2((shift - finite) * LOG2_E)
    weights = tl.exp2((s - finite) * LOG2_E).to(v.dtype)
    return tl.dot(weights, v, acc * decay), total_p * decay + tl.sum(weights.to(tl.float32), 1, keep_dims=True), raised


@triton.jit
def _masked(s, rows, columns, queries, keys, mask, strides, CAUSAL: tl.constexpr):
    allowed = columns < keys
    if CAUSAL:
        allowed &= columns <= rows
    if mask is not None:
        offsets = rows.to(tl.int64) * strides[2] + columns.to(tl.int64) * strides[3]
        entries = tl.load(mask + offsets, allowed & (rows < queries), 0)
        if mask.dtype.element_ty == tl.uint8:
            allowed = entries != 0
        else:
            s += entries.to(tl.float32)
    return tl.where(allowed, s, -INF)


@triton.jit(do_not_specialize=["first_program", "queries", "keys", "heads", "group"])
def attention(
    Q, K, V, Out, Lse, Mask, Index, Counts, KeyEnd, HeadOrder, QScales, KScales, Redo,
    q_strides, k_strides, v_strides, mask_strides, index_strides, count_strides,
    first_program, queries, keys, heads, group, scale,
    D: tl.constexpr, CAUSAL: tl.constexpr, FIXED_SHIFT: tl.constexpr,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_D: tl.constexpr, PARTS: tl.constexpr,
):  # fmt: skip
    # Neighbouring programs share a head, so that its keys stay in cache.
    program = first_program + tl.program_id(0)
    DEFER: tl.constexpr = FIXED_SHIFT and Redo is not None
    if Redo is not None and not FIXED_SHIFT:  # noqa: SIM102  # This is decided at compile time, and the next at run time.
        if tl.load(Redo + program) == 0:
            return
    tiles = tl.cdiv(queries, BLOCK_M)
    m = program % tiles * BLOCK_M
    b = (program // tiles // heads).to(tl.int64)
    h = (program // tiles % heads).to(tl.int64)
    if HeadOrder is not None:
        h = tl.load(HeadOrder + h)
    kv = h // group

    ROWS: tl.constexpr = BLOCK_M // PARTS
    Q += b * q_strides[0] + h * q_strides[2]
    K += b * k_strides[0] + kv * k_strides[2]
    V += b * v_strides[0] + kv * v_strides[2]
    if Mask is not None:
        Mask += b * mask_strides[0] + h * mask_strides[1]
    if KScales is not None:
        KScales += (b * (heads // group) + kv) * tl.cdiv(keys, KEY_BLOCK)

    q, rows, row_scales = (), (), ()
    for i in tl.static_range(PARTS):
        rows += (m + i * ROWS + tl.arange(0, ROWS),)
        q += (_load(Q, q_strides[1], rows[i], queries, D, BLOCK_D),)
        row_scale = tl.full([ROWS], scale, tl.float32)
        if QScales is not None:
            row_scale *= tl.load(QScales + (b * heads + h) * queries + rows[i], rows[i] < queries, 0.0)
        row_scales += (row_scale,)

    if Index is not None:
        block = (m // QUERY_BLOCK).to(tl.int64)
        Index += b * index_strides[0] + h * index_strides[1] + block * index_strides[2]
        Counts += b * count_strides[0] + h * count_strides[1] + block * count_strides[2]
        whole = tl.load(Counts) * (KEY_BLOCK // BLOCK_N)
        total = tl.load(Counts + 1) * (KEY_BLOCK // BLOCK_N)
    else:
        whole = (tl.minimum(keys, m) if CAUSAL else keys) // BLOCK_N
        total = tl.cdiv(tl.minimum(keys, m + BLOCK_M) if CAUSAL else keys, BLOCK_N)
        if Mask is not None:
            whole *= 0

    # A state is the accumulator, each row's sum of weights, and its shift. Here the last two are columns, which take
    # the layout of the scores; as vectors they would take the mask's, and the softmax would be done in both.
    blank = (
        tl.zeros([ROWS, BLOCK_D], tl.float32),
        tl.zeros([ROWS, 1], tl.float32),
        tl.full([ROWS, 1], -INF, tl.float32),
    )
    states, trusted = (blank,) * PARTS, whole == 0
    hopeful = whole
    if DEFER:
        some = m + tl.arange(0, PROBED_ROWS)
        probe = _load(K, k_strides[1], tl.arange(0, PROBED_KEYS), keys, D, BLOCK_D)
        probe = tl.dot(_load(Q, q_strides[1], some, queries, D, BLOCK_D), probe.T).to(tl.float32)
        spans = tl.max(probe, 1) - tl.min(probe, 1)
        if QScales is not None:
            spans *= tl.load(QScales + (b * heads + h) * queries + some, some < queries, 0.0) * tl.load(KScales)
        hopeful = tl.where(tl.sum(spans) * scale > STEEP * PROBED_ROWS, 0, whole)
    if hopeful > 0:
        k_rows = _rows(K, k_strides[1], keys, D, BLOCK_N, BLOCK_D)
        v_rows = _rows(V, v_strides[1], keys, D, BLOCK_N, BLOCK_D)
        states, trusted = _fast_loop(q, k_rows, v_rows, Index, whole, row_scales, KScales, FIXED_SHIFT)
    if DEFER:
        tl.store(Redo + program, (~trusted).to(tl.int8))
        total = tl.where(trusted, total, 0)

    for step in tl.range(tl.where(trusted, whole, 0), total, num_stages=1):
        n = _first_key(Index, step, BLOCK_N)
        columns = n + tl.arange(0, BLOCK_N)
        end = keys
        if KeyEnd is not None:
            end = tl.where(step < whole, keys, tl.minimum(keys, tl.load(KeyEnd + b)))
        v, k = _load(V, v_strides[1], columns, end, D, BLOCK_D), _load(K, k_strides[1], columns, end, D, BLOCK_D)
        key_scale, updated = _key_scale(KScales, tl.minimum(n, keys - 1)), ()
        for i in tl.static_range(PARTS):
            s = tl.dot(q[i], k.T).to(tl.float32) * (row_scales[i] * key_scale)[:, None]
            s = _masked(s, rows[i][:, None], columns[None, :], queries, end, Mask, mask_strides, CAUSAL)
            updated += (_careful_step(states[i], s, v),)
        states = updated

    head = b * queries * heads + h
    for i in tl.static_range(PARTS):
        acc, total_p, shift = states[i]
        total_p = tl.where(total_p == 0, 1.0, total_p)
        pointers, inside = _tile(Out + head * D, heads * D, rows[i], queries, D, BLOCK_D)
        tl.store(pointers, acc / total_p, inside)
        row = rows[i].to(tl.int64)[:, None]
        tl.store(Lse + head + row * heads, shift + tl.log(total_p), row < queries)
