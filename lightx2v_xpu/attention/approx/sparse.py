"""Carrying out a plan: the kernel takes the kept blocks, and block means stand in for the rest."""

import math
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from lightx2v_xpu.attention.approx.packing import Packing
from lightx2v_xpu.attention.approx.parts import merge, share
from lightx2v_xpu.attention.approx.plan import Plan
from lightx2v_xpu.attention.approx.replay import together
from lightx2v_xpu.attention.approx.survey import Survey, estimating_dtype, head_chunks
from lightx2v_xpu.attention.approx.unpacking import unpack
from lightx2v_xpu.attention.masks import BlockMap, block_list
from lightx2v_xpu.backends.contract import QUERY_BLOCK, BlockList, Result


class Selection(NamedTuple):
    plan: Plan
    skip: Tensor
    """[H, query blocks, key blocks]"""
    blocks: BlockList
    """What the kernel is to visit."""
    values: Tensor
    """[H, query blocks, D]: the mean value of the skipped keys."""
    log_mass: Tensor
    """[H, padded Lq]: their estimated mass."""


class Estimate(NamedTuple):
    """An approximate result in the caller's order."""

    out: Tensor
    size: Tensor
    """[Lq, H]: each row's sum of squares."""
    guessed: Tensor
    """[Lq, H]: the share of each row's attention to the video that stand-ins took."""
    exposure: Tensor
    """[Lq, H]: that share, times the square of the video's share of the row, which scales its squared error."""


def select_blocks(packing: Packing, found: Survey, plan: Plan, earlier: Selection | None = None) -> Selection:
    """The blocks that `plan` keeps, less those that an `earlier` selection has covered."""
    skip = found.importance < plan.threshold[:, None, None]

    def listed() -> BlockList:
        wanted = (found.blocks.visited if earlier is None else earlier.skip) > skip
        blocks = block_list(BlockMap(wanted, found.blocks.whole), packing.as_call())
        return blocks._replace(head_order=blocks.counts[0, :, :, 1].sum(1).argsort(descending=True, stable=True))

    stand_ins, blocks = together(partial(_stand_ins, found, skip, plan.gain), listed)
    return Selection(plan, skip, blocks, *stand_ins)


def complete(packing: Packing, chosen: Selection, kept: Result, text: Result | None, dtype: torch.dtype) -> Estimate:
    """Add the stand-ins, and the attention to the text, to the kernel's result for the `kept` blocks."""
    out, lse, guessed, size = unpack(kept, chosen.values, chosen.log_mass, packing.order, dtype)
    if text is None:
        return Estimate(out, size, guessed, guessed)
    video = Result(out, lse[None])
    final = merge(video, text)
    size = torch.linalg.vector_norm(final.out[0], dim=-1, dtype=torch.float32).square_()
    return Estimate(final.out, size, guessed, guessed * share(video, final)[0].square_())


def _stand_ins(found: Survey, skip: Tensor, gain: Tensor) -> tuple[Tensor, Tensor]:
    """The mean value of what each query block skips, and each row's log mass for it."""
    values, log_mass, dtype = [], [], estimating_dtype(skip)
    for heads in head_chunks(skip, 4 * skip[0].numel()):
        scores = found.scores(heads).masked_fill_(~skip[heads], -math.inf)
        values.append(scores.softmax(-1).nan_to_num_(0).to(dtype) @ found.values[heads].to(dtype))
        log_mass.append(scores.logsumexp(-1))
    by_row = found.spread.unflatten(1, (-1, QUERY_BLOCK)) + (torch.cat(log_mass) + gain[:, None])[..., None]
    return torch.cat(values).float(), by_row.flatten(1)
