"""A few rows against every key, through the attention kernel, with the keys split into a batch of ranges."""

from functools import lru_cache

import torch
import torch.nn.functional as F
from torch import Tensor

from lightx2v_xpu.attention.masks import BlockMap, block_list
from lightx2v_xpu.backends.contract import (
    KEY_BLOCK,
    QUERY_BLOCK,
    Backend,
    BlockList,
    Call,
    Result,
    Scales,
    count_blocks,
    unexpanded,
)
from lightx2v_xpu.backends.sparse_contract import KEPT, OPTIONAL, Packed, Sample
from lightx2v_xpu.choice.machine import workers

# A GPU's core works on this many query blocks at once.
BLOCKS_PER_CORE = 2


def by_block(backend: Backend, call: Call, packed: Packed, rows: Tensor) -> Sample:
    """The packed `rows` [R] against each key block. `call` is the caller's, whose mask holds in either order."""
    (heads, count, dim), keys = packed.v_means.shape, call.k.shape[1]
    sampled = packed.q.index_select(1, rows)
    q = sampled.as_strided((count, rows.shape[0], heads, dim), (0, dim, sampled.stride(0), 1))
    k, v = (x.as_strided((count, KEY_BLOCK, heads, dim), (KEY_BLOCK * dim, dim, x.stride(0), 1)) for x in packed[1:3])
    mask, scales = _mask_rows(call, rows), None
    if mask is not None:
        mask = F.pad(mask.expand(-1, -1, -1, keys)[0], (0, -keys % KEY_BLOCK)).unflatten(2, (count, KEY_BLOCK))
        mask = mask.permute(2, 0, 1, 3).expand(-1, heads, len(rows), -1)
    if packed.q_scales is not None and packed.k_scales is not None:
        q_scales = packed.q_scales.expand(count, -1, -1).index_select(2, rows)
        scales = Scales(q_scales, packed.k_scales.T[..., None].contiguous())
    blocks = _single_blocks(keys, heads, rows.device)
    out, lse = backend.run(Call(q, k, v, call.scale, mask_for(v, mask), False, blocks, scales))
    assert lse is not None
    return Sample(rows, out, lse)


def exact(backend: Backend, call: Call, rows: Tensor, kinds: Tensor) -> Result:
    """The caller's `rows` [H, R], over as many ranges of keys as it takes to keep the device busy."""
    (heads, count), (_, keys, _, dim) = rows.shape, call.k.shape
    q = call.q[0].gather(0, rows.T[..., None].expand(-1, -1, dim))
    mask = _mask_rows(call, rows)
    query_blocks = count_blocks(count, QUERY_BLOCK)
    blocks = _key_ranges(keys, _count_ranges(heads * query_blocks, rows.device), heads, query_blocks, rows.device)
    q, k, v = (x.expand(len(blocks.index), -1, -1, -1) for x in (q, call.k, call.v))
    part = Call(q, k, v, call.scale, None if mask is None else mask.expand(len(q), heads, count, keys), False, blocks)
    if mask is not None:  # A kernel is much faster on the blocks that the mask leaves whole for every row.
        whole = ((kinds == OPTIONAL) | (kinds == KEPT)).all(1)[None, :, None]
        ranges = torch.arange(whole.shape[3], device=q.device) // blocks.index.shape[3]
        own = ranges == torch.arange(len(q), device=q.device)[:, None, None, None]
        part = part._replace(blocks=block_list(BlockMap(own, whole), part))
    return backend.run(part)


def mask_for(v: Tensor, mask: Tensor | None) -> Tensor | None:
    """A kernel takes an additive mask in V's dtype or fp32, and packing may have changed V's."""
    if mask is None or mask.dtype in (torch.bool, torch.float32, v.dtype):
        return mask
    return unexpanded(mask).float().expand(mask.shape)


def _mask_rows(call: Call, rows: Tensor) -> Tensor | None:
    """What the mask and the causal rule allow for `rows`, [H, R] or [R], as a mask that broadcasts to [1, H, R, Lk]."""
    mask = None if call.mask is None else unexpanded(call.mask)
    if mask is not None and mask.shape[2] > 1:
        mask = mask[0, torch.arange(mask.shape[1], device=rows.device)[:, None], rows][None]
    if call.causal:
        earlier = torch.arange(call.k.shape[1], device=rows.device) <= rows.view(1, -1, rows.shape[-1], 1)
        mask = earlier if mask is None else mask.where(earlier, False if mask.dtype == torch.bool else -torch.inf)
    return mask


@lru_cache(maxsize=4)
def _single_blocks(keys: int, heads: int, device: torch.device) -> BlockList:
    """As edge blocks, since a kernel takes longer to set up its loop over whole ones than to do one."""
    ends = torch.arange(keys, 0, -KEY_BLOCK, dtype=torch.int32, device=device).clamp(max=KEY_BLOCK)
    counts = torch.stack((torch.zeros_like(ends), torch.ones_like(ends)), dim=1)
    return BlockList(
        ends.new_zeros(1).expand(len(ends), heads, 1, 1), counts[:, None, None].expand(-1, heads, 1, 2), ends
    )


@lru_cache(maxsize=8)
def _count_ranges(query_blocks: int, device: torch.device) -> int:
    return 1 if device.type == "cpu" else max(BLOCKS_PER_CORE * workers(device) // query_blocks, 1)


@lru_cache(maxsize=8)
def _key_ranges(keys: int, ranges: int, heads: int, query_blocks: int, device: torch.device) -> BlockList:
    blocks = count_blocks(keys, KEY_BLOCK)
    ranges = min(ranges, blocks)
    index = torch.arange(ranges * count_blocks(blocks, ranges), dtype=torch.int32, device=device).view(ranges, 1, 1, -1)
    counts = torch.stack(((index < keys // KEY_BLOCK).sum(3), (index < blocks).sum(3)), dim=3).int()
    return BlockList(*(x.expand(-1, heads, query_blocks, -1) for x in (index, counts)))
