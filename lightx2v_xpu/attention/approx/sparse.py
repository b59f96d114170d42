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
from lightx2v_xpu.attention.approx.unpacking import unpack
from lightx2v_xpu.backends.contract import QUERY_BLOCK, Backend, BlockList, Call, Result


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
    values: Tensor
    """[H, query blocks, D]: the mean value of the skipped keys."""
    log_mass: Tensor
    """[H, padded Lq]: their estimated mass."""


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


def carry_out(
    backend: Backend, call: Call, packing: Packing, found: Survey, chosen: Selection, earlier: Pass | None = None
) -> Pass:
    kept, stand_ins = together(
        partial(backend.run, call._replace(blocks=chosen.blocks)),
        partial(_stand_ins, packing, found, chosen.skip, chosen.gain),
    )
    return Pass(merge(kept, earlier and earlier.kept), chosen.skip, *stand_ins)


def complete(packing: Packing, done: Pass, text: Result | None, dtype: torch.dtype) -> Estimate:
    """Add the stand-ins, and the attention to the text, to the kernel's result."""
    out, figures = unpack(done.kept, done.values, done.log_mass, packing.order, dtype)
    if text is None:
        return Estimate(out, figures[:2], None)
    video = Result(out, figures[2].T[None])
    final = merge(video, text)
    figures[0] = torch.linalg.vector_norm(final.out[0], dim=-1, dtype=torch.float32).square_().T
    return Estimate(final.out, figures[:2], share(video, final)[0].square_().T)


def _stand_ins(packing: Packing, found: Survey, skip: Tensor, gain: Tensor) -> tuple[Tensor, Tensor]:
    """The mean value of what each query block skips, and each row's log mass for it."""
    values, log_mass, dtype = [], [], estimating_dtype(skip)
    rows = packing.q.rows.unflatten(1, (-1, QUERY_BLOCK))
    for heads in head_chunks(skip, max(4 * skip[0].numel(), 0 if rows.dtype == dtype else rows[0].numel())):
        scores = (found.queries[heads] @ found.keys[heads].mT).where(skip[heads], -math.inf)
        weights = scores.softmax(-1).to(dtype)
        means = (weights @ torch.cat((found.values[heads], found.keys[heads]), dim=-1).to(dtype)).nan_to_num_(0)
        value, key = means.chunk(2, dim=-1)
        total = (scores.amax(-1) + (gain[heads, None] / weights.amax(-1).nan_to_num_(1)).log_())[..., None]
        # To first order, a row differs from its block's mean query by its score for the mean skipped key.
        tilts = (rows[heads].to(dtype) @ key[..., None])[..., 0]
        total.sub_(tilts.mean(-1, keepdim=True, dtype=torch.float32), alpha=packing.scale)
        values.append(value)
        log_mass.append(total.add(tilts, alpha=packing.scale))
    return torch.cat(values).float(), torch.cat(log_mass).flatten(1).add_(found.spread)
