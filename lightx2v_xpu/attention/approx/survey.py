"""What pooled queries and keys say about each block: how much it matters, and what to put in its place."""

import math
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from lightx2v_xpu.attention.approx.order import touching_blocks
from lightx2v_xpu.attention.approx.packing import Packed, Packing
from lightx2v_xpu.attention.approx.pooling import pooled_attention
from lightx2v_xpu.attention.approx.replay import together
from lightx2v_xpu.attention.approx.tails import log_mean_exp, median
from lightx2v_xpu.backends.contract import KEY_BLOCK, QUERY_BLOCK

# A row with this many times the usual energy is lost in a mean, so its block is never skipped.
LOUD = 4.0


class Survey(NamedTuple):
    importance: Tensor
    """[H, query blocks, key blocks]: the estimated share of attention; +inf if the block may not be skipped."""
    queries: Tensor
    """[H, query blocks, D]: the mean query, scaled."""
    score_variance: Tensor
    """[H]"""
    keys: Tensor
    """[H, key blocks, D]"""
    spread: Tensor
    """[H, padded Lq]: how far a row's log mean of exponentials lies above the score of the mean key."""
    values: Tensor
    """[H, key blocks, D]"""
    loud: Tensor
    """[H, key blocks]: whether the block has an unusually large key or value."""


def survey(packing: Packing) -> Survey:
    q, k, v = packing[:3]
    count = packing.blocks.whole.shape[-1]

    def of_queries() -> tuple[Tensor, Tensor]:
        return q.block_means(QUERY_BLOCK) * packing.scale, q.energy.mean(1) * packing.scale**2

    def of_keys() -> tuple[Tensor, Tensor]:
        means = k.block_means(KEY_BLOCK)[:, :count]
        variance = q.energy * (packing.scale**2 * _share_within_blocks(k, means))
        return means, log_mean_exp(variance.sqrt_(), packing.keys)

    def needed() -> tuple[Tensor, Tensor]:
        loud_keys, loud_queries = together(
            lambda: _loud(torch.stack((k.energy, v.energy)).unflatten(-1, (-1, KEY_BLOCK))[:, :, :count]).any(0),
            lambda: _loud(q.energy.unflatten(-1, (-1, QUERY_BLOCK))),
        )
        never_skipped = loud_keys[:, None] | loud_queries[..., None]
        if packing.masked:
            never_skipped |= ~packing.blocks.whole
        if packing.queries == packing.keys:  # real heads often attend to one adjacent token, which no mean shows
            never_skipped |= touching_blocks(packing.grid, never_skipped.device)
        return never_skipped, loud_keys

    importance, (never_skipped, loud), (queries, variance), (keys, spread), values = together(
        partial(pooled_attention, packing), needed, of_queries, of_keys, lambda: v.block_means(KEY_BLOCK)[:, :count]
    )
    return Survey(importance.masked_fill_(never_skipped, math.inf), queries, variance, keys, spread, values, loud)


def value_variance(packing: Packing, found: Survey) -> Tensor:
    """[H]: summed over channels, among the blocks that may be skipped."""
    among = packing.blocks.whole.any(1) > found.loud
    share = among / among.sum(1, keepdim=True).clamp(min=1)
    energy, mean = together(
        lambda: (share * packing.v.energy.unflatten(-1, (-1, KEY_BLOCK))[:, : share.shape[1]].mean(-1)).sum(1),
        lambda: (share[..., None] * found.values).sum(1),
    )
    variance: Tensor = energy - mean.square().sum(1)
    return variance


def _loud(energy: Tensor) -> Tensor:
    peaks = energy.amax(-1)
    return peaks > LOUD * median(peaks, -1)


def _share_within_blocks(k: Packed, means: Tensor) -> Tensor:
    between = means.square().sum(-1).mean(-1) / k.energy.mean(-1).clamp(min=1e-30)
    return (1 - between).clamp_(min=0)[:, None]
