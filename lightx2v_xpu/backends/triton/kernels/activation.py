"""All that Wan's decoder does between two convolutions, in one pass over memory.

One program takes BLOCK_P pixels with all their channels, through every frame of a chunk. It mixes the last
convolution's terms into frames and adds the bias and the residual. Then it normalises each pixel, applies SiLU, and
spreads the two past frames and the new ones into the next convolution's window. A pixel is read before it is written,
and by one program only, so the window may take the place of the terms.

Index names: p pixel, c channel, t frame, k term.
"""

import triton
import triton.language as tl

from lightx2v_xpu.backends.triton import activation

EPSILON = tl.constexpr(activation.EPSILON)


@triton.jit
def _row_times(MATRIX: tl.constexpr, ROW: tl.constexpr, tiles):
    total = tl.zeros(tiles[0].shape, tl.float32)
    for k in tl.static_range(len(tiles)):
        if MATRIX[ROW][k] != 0:
            total += tiles[k] * MATRIX[ROW][k]
    return total


@triton.jit(do_not_specialize=["pixels"])
def activate(
    x, terms, bias, gamma, past, window, pixels,
    C: tl.constexpr, FRAMES: tl.constexpr, MIX: tl.constexpr, SPREAD: tl.constexpr,
    BLOCK_P: tl.constexpr, BLOCK_C: tl.constexpr,
):  # fmt: skip
    p = tl.program_id(0).to(tl.int64) * BLOCK_P + tl.arange(0, BLOCK_P)[:, None]
    c = tl.arange(0, BLOCK_C)[None, :]
    at, inside, frame = p * C + c, (p < pixels) & (c < C), pixels.to(tl.int64) * C
    # Read as a single row, the bias and gamma would get another layout, and every frame would be converted to it.
    each = tl.broadcast_to(c, (BLOCK_P, BLOCK_C))

    if terms is not None:
        offset = tl.load(bias + each, inside, 0).to(tl.float32)
        loaded = ()
        for k in tl.static_range(FRAMES + 2):
            loaded += (tl.load(terms[k] + at, inside, 0).to(tl.float32),)
    frames = ()
    for t in tl.static_range(FRAMES):
        value = tl.zeros((BLOCK_P, BLOCK_C), tl.float32)
        if x is not None:
            value += tl.load(x + t * frame + at, inside, 0).to(tl.float32)
        if terms is not None:
            value += _row_times(MIX, t, loaded) + offset
        frames += (value,)
    if gamma is not None:
        gain = tl.load(gamma + each, inside, 0).to(tl.float32)
        active = (tl.load(past + at, inside, 0).to(tl.float32), tl.load(past + frame + at, inside, 0).to(tl.float32))
    tl.debug_barrier()  # The compiler may give a pixel to one thread for its load and to another for its store.

    if x is not None and terms is not None:
        for t in tl.static_range(FRAMES):
            tl.store(x + t * frame + at, frames[t], inside)
    if gamma is not None:
        for t in tl.static_range(FRAMES):
            normal = frames[t] * tl.rsqrt(tl.sum(frames[t] * frames[t], 1, keep_dims=True) / C + EPSILON) * gain
            active += (normal * tl.sigmoid(normal),)
        for t in tl.static_range(2):
            tl.store(past + t * frame + at, active[FRAMES + t], inside)
        for k in tl.static_range(FRAMES + 2):
            tl.store(window[k] + at, _row_times(SPREAD, k, active), inside)
