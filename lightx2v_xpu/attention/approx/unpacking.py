"""One pass over a kernel's output: mix in the stand-ins for skipped blocks, and restore the caller's order."""

from typing import NamedTuple

import torch
from torch import Tensor

from lightx2v_xpu.attention.approx.fused import fuses
from lightx2v_xpu.attention.approx.packing import Packing
from lightx2v_xpu.attention.approx.parts import lse_of, merge, share
from lightx2v_xpu.backends.contract import QUERY_BLOCK, Result, count_blocks, power_of_two

FUSED_ROWS = 32


class StandIns(NamedTuple):
    """For the keys that each query block skips.

    To first order, a row's log mass for them is its score for their mean, plus the `offset` and its `spread`.
    """

    values: Tensor
    """[H, query blocks, D]: their mean, weighted as the block's mean query would. So are the keys."""
    keys: Tensor
    offset: Tensor
    """[H, query blocks]"""
    spread: Tensor
    """[H, padded Lq]"""


class Unpacked(NamedTuple):
    out: Tensor
    """[1, Lq, H, D]"""
    figures: Tensor
    """[3, H, Lq]: each row's sum of squares, the share of it that stand-ins took, and its log-sum-exp."""


def unpack(kept: Result, stand_ins: StandIns, packing: Packing, dtype: torch.dtype) -> Unpacked:
    figures = packing.centre.new_empty(3, len(packing.centre), packing.queries)
    unpacked = Unpacked(torch.empty_like(kept.out, dtype=dtype), figures)
    (fill_fused if fuses(figures) else fill)(unpacked, kept, stand_ins, packing)
    return unpacked


def fill(unpacked: Unpacked, kept: Result, stand_ins: StandIns, packing: Packing) -> None:
    """A few query blocks at a time, so that the intermediate values stay in cache."""
    step, order = 4, packing.order
    queries, spread = (x.unflatten(1, (-1, QUERY_BLOCK)) for x in (packing.q.rows, stand_ins.spread))
    for first in range(0, queries.shape[1], step):
        blocks, rows = slice(first, first + step), slice(first * QUERY_BLOCK, (first + step) * QUERY_BLOCK)
        values, keys, offset = (x[:, blocks] for x in stand_ins[:3])
        scores = (queries[:, blocks].float() @ keys[..., None])[..., 0] * packing.scale
        log_mass, count = (scores + offset[..., None] + spread[:, blocks]).flatten(1).T, len(order[rows])
        rest = Result(values.transpose(0, 1).repeat_interleave(QUERY_BLOCK, 0)[:count], log_mass[:count])
        whole = merge(Result(kept.out[0, rows].float(), lse_of(kept)[0, rows]), rest)
        size = torch.linalg.vector_norm(whole.out, dim=-1).square_()
        unpacked.out[0].index_copy_(0, order[rows], whole.out.to(unpacked.out.dtype))
        unpacked.figures.index_copy_(2, order[rows], torch.stack((size, share(rest, whole), lse_of(whole))).mT)


def fill_fused(unpacked: Unpacked, kept: Result, stand_ins: StandIns, packing: Packing) -> None:
    from lightx2v_xpu.attention.approx.fused.tokens import unpack_rows

    q, (_, tokens, heads, dim) = packing.q.rows, kept.out.shape
    with torch.accelerator.device_index(q.device.index):
        unpack_rows[(count_blocks(tokens, FUSED_ROWS) * heads,)](
            *kept, *stand_ins, q, packing.order, *unpacked, tokens, q.shape[1], heads, packing.scale,
            D=dim, BLOCK_D=power_of_two(dim), ROWS=FUSED_ROWS, QUERY_BLOCK=QUERY_BLOCK,
        )  # fmt: skip
