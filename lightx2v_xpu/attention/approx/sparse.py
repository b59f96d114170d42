"""Carrying out a plan: the kernel takes the kept blocks, and block means stand in for the rest."""

import math
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from lightx2v_xpu.attention.approx.packing import Packing
from lightx2v_xpu.attention.approx.parts import merge, share
from lightx2v_xpu.attention.approx.plan import Plan
from lightx2v_xpu.attention.approx.survey import Survey, head_chunks
from lightx2v_xpu.attention.approx.unpacking import unpack
from lightx2v_xpu.attention.masks import BlockMap, block_list
from lightx2v_xpu.backends.contract import QUERY_BLOCK, Backend, Result, unexpanded


class Kept(NamedTuple):
    """Attention to the kept blocks alone, in the packed order."""

    result: Result
    skip: Tensor
    """[H, query blocks, key blocks]"""
    gain: Tensor
    """[H]"""


class Estimate(NamedTuple):
    """An approximate result in the caller's order."""

    out: Tensor
    size: Tensor
    """[Lq, H]: each row's sum of squares."""
    guessed: Tensor
    """[Lq, H]: the share of each row's attention to the video that stand-ins took."""
    exposure: Tensor
    """[Lq, H]: that share, times the square of the video's share of the row, which scales its squared error."""


def attend_kept(backend: Backend, packing: Packing, found: Survey, plan: Plan, done: Kept | None) -> Kept:
    """Run the kernel on the blocks that `plan` keeps, except those that an earlier plan has `done`."""
    call = packing.as_call(plan.int8)
    if call.mask is not None and call.mask.dtype == torch.float16:
        call = call._replace(mask=unexpanded(call.mask).float().expand(call.mask.shape))
    threshold, gain = torch.from_numpy(np.stack((plan.threshold, plan.gain))).to(call.q.device)
    skip = found.importance < threshold[:, None, None]
    wanted = (found.blocks.visited if done is None else done.skip) > skip
    result = backend.run(call._replace(blocks=block_list(BlockMap(wanted, found.blocks.whole), call)))
    return Kept(result if done is None else merge(done.result, result), skip, gain)


def complete(packing: Packing, found: Survey, kept: Kept, text: Result | None) -> Estimate:
    result, skip, gain = kept
    values, log_mass = _stand_ins(found, skip)
    log_mass = found.spread.unflatten(1, (-1, QUERY_BLOCK)) + (log_mass + gain[:, None])[..., None]
    out, lse, guessed, size = unpack(result, values, log_mass.flatten(1), packing.order, packing.call.v.dtype)
    if text is None:
        return Estimate(out, size, guessed, guessed)
    video = Result(out, lse[None])
    final = merge(video, text)
    size = torch.linalg.vector_norm(final.out[0], dim=-1, dtype=torch.float32).square_()
    return Estimate(final.out, size, guessed, guessed * share(video, final)[0].square_())


def _stand_ins(found: Survey, skip: Tensor) -> tuple[Tensor, Tensor]:
    """For each query block, the mean value [H, blocks, D] and the log mass [H, blocks] of what it skips."""
    values, log_mass = [], []
    for heads in head_chunks(skip, 4 * skip[0].numel()):
        scores = found.scores(heads).masked_fill_(~skip[heads], -math.inf)
        values.append(scores.softmax(-1).nan_to_num_(0) @ found.values[heads])
        log_mass.append(scores.logsumexp(-1))
    return torch.cat(values), torch.cat(log_mass)
