"""What pooled queries and keys say about each block: how much it matters, and what to put in its place."""

import math
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from lightx2v_xpu.attention.approx.order import SMALLEST_BOX, touching_blocks
from lightx2v_xpu.attention.approx.packing import Packed, Packing
from lightx2v_xpu.attention.approx.tails import log_mean_exp
from lightx2v_xpu.attention.masks import BlockMap, block_map
from lightx2v_xpu.backends.contract import KEY_BLOCK, QUERY_BLOCK

POOLED_QUERIES = 32
# A row with this many times the usual energy is lost in a mean, so its block is never skipped.
LOUD = 4.0
CHUNK_ELEMENTS = {"cpu": 2**21, "gpu": 2**26}


class Survey(NamedTuple):
    blocks: BlockMap
    importance: Tensor
    """[H, query blocks, key blocks]: the estimated share of attention; +inf if the block may not be skipped."""
    queries: Tensor
    """[H, query blocks, D]: the mean query, scaled."""
    keys: Tensor
    """[H, key blocks, D]"""
    values: Tensor
    """[H, key blocks, D]"""
    score_variance: Tensor
    """[H]"""
    value_variance: Tensor
    """[H]: summed over channels, among the blocks that may be skipped."""
    spread: Tensor
    """[H, padded Lq]: how far a row's log mean of exponentials lies above the score of the mean key."""

    def scores(self, heads: slice) -> Tensor:
        return self.queries[heads] @ self.keys[heads].mT


def head_chunks(x: Tensor, elements_per_head: int) -> Iterator[slice]:
    step = max(CHUNK_ELEMENTS["cpu" if x.is_cpu else "gpu"] // elements_per_head, 1)
    return (slice(h, h + step) for h in range(0, len(x), step))


def estimating_dtype(x: Tensor) -> torch.dtype:
    """Many processors are slow in bf16, and GPUs in fp32."""
    return torch.float32 if x.is_cpu else torch.bfloat16


def survey(packing: Packing) -> Survey:
    q, k, v = packing[:3]
    blocks = BlockMap(*(x[0] for x in block_map(packing.as_call())))
    count = blocks.whole.shape[-1]
    importance = _pooled_attention(packing, blocks.visited)
    key_energy = torch.stack((k.energy, v.energy)).unflatten(-1, (-1, KEY_BLOCK))[:, :, :count]
    loud_keys = _loud(key_energy).any(0)[:, None]
    loud_queries = _loud(q.energy.unflatten(-1, (-1, QUERY_BLOCK)))[..., None]
    needed = loud_keys | loud_queries
    if packing.masked:
        needed |= ~blocks.whole
    if packing.queries == packing.keys:  # real heads often attend to one adjacent token, which no mean shows
        needed |= touching_blocks(packing.grid, needed.device)
    importance.masked_fill_(needed, math.inf)

    keys, values = (x.block_means(KEY_BLOCK)[:, :count] for x in (k, v))
    variance = _variance(values, key_energy[1].mean(-1), blocks.whole.any(1) & ~loud_keys[:, 0])
    spread = log_mean_exp((q.energy * (packing.scale**2 * _share_within_blocks(k, keys))).sqrt_(), packing.keys)
    queries, score_variance = q.block_means(QUERY_BLOCK) * packing.scale, q.energy.mean(1) * packing.scale**2
    return Survey(blocks, importance, queries, keys, values, score_variance, variance, spread)


def favour_sinks(found: Survey, masses: Tensor) -> None:
    """Raise the importance of the blocks that all rows attend to, given some rows' true `masses`, [H, R, blocks].

    One such key is lost in its group's mean. A geometric mean finds it, and ignores what only a few rows attend to.
    """
    typical = masses.float().log().mean(1, keepdim=True).exp_()
    found.importance.add_(typical, alpha=QUERY_BLOCK // POOLED_QUERIES)


def _pooled_attention(packing: Packing, visited: Tensor) -> Tensor:
    """Attention from small groups of queries to small groups of keys, summed over each block."""
    count, dtype = visited.shape[-1], estimating_dtype(visited)
    q = (packing.q.block_means(POOLED_QUERIES) * packing.scale).to(dtype)
    # With a block's groups far apart, the sum below runs along rows, which is much the faster way.
    k = packing.k.means.unflatten(1, (-1, KEY_BLOCK // SMALLEST_BOX))[:, :count].transpose(1, 2).flatten(1, 2).to(dtype)
    total = q.new_empty(len(q), q.shape[1] * POOLED_QUERIES // QUERY_BLOCK, count, dtype=torch.float32)
    for heads in head_chunks(q, q.shape[1] * k.shape[1]):
        s = q[heads] @ k[heads].mT
        by_block = (len(s), total.shape[1], -1, count)
        if packing.masked:
            s.view(by_block).masked_fill_(~visited.expand_as(total)[heads, :, None], torch.finfo(dtype).min)
        torch.sum(s.softmax(-1).view(by_block), 2, dtype=torch.float32, out=total[heads])
    return total


def _loud(energy: Tensor) -> Tensor:
    peaks = energy.amax(-1)
    return peaks > LOUD * peaks.median(-1, keepdim=True).values


def _variance(means: Tensor, energy: Tensor, among: Tensor) -> Tensor:
    share = among / among.sum(1, keepdim=True).clamp(min=1)
    return (share * energy).sum(1) - (share[:, None] @ means).square().sum((1, 2))


def _share_within_blocks(k: Packed, means: Tensor) -> Tensor:
    between = means.square().sum(-1).mean(-1) / k.energy.mean(-1).clamp(min=1e-30)
    return (1 - between).clamp_(min=0)[:, None]
