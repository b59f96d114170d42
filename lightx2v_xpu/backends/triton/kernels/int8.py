"""The int8 product and its rounding pass, in portable Triton.

`round_rows` holds ROWS whole rows in registers, so it reads them once. A line of its tile is one group of channels,
padded to SPAN groups a row. The matrix units rotate 64 channels at a time, exactly; a group of 256 comes in four such
parts, held in a tuple, and its last step is plain sums of them.

`multiply` gives each program tiles of BLOCK_M tokens by BLOCK_N channels. Neighbouring tiles form bands of BAND tiles
of tokens, so that those which run together share their operands in the cache.
"""

import triton
import triton.language as tl

from lightx2v_xpu.backends import int8

PART = tl.constexpr(int8.K_STEP)
INF = tl.constexpr(float("inf"))
TINY = tl.constexpr(1e-35)
# Adding this leaves the nearest integer in a float's low bits.
ROUNDER = tl.constexpr(1.5 * 2**23)
# GELU's tanh form is y / (1 + 2 ** (y * (A + B * y * y))).
GELU_A = tl.constexpr(-2.302208198144325)
GELU_B = tl.constexpr(-2.302208198144325 * 0.044715)


@triton.jit
def _round_tile(
    tile, x, turn, values, scales, M, stride, peak,
    K: tl.constexpr, GROUP: tl.constexpr, SPAN: tl.constexpr, ROWS: tl.constexpr,
):  # fmt: skip
    line = tl.arange(0, ROWS * SPAN)
    m = tile.to(tl.int64) * ROWS + line // SPAN
    k = (line % SPAN * GROUP)[:, None] + tl.arange(0, PART)[None]
    exists = ((m < M) & (line % SPAN < K // GROUP))[:, None]
    source = x + m[:, None] * stride + k
    if GROUP == PART:
        parts = (tl.dot(tl.load(source, exists, 0), turn),)
    else:
        a = tl.load(source, exists, 0)
        b = tl.load(source + PART, exists, 0)
        c = tl.load(source + 2 * PART, exists, 0)
        d = tl.load(source + 3 * PART, exists, 0)
        a, b, c, d = tl.dot(a, turn), tl.dot(b, turn), tl.dot(c, turn), tl.dot(d, turn)
        half = (a + b + c + d) * 0.5
        parts = (half - d, half - c, half - b, half - a)

    # A maximum passes over NaN. The rotation has spread any to every part.
    sizes = tl.where(tl.abs(parts[0]) < INF, tl.abs(parts[0]), INF)
    for i in tl.static_range(1, GROUP // PART):
        sizes = tl.maximum(sizes, tl.abs(parts[i]))
    top = tl.max(tl.max(sizes, 1).reshape(ROWS, SPAN), 1)
    top = tl.broadcast_to(top[:, None], (ROWS, SPAN)).reshape(ROWS * SPAN)
    tl.store(scales + m, top / peak, (m < M) & (line % SPAN == 0))
    factor = (peak / tl.maximum(top, TINY))[:, None]
    for i in tl.static_range(GROUP // PART):
        nearest = (parts[i] * factor + ROUNDER).to(tl.int32, bitcast=True).to(tl.int8)
        tl.store(values + m[:, None] * K + k + i * PART, nearest, exists)


@triton.jit(do_not_specialize=["M"])
def round_rows(
    x, rotation, values, scales, M, stride, peak,
    K: tl.constexpr, GROUP: tl.constexpr, SPAN: tl.constexpr, ROWS: tl.constexpr, LOOP: tl.constexpr,
):  # fmt: skip
    turn = tl.load(rotation + tl.arange(0, PART)[:, None] * PART + tl.arange(0, PART)[None])
    if LOOP:
        for tile in tl.range(tl.program_id(0), tl.cdiv(M, ROWS), tl.num_programs(0)):
            _round_tile(tl.cast(tile, tl.int32), x, turn, values, scales, M, stride, peak, K, GROUP, SPAN, ROWS)
    else:
        _round_tile(tl.program_id(0), x, turn, values, scales, M, stride, peak, K, GROUP, SPAN, ROWS)


@triton.jit
def _finish(sums, out, m0, n0, rows, w_scales, bias, N, GELU: tl.constexpr):
    n = n0 + tl.arange(0, sums.shape[1])
    y = sums.to(tl.float32) * rows[:, None] * tl.load(w_scales + n, n < N)[None]
    if bias is not None:
        y += tl.load(bias + n, n < N).to(tl.float32)[None]
    if GELU:
        root = tl.rsqrt(1 + tl.exp2(y * (GELU_A + GELU_B * y * y)))  # Its square costs less than a division.
        y *= root * root
    out.store([m0, n0], y.to(out.dtype))


@triton.jit
def _corner(tile, M, N, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BAND: tl.constexpr):
    across = tl.cdiv(N, BLOCK_N)
    i, j = tl.swizzle2d(tile // across, tile % across, tl.cdiv(M, BLOCK_M), across, BAND)
    return i * BLOCK_M, j * BLOCK_N


@triton.jit
def _tile(
    tile, late, x, w, out, x_scales, w_scales, bias, M, N, K, GELU: tl.constexpr,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr, BAND: tl.constexpr, HALVES: tl.constexpr,
):  # fmt: skip
    m0, n0 = _corner(tile, M, N, BLOCK_M, BLOCK_N, BAND)
    sums = tl.zeros((BLOCK_M, BLOCK_N), tl.int32)
    for step in range(tl.cdiv(K, BLOCK_K)):
        sums = tl.dot(x.load([m0, step * BLOCK_K]), w.load([n0, step * BLOCK_K]).T, sums, out_dtype=tl.int32)
    m0, n0 = _corner(late, M, N, BLOCK_M, BLOCK_N, BAND)
    m = m0 + tl.arange(0, BLOCK_M)
    rows = tl.load(x_scales + m, m < M)
    if HALVES:
        left, right = sums.reshape(BLOCK_M, 2, BLOCK_N // 2).permute(0, 2, 1).split()
        _finish(left, out, m0, n0, rows, w_scales, bias, N, GELU)
        _finish(right, out, m0, n0 + BLOCK_N // 2, rows, w_scales, bias, N, GELU)
    else:
        _finish(sums, out, m0, n0, rows, w_scales, bias, N, GELU)


@triton.jit(do_not_specialize=["M"])
def multiply(
    x, w, out, x_scales, w_scales, bias, M, N, K, GELU: tl.constexpr,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr, BAND: tl.constexpr, HALVES: tl.constexpr,
    HOST: tl.constexpr, LOOP: tl.constexpr, FLATTEN: tl.constexpr, SPECIALISE: tl.constexpr,
):  # fmt: skip
    if not HOST:
        x = tl.make_tensor_descriptor(x, [M, K], [K, 1], [BLOCK_M, BLOCK_K])
        w = tl.make_tensor_descriptor(w, [N, K], [K, 1], [BLOCK_N, BLOCK_K])
        out = tl.make_tensor_descriptor(out, [M, N], [N, 1], [BLOCK_M, BLOCK_N // 2 if HALVES else BLOCK_N])
    first = tl.program_id(0)
    if LOOP:
        late = first - tl.num_programs(0)
        tiles = tl.cdiv(M, BLOCK_M) * tl.cdiv(N, BLOCK_N)
        for tile in tl.range(first, tiles, tl.num_programs(0), flatten=FLATTEN, warp_specialize=SPECIALISE):
            if FLATTEN:
                late += tl.num_programs(0)
                _tile(
                    tile,
                    late,
                    x,
                    w,
                    out,
                    x_scales,
                    w_scales,
                    bias,
                    M,
                    N,
                    K,
                    GELU,
                    BLOCK_M,
                    BLOCK_N,
                    BLOCK_K,
                    BAND,
                    HALVES,
                )
            else:
                _tile(
                    tile,
                    tile,
                    x,
                    w,
                    out,
                    x_scales,
                    w_scales,
                    bias,
                    M,
                    N,
                    K,
                    GELU,
                    BLOCK_M,
                    BLOCK_N,
                    BLOCK_K,
                    BAND,
                    HALVES,
                )
    else:
        _tile(first, first, x, w, out, x_scales, w_scales, bias, M, N, K, GELU, BLOCK_M, BLOCK_N, BLOCK_K, BAND, HALVES)
