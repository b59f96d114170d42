"""The `triton` back end: tile shapes for each kind of GPU, and the launch."""

import itertools
from typing import NamedTuple

import torch
from torch import Tensor

from lightx2v_xpu.backends.contract import (
    QUERY_BLOCK,
    Backend,
    Call,
    Result,
    count_blocks,
    empty_result,
    power_of_two,
    readable,
)
from lightx2v_xpu.backends.triton.gpu import gpu, missing
from lightx2v_xpu.backends.triton.launch import ALIGNMENT, launch

# fp16 weights would overflow on ordinary scores, and every overflow costs a second pass.
FIXED_SHIFT_DTYPES = (torch.bfloat16,)
# Sequences up to this length, as in attention along time alone, get small tiles.
SHORT = 64
# From this many keys, a second launch for the tiles that overflow costs next to nothing.
LONG = 2048


class Tiling(NamedTuple):
    rows: int
    keys: int
    warps: int
    stages: int
    parts: int = 1


def tiling(call: Call, width: int, family: str) -> Tiling:
    """A fixed table rather than an autotuner, so that a new shape costs no tuning and results repeat.

    Under a block list or int8 scales, a tile may not span two key blocks, nor query blocks whose lists differ.
    """
    blocks = call.blocks
    by_block = blocks is not None or call.scales is not None
    queries, keys = call.q.shape[1], call.k.shape[1]
    tall = blocks is None or (queries > QUERY_BLOCK and blocks.index.stride(2) == blocks.counts.stride(2) == 0)
    if family == "interpreter":
        return Tiling(128, 64, 4, 1)
    if not by_block and max(queries, keys) <= SHORT and width <= 128:
        return Tiling(16, 16, 1, 1) if max(queries, keys) <= 32 else Tiling(SHORT, SHORT, 4, 1)
    if by_block and queries <= SHORT and width <= 128:
        return Tiling(SHORT, SHORT, 4, 1)
    if family in ("other", "simd8") or width > 128:
        return Tiling(64, 32, 8 if call.q.is_xpu else 4, 2)
    if family == "xmx":
        if width < 128:
            return Tiling(128, 64, 8, 3)
        return Tiling(256, 32, 16, 2) if tall and call.scales is None else Tiling(128, 32, 8, 2)
    if width < 128 and not by_block and call.v.dtype in FIXED_SHIFT_DTYPES:
        return Tiling(128, 128, 4, 3, parts=2)
    # Triton shares the stages between reading a list and loading its blocks. The int8 loop reads ahead by itself.
    stages = 5 if blocks is not None and call.scales is None else 3
    if width < 128 or call.scales is not None:
        return Tiling(128, 64, 4, stages, parts=2)
    return Tiling(256, 64, 8, stages, parts=2) if tall else Tiling(128, 64, 4, 2, parts=2)


class TritonBackend(Backend):
    name = "triton"

    def missing(self, device: torch.device) -> str | None:
        return missing(device)

    def takes_int8(self, device: torch.device) -> bool:
        return True

    def run(self, call: Call) -> Result:
        if call.v.dtype == torch.bfloat16 and call.q.is_cpu:
            raise TypeError("Triton's interpreter computes bfloat16 wrongly; use float16")
        return attend(call)


def attend(call: Call) -> Result:
    from lightx2v_xpu.backends.triton.kernels.attention import attention

    batch, queries, heads, dim = call.q.shape
    keys, kv_heads = call.k.shape[1:3]
    width = max(power_of_two(dim), 32)
    family, launch_flops, options = gpu(call.q.device)
    tile = tiling(call, width, family)
    # The kernel takes row maxima before scaling, which is right only for a scale that is not negative.
    q, k, v = map(_describable, (-call.q if call.scale < 0 else call.q, call.k, call.v))
    mask = call.mask.view(torch.uint8) if call.mask is not None and call.mask.dtype == torch.bool else call.mask
    index, counts, key_end, head_order = call.blocks or (None,) * 4
    out, lse = empty_result(call)
    strides = [None if x is None else x.stride() for x in (q, k, v, mask, index, counts)]

    programs = batch * heads * count_blocks(queries, tile.rows)
    launches = int(4 * programs * tile.rows * keys * width / launch_flops) + 1
    share = count_blocks(programs, launches)
    shifts = [v.dtype in FIXED_SHIFT_DTYPES]
    redo = out.new_empty(programs, dtype=torch.int8) if shifts[0] and keys >= LONG else None
    for fixed_shift, first in itertools.product(shifts if redo is None else (True, False), range(0, programs, share)):
        launch(
            attention, (min(share, programs - first),),
            q, k, v, out, lse, mask, index, counts, key_end, head_order, *(call.scales or (None, None)), redo, *strides,
            first, queries, keys, heads, heads // kv_heads, abs(call.scale),
            D=dim, CAUSAL=call.causal, FIXED_SHIFT=fixed_shift,
            BLOCK_M=tile.rows, BLOCK_N=tile.keys, BLOCK_D=width, PARTS=tile.parts,
            num_warps=tile.warps, num_stages=tile.stages, **options,
        )  # fmt: skip
    return Result(out, lse)


def _describable(x: Tensor) -> Tensor:
    """A tensor descriptor needs aligned rows that do not overlap."""
    if x.stride(1) < x.shape[3]:
        x = x.clone(memory_format=torch.contiguous_format)
    return readable(x, ALIGNMENT)
