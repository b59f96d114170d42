"""Carrying out a plan: the kernel takes the kept blocks, and block means stand in for the rest."""

import math
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from lightx2v_xpu.attention.approx.listing import kept_blocks
from lightx2v_xpu.attention.approx.packing import Packing, estimating_dtype
from lightx2v_xpu.attention.approx.parts import head_chunks, merge, share
from lightx2v_xpu.attention.approx.plan import Plan
from lightx2v_xpu.attention.approx.replay import together
from lightx2v_xpu.attention.approx.survey import Survey
from lightx2v_xpu.attention.approx.unpacking import StandIns, unpack
from lightx2v_xpu.backends.contract import Backend, BlockList, Call, Result


class Selection(NamedTuple):
    blocks: BlockList
    """What the kernel is to visit."""
    skip: Tensor
    """[H, query blocks, key blocks]"""
    gain: Tensor


class Pass(NamedTuple):
    """A plan, carried out in the packed order."""

    kept: Result
    """The kernel's result for all blocks so far."""
    skip: Tensor
    stand_ins: StandIns


class Estimate(NamedTuple):
    """An approximate result in the caller's order."""

    out: Tensor
    figures: Tensor
    """[2, H, Lq]: each row's sum of squares, and the share of its attention to the video that stand-ins took."""
    weight: Tensor | None
    """[H, Lq]: the square of the video's share of the row, which scales its squared error. None if it is all."""


def select_blocks(call: Call, packing: Packing, found: Survey, plan: Plan, earlier: Pass | None = None) -> Selection:
    """The blocks that `plan` keeps, less those that an `earlier` pass has covered."""

    def listed() -> tuple[Tensor, BlockList]:
        skip = found.importance < plan.threshold[:, None, None]
        remaining = packing.blocks if earlier is None else packing.blocks._replace(visited=earlier.skip)
        return skip, kept_blocks(remaining, skip, call)

    (skip, blocks), head_order = together(listed, partial(plan.skipped.argsort, stable=True))
    return Selection(blocks._replace(head_order=head_order), skip, plan.gain)


def carry_out(backend: Backend, call: Call, found: Survey, chosen: Selection, earlier: Pass | None = None) -> Pass:
    kept, stand_ins = together(
        partial(backend.run, call._replace(blocks=chosen.blocks)),
        partial(_stand_ins, found, chosen.skip, chosen.gain),
    )
    return Pass(merge(kept, earlier and earlier.kept), chosen.skip, stand_ins)


def complete(packing: Packing, done: Pass, text: Result | None, dtype: torch.dtype) -> Estimate:
    """Add the stand-ins, and the attention to the text, to the kernel's result."""
    out, figures = unpack(done.kept, done.stand_ins, packing, dtype)
    if text is None:
        return Estimate(out, figures[:2], None)
    video = Result(out, figures[2].T[None])
    final = merge(video, text)
    figures[0] = torch.linalg.vector_norm(final.out[0], dim=-1, dtype=torch.float32).square_().T
    return Estimate(final.out, figures[:2], share(video, final)[0].square_().T)


def _stand_ins(found: Survey, skip: Tensor, gain: Tensor) -> StandIns:
    means, log_mass, dtype = [], [], estimating_dtype(skip)
    for heads in head_chunks(skip, 4 * skip[0].numel()):
        scores = (found.queries[heads] @ found.keys[heads].mT).where(skip[heads], -math.inf)
        weights = scores.softmax(-1).to(dtype)
        means.append(weights @ torch.cat((found.values[heads], found.keys[heads]), dim=-1).to(dtype))
        log_mass.append(scores.amax(-1) + (gain[heads, None] / weights.amax(-1).nan_to_num_(1)).log_())
    values, keys = (x.float().contiguous() for x in torch.cat(means).nan_to_num_(0).chunk(2, dim=-1))
    return StandIns(values, keys, torch.cat(log_mass) - (found.queries * keys).sum(-1), found.spread)
