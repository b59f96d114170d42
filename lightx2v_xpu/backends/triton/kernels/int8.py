"""The int8 product and its rounding pass, in portable Triton. In both, a program may take several tiles in turn.

`round_rows` holds whole rows in registers, so it reads them once. Each of its tile's LINES lines is one group of
channels. The matrix units rotate 64 channels at a time, exactly; a group of 256 comes in four such parts, held in a
tuple, and its last step is plain sums of them.

A tile of `multiply` is BLOCK_M tokens by BLOCK_N channels. Tiles are ordered in bands, BAND tiles of tokens high, so
that those which run together share their operands in the cache. With HALVES a tile is written in two parts, which
leaves shared memory for a second program: one's epilogue then runs while the other multiplies.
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


@triton.jit(do_not_specialize=["M"])
def round_rows(
    x, rotation, values, scales, M, stride, peak,
    K: tl.constexpr, GROUP: tl.constexpr, LINES: tl.constexpr, PADDED_ROWS: tl.constexpr,
):  # fmt: skip
    GROUPS: tl.constexpr = K // GROUP
    ROWS: tl.constexpr = LINES // GROUPS
    turn = tl.load(rotation + tl.arange(0, PART)[:, None] * PART + tl.arange(0, PART)[None])
    row, group = tl.arange(0, LINES) // GROUPS, tl.arange(0, LINES) % GROUPS
    belongs = row[:, None] == tl.arange(0, PADDED_ROWS)[None]
    k = group[:, None] * GROUP + tl.arange(0, PART)[None]
    for tile in range(tl.program_id(0), tl.cdiv(M, ROWS), tl.num_programs(0)):
        m = (tile * ROWS + row).to(tl.int64)
        exists = (m < M) & (row < ROWS)
        parts = _rotated(x + m[:, None] * stride + k, exists[:, None], turn, GROUP)
        # A maximum passes over NaN. The rotation has spread any to every part.
        sizes = tl.where(tl.abs(parts[0]) < INF, tl.abs(parts[0]), INF)
        for i in tl.static_range(1, GROUP // PART):
            sizes = tl.maximum(sizes, tl.abs(parts[i]))
        tops = tl.max(tl.where(belongs, tl.max(sizes, 1)[:, None], 0.0), 0)
        top = tl.max(tl.where(belongs, tops[None], 0.0), 1)
        tl.store(scales + m, top / peak, exists & (group == 0))
        factor = (peak / tl.maximum(top, TINY))[:, None]
        for i in tl.static_range(GROUP // PART):
            nearest = (parts[i] * factor + ROUNDER).to(tl.int32, bitcast=True).to(tl.int8)
            tl.store(values + m[:, None] * K + k + i * PART, nearest, exists[:, None])


@triton.jit
def _rotated(source, exists, turn, GROUP: tl.constexpr):
    a = tl.load(source, exists, 0)
    if GROUP == PART:
        return (tl.dot(a, turn),)
    else:  # noqa: RET505  # Triton compiles whatever follows a return.
        b = tl.load(source + PART, exists, 0)
        c = tl.load(source + 2 * PART, exists, 0)
        d = tl.load(source + 3 * PART, exists, 0)
        a, b, c, d = tl.dot(a, turn), tl.dot(b, turn), tl.dot(c, turn), tl.dot(d, turn)
        half = (a + b + c + d) * 0.5
        return half - d, half - c, half - b, half - a


@triton.jit(do_not_specialize=["M"])
def multiply(
    x, w, out, x_scales, w_scales, bias, M, N, K, GELU: tl.constexpr,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr, BAND: tl.constexpr, HALVES: tl.constexpr,
):  # fmt: skip
    x = tl.make_tensor_descriptor(x, [M, K], [K, 1], [BLOCK_M, BLOCK_K])
    w = tl.make_tensor_descriptor(w, [N, K], [K, 1], [BLOCK_N, BLOCK_K])
    out = tl.make_tensor_descriptor(out, [M, N], [N, 1], [BLOCK_M, BLOCK_N // 2 if HALVES else BLOCK_N])
    down, across = tl.cdiv(M, BLOCK_M), tl.cdiv(N, BLOCK_N)
    for tile in range(tl.program_id(0), down * across, tl.num_programs(0)):
        i, j = tl.swizzle2d(tile // across, tile % across, down, across, BAND)
        m0, n0 = i * BLOCK_M, j * BLOCK_N
        sums = tl.zeros((BLOCK_M, BLOCK_N), tl.int32)
        for step in range(tl.cdiv(K, BLOCK_K)):
            sums = tl.dot(x.load([m0, step * BLOCK_K]), w.load([n0, step * BLOCK_K]).T, sums, out_dtype=tl.int32)
        m = m0 + tl.arange(0, BLOCK_M)
        rows = tl.load(x_scales + m, m < M)
        if HALVES:
            left, right = sums.reshape(BLOCK_M, 2, BLOCK_N // 2).permute(0, 2, 1).split()
            _finish(left, out, m0, n0, rows, w_scales, bias, N, GELU)
            _finish(right, out, m0, n0 + BLOCK_N // 2, rows, w_scales, bias, N, GELU)
        else:
            _finish(sums, out, m0, n0, rows, w_scales, bias, N, GELU)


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
