"""The kernel contract in plain PyTorch, a tile of scores at a time so that memory is linear in L."""

import math
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from lightx2v_xpu.backends.contract import KEY_BLOCK, QUERY_BLOCK, BlockList, Call, Result, count_blocks

TILE_SCORES = 2**25


class Tile(NamedTuple):
    """Some rows of some query heads, against every key. The heads cover whole key-value groups."""

    heads: slice
    kv_heads: slice
    rows: slice

    def of_queries(self, x: Tensor, dtype: torch.dtype) -> Tensor:
        """Its part of a [B, Lq, Hq, ...] tensor, as [B, heads, rows, ...]."""
        return x[:, self.rows, self.heads].transpose(1, 2).to(dtype)

    def of_keys(self, x: Tensor, dtype: torch.dtype) -> Tensor:
        """Its part of a [B, Lk, Hkv, D] tensor, as [B, heads, Lk, D]."""
        part = x[:, :, self.kv_heads].transpose(1, 2).to(dtype)
        group = (self.heads.stop - self.heads.start) // part.shape[1]
        return part if group == 1 else part.repeat_interleave(group, dim=1)


def tiles(call: Call) -> Iterator[Tile]:
    batch, queries, heads, _ = call.q.shape
    keys, kv_heads = call.k.shape[1:3]
    group = heads // kv_heads
    rows = min(max(TILE_SCORES // (batch * group * keys), 1), queries)
    width = max(TILE_SCORES // (batch * group * keys * rows), 1)
    for h in range(0, kv_heads, width):
        end = min(h + width, kv_heads)
        for m in range(0, queries, rows):
            yield Tile(slice(h * group, end * group), slice(h, end), slice(m, min(m + rows, queries)))


def scores(call: Call, tile: Tile, dtype: torch.dtype) -> Tensor:
    """Scaled and masked scores, [B, heads, rows, Lk]; -inf where a key is not allowed."""
    keys = call.k.shape[1]
    s = (tile.of_queries(call.q, dtype) @ tile.of_keys(call.k, dtype).mT).mul_(call.scale)
    if call.scales is not None:
        s *= call.scales.q[:, tile.heads, tile.rows, None]
        s *= tile.of_keys(_per_key(call.scales.k, keys).mT[..., None], dtype).mT
    if call.mask is not None:
        mask = call.mask[:, tile.heads, tile.rows]
        s = s.where(mask, -math.inf) if mask.dtype == torch.bool else s.add_(mask)
    if call.causal:
        rows = torch.arange(tile.rows.start, tile.rows.stop, device=s.device)
        s.masked_fill_(torch.arange(keys, device=s.device) > rows[:, None], -math.inf)
    if call.blocks is not None:
        visits = _visits(call.blocks, tile, keys).to(dtype)
        s = (s + visits.log()).where(visits > 0, -math.inf)
    return s


def attend(call: Call, dtype: torch.dtype) -> Result:
    """The output and log-sum-exp of `call`, computed and returned in `dtype`."""
    out = call.v.new_empty(call.q.shape, dtype=dtype)
    lse = call.v.new_empty(call.q.shape[:3], dtype=dtype)
    for tile in tiles(call):
        s = scores(call, tile, dtype)
        v = tile.of_keys(call.v, dtype)
        if call.blocks is not None:
            v = v.masked_fill(s.isneginf().all(2)[..., None], 0)  # keys that no list names may hold NaN
        top = s.amax(-1, keepdim=True).clamp_(min=torch.finfo(dtype).min)
        p = s.sub_(top).exp_()
        total = p.sum(-1, keepdim=True)
        out[:, tile.rows, tile.heads] = (p @ v / total.clamp(min=1)).transpose(1, 2)
        lse[:, tile.rows, tile.heads] = (top + total.log())[..., 0].transpose(1, 2)
    return Result(out, lse)


def _per_key(per_block: Tensor, keys: int) -> Tensor:
    return per_block.repeat_interleave(KEY_BLOCK, dim=-1)[..., :keys]


def _visits(blocks: BlockList, tile: Tile, keys: int) -> Tensor:
    """How often each row's list reaches each key."""
    device = blocks.index.device
    lists = torch.arange(tile.rows.start, tile.rows.stop, device=device) // QUERY_BLOCK
    index, counts = blocks.index[:, tile.heads, lists], blocks.counts[:, tile.heads, lists]
    place = torch.arange(index.shape[-1], device=device)

    def among(entries: Tensor) -> Tensor:
        times = index.new_zeros(*index.shape[:-1], count_blocks(keys, KEY_BLOCK))
        return _per_key(times.scatter_add_(-1, (index * entries).long(), entries.int()), keys)

    whole = place < counts[..., :1]
    edge = among(~whole & (place < counts[..., 1:]))
    if blocks.key_end is not None:
        edge = edge * (torch.arange(keys, device=device) < blocks.key_end[:, None, None, None])
    return among(whole) + edge
