"""Flash attention in portable Triton.

One program takes BLOCK_M query rows of one head and walks its key blocks, BLOCK_N keys a step.

The fast loop takes the whole blocks. With FIXED_SHIFT it subtracts the first block's row maximum
from every score, so it needs no running maximum and never rescales the accumulator. That shift
cannot exceed the true maximum, so nothing of weight underflows; an overflow leaves an infinity,
which is seen afterwards.

The careful loop, a textbook online softmax, takes the edge blocks, or all of them after an overflow.
"""

import triton
import triton.language as tl

from lightx2v_xpu.backends import contract

QUERY_BLOCK = tl.constexpr(contract.QUERY_BLOCK)
KEY_BLOCK = tl.constexpr(contract.KEY_BLOCK)
LOG2_E = tl.constexpr(1.4426950408889634)
LN_2 = tl.constexpr(0.6931471805599453)
INF = tl.constexpr(float("inf"))
# Sums below this leave room for the careful loop to add to them.
SUM_LIMIT = tl.constexpr(1e37)


@triton.jit
def _rows(base, stride, length, D: tl.constexpr, ROWS: tl.constexpr, BLOCK_D: tl.constexpr):
    """One head as a matrix. Reads past its edges give zeros, and writes there are dropped."""
    return tl.make_tensor_descriptor(base, [length, D], [stride, 1], [ROWS, BLOCK_D])


@triton.jit
def _first_key(index, step, BLOCK_N: tl.constexpr):
    n = step * BLOCK_N
    if index is not None:
        place = n // KEY_BLOCK
        n += (tl.load(index + place) - place) * KEY_BLOCK
    return n


@triton.jit
def _products(q, k_rows, n):
    return tl.dot(q, k_rows.load([n, 0]).T).to(tl.float32)


@triton.jit
def _factor(row_scale, k_scales, n):
    """What turns each row's products with the keys from n on into scores."""
    if k_scales is not None:
        row_scale *= tl.load(k_scales + n // KEY_BLOCK)
    return row_scale


@triton.jit
def _fast_loop(q, k_rows, v_rows, index, steps, row_scale, k_scales, acc, FIXED_SHIFT: tl.constexpr):
    """The accumulator, each row's sum of weights, and its shift in units of log2."""
    BLOCK_N: tl.constexpr = k_rows.block_shape[0]
    # Under a fixed shift the largest weight is not exactly 1, and its rounding must cancel in the division.
    # Cutting off the low bits is the cheap way to round, once the weights are raised by what it takes on average.
    CUT: tl.constexpr = FIXED_SHIFT and k_scales is None
    KEPT_BITS: tl.constexpr = -(2 ** (tl.float32.fp_mantissa_width - v_rows.dtype.fp_mantissa_width))
    RAISE: tl.constexpr = 0.5 ** (v_rows.dtype.fp_mantissa_width + 1) if CUT else 0.0

    first = _first_key(index, 0, BLOCK_N)
    factor = _factor(row_scale, k_scales, first)
    total_p = tl.zeros_like(factor)
    shift = tl.max(_products(q, k_rows, first), 1) * factor - RAISE if FIXED_SHIFT else total_p - INF
    for step in range(steps):
        n = _first_key(index, step, BLOCK_N)
        # Fetched a step ahead, or the softmax would wait for it.
        next_factor = _factor(row_scale, k_scales, _first_key(index, tl.minimum(step + 1, steps - 1), BLOCK_N))
        s = _products(q, k_rows, n)
        if not FIXED_SHIFT:
            raised = tl.maximum(shift, tl.max(s, 1) * factor)
            decay = tl.exp2(shift - raised)
            acc *= decay[:, None]
            total_p *= decay
            shift = raised
        p = tl.exp2(s * factor[:, None] - shift[:, None])
        if CUT:
            p = (p.to(tl.int32, bitcast=True) & KEPT_BITS).to(tl.float32, bitcast=True)
        total_p += tl.sum(p, 1)
        acc = tl.dot(p.to(v_rows.dtype), v_rows.load([n, 0]), acc)
        factor = next_factor
    return acc, total_p, shift + RAISE


@triton.jit(do_not_specialize=["first_program", "queries", "keys", "heads", "group"])
def attention(
    Q, K, V, Out, Lse, Mask, Index, Counts, KeyEnd, QScales, KScales,
    q_strides, k_strides, v_strides, mask_strides, index_strides, count_strides,
    first_program, queries, keys, heads, group, scale,
    D: tl.constexpr, CAUSAL: tl.constexpr, FIXED_SHIFT: tl.constexpr,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_D: tl.constexpr,
):  # fmt: skip
    # Neighbouring programs share a head, so that its keys stay in cache.
    program = first_program + tl.program_id(0)
    tiles = tl.cdiv(queries, BLOCK_M)
    m = program % tiles * BLOCK_M
    b = (program // tiles // heads).to(tl.int64)
    h = (program // tiles % heads).to(tl.int64)
    kv = h // group
    rows = m + tl.arange(0, BLOCK_M)
    live = rows < queries

    q = _rows(Q + b * q_strides[0] + h * q_strides[2], q_strides[1], queries, D, BLOCK_M, BLOCK_D).load([m, 0])
    k_rows = _rows(K + b * k_strides[0] + kv * k_strides[2], k_strides[1], keys, D, BLOCK_N, BLOCK_D)
    v_rows = _rows(V + b * v_strides[0] + kv * v_strides[2], v_strides[1], keys, D, BLOCK_N, BLOCK_D)

    row_scale = tl.full([BLOCK_M], scale, tl.float32)
    if QScales is not None:
        row_scale *= tl.load(QScales + (b * heads + h) * queries + rows, live, 0.0)
        KScales += (b * (heads // group) + kv) * tl.cdiv(keys, KEY_BLOCK)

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

    acc = tl.zeros([BLOCK_M, BLOCK_D], tl.float32)
    total_p = tl.zeros([BLOCK_M], tl.float32)
    shift = tl.full([BLOCK_M], -INF, tl.float32)
    if whole > 0:
        acc, total_p, shift = _fast_loop(q, k_rows, v_rows, Index, whole, row_scale * LOG2_E, KScales, acc, FIXED_SHIFT)

    # Besides an overflow, the rounding of a vast shift can push every weight to zero.
    sound = tl.min(((tl.sum(tl.abs(acc), 1) + total_p < SUM_LIMIT) & (total_p > 0.5)).to(tl.int32)) == 1
    acc = tl.where(sound, acc, 0.0)
    # As columns these take the layout of the scores. As vectors they take the mask's, and the softmax is done in both.
    total_p = tl.where(sound, total_p, 0.0)[:, None]
    shift = tl.where(sound, shift * LN_2, -INF)[:, None]

    # The careful loop works in natural units, in which the lowest finite mask value does not overflow.
    for step in tl.range(tl.where(sound, whole, 0), total, num_stages=1):
        n = _first_key(Index, step, BLOCK_N)
        columns = n + tl.arange(0, BLOCK_N)
        exists = columns < keys
        v = v_rows.load([n, 0])
        if KeyEnd is not None:
            exists &= (step < whole) | (columns < tl.load(KeyEnd + b))
            v = tl.where(exists[:, None], v, tl.zeros_like(v))
        s = _products(q, k_rows, n) * _factor(row_scale, KScales, tl.minimum(n, keys - 1))[:, None]
        allowed = live[:, None] & exists[None, :]
        if CAUSAL:
            allowed &= columns[None, :] <= rows[:, None]
        if Mask is not None:
            offsets = rows.to(tl.int64)[:, None] * mask_strides[2] + columns.to(tl.int64)[None, :] * mask_strides[3]
            mask = tl.load(Mask + b * mask_strides[0] + h * mask_strides[1] + offsets, allowed, 0)
            if Mask.dtype.element_ty == tl.uint8:
                allowed = mask != 0
            else:
                s += mask.to(tl.float32)
        s = tl.where(allowed, s, -INF)
        raised = tl.maximum(shift, tl.max(s, 1, keep_dims=True))
        finite = tl.where(raised == -INF, 0.0, raised)
        decay = tl.exp2((shift - finite) * LOG2_E)
        weights = tl.exp2((s - finite) * LOG2_E).to(V.dtype.element_ty)
        total_p = total_p * decay + tl.sum(weights.to(tl.float32), 1, keep_dims=True)
        acc = tl.dot(weights, v, acc * decay)
        shift = raised

    total_p = tl.where(total_p == 0, 1.0, total_p)
    head = b * queries * heads + h
    out_rows = _rows(Out + head * D, heads * D, queries, D, BLOCK_M, BLOCK_D)
    out_rows.store([m, 0], (acc / total_p).to(Out.dtype.element_ty))
    tl.store(Lse + head + rows.to(tl.int64)[:, None] * heads, shift + tl.log(total_p), live[:, None])
