"""Mask analysis: which blocks a mask leaves whole, cuts, or removes. It never waits for the device."""

import math
from collections.abc import Callable
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from lightx2v_xpu.backends.contract import KEY_BLOCK, QUERY_BLOCK, BlockList, Call, count_blocks, unexpanded

# A sort takes about twenty bytes for each entry.
SORTED_AT_ONCE = 2**22


class BlockMap(NamedTuple):
    """Bool tables that broadcast to [B, Hq, query blocks, key blocks]."""

    visited: Tensor
    """Some key of the block is allowed for some row."""
    whole: Tensor
    """Every key exists and is allowed, with nothing added, for every row."""


def block_map(call: Call) -> BlockMap:
    queries, keys, device = call.q.shape[1], call.k.shape[1], call.q.device
    if call.mask is None:
        visited = whole = torch.ones(1, 1, 1, keys, dtype=torch.bool, device=device)
    else:
        visited, whole = (x.expand(-1, -1, -1, keys) for x in _by_query_block(unexpanded(call.mask)))
    visited, whole = _key_blocks(visited).any(-1), _key_blocks(whole).all(-1)
    if call.causal:
        lead = torch.arange(0, keys, KEY_BLOCK, device=device)
        first_row = torch.arange(0, queries, QUERY_BLOCK, device=device)[:, None]
        visited = visited & (lead < first_row + QUERY_BLOCK)
        whole = whole & (lead + KEY_BLOCK - 1 <= first_row)
    return BlockMap(visited, whole)


def block_list(blocks: BlockMap, call: Call) -> BlockList:
    """The visited blocks of each row of the map: the whole ones first, each kind in ascending order."""
    batch, queries, heads, _ = call.q.shape
    ranks = (~blocks.whole).view(torch.uint8).where(blocks.visited, 2).contiguous()
    index, counts = (ranks.new_empty(*ranks.shape[:-1], n, dtype=torch.int32) for n in (ranks.shape[-1], 2))
    rows = count_blocks(SORTED_AT_ONCE, ranks.shape[-1])
    for part, places, ends in zip(*(x.flatten(0, -2).split(rows) for x in (ranks, index, counts)), strict=True):
        ranked, order = part.sort(stable=True)
        places.copy_(order)
        kinds = torch.arange(2, dtype=torch.uint8, device=part.device).repeat(len(part), 1)
        torch.searchsorted(ranked, kinds, right=True, out_int32=True, out=ends)
    shape = (batch, heads, count_blocks(queries, QUERY_BLOCK), -1)
    return BlockList(index.expand(shape), counts.expand(shape))


def _by_query_block(mask: Tensor) -> tuple[Tensor, Tensor]:
    """For each key: whether some row of a query block allows it, and whether all leave it untouched."""
    if mask.dtype != torch.bool:
        low, high = _reduce_rows(mask, Tensor.amin), _reduce_rows(mask, Tensor.amax)
        return high != -math.inf, (low == 0) & (high == 0)
    rows = mask.shape[2]
    if rows == 1:
        return mask, mask
    # A count up to QUERY_BLOCK fits a byte, and answers both questions in one pass over the mask.
    allowed = _reduce_rows(mask.view(torch.uint8), lambda x, dim: x.sum(dim, dtype=torch.uint8))
    heights = torch.arange(rows, 0, -QUERY_BLOCK, device=mask.device).clamp(max=QUERY_BLOCK).to(torch.uint8)
    return allowed > 0, allowed == heights[:, None]


def _reduce_rows(x: Tensor, reduce: Callable[[Tensor, int], Tensor]) -> Tensor:
    full, rest = divmod(x.shape[2], QUERY_BLOCK)
    body, tail = x.split([full * QUERY_BLOCK, rest], dim=2)
    parts = [reduce(body.unflatten(2, (full, QUERY_BLOCK)), 3)] if full else []
    if rest:
        parts.append(reduce(tail[:, :, None], 3))
    return torch.cat(parts, dim=2)


def _key_blocks(flags: Tensor) -> Tensor:
    return F.pad(flags, (0, -flags.shape[-1] % KEY_BLOCK)).unflatten(-1, (-1, KEY_BLOCK))
