"""A few rows against every key, through the same kernel as the rest."""

import torch
from torch import Tensor

from lightx2v_xpu.attention.approx.parts import lse_of, rows_of
from lightx2v_xpu.attention.approx.replay import constant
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

# A GPU needs about this many query blocks at once to be busy; the keys are split to make them up.
BUSY_TILES = {"cpu": 1, "gpu": 256}


def mask_rows(call: Call, rows: Tensor) -> Tensor | None:
    """What the mask and the causal rule allow for `rows` [R, H] of one sample, as a mask [1, H, R, Lk]."""
    mask, keys = call.mask, call.k.shape[1]
    shape = (1, *rows.T.shape, keys)
    rows = unexpanded(rows).T[None, :, :, None]
    if mask is not None:
        mask = unexpanded(mask)
        mask = mask if mask.shape[2] == 1 else mask.take_along_dim(rows, dim=2)
    if call.causal:
        earlier = torch.arange(keys, device=rows.device) <= rows
        mask = earlier if mask is None else mask.where(earlier, False if mask.dtype == torch.bool else -torch.inf)
    return None if mask is None else mask.expand(shape)


def attend_rows(backend: Backend, call: Call, rows: Tensor, share: float = 1.0) -> Result:
    """Rows `[R, H]` of a call of one sample, with the output in fp32. It takes this `share` of a GPU."""
    count, heads = rows.shape
    tiles = heads * count_blocks(count, QUERY_BLOCK)
    splits = max(int(share * BUSY_TILES["cpu" if call.q.is_cpu else "gpu"] / tiles), 1)

    def repeated(x: Tensor) -> Tensor:
        return x.expand(splits, *x.shape[1:])

    mask, scales = mask_rows(call, rows), call.scales
    if scales is not None:
        scales = Scales(repeated(scales.q.gather(2, rows.T[None])).contiguous(), repeated(scales.k).contiguous())
    index, counts = _key_ranges(call.k.shape[1], splits, mask is None, call.q.device)
    shape = (splits, heads, count_blocks(count, QUERY_BLOCK), -1)
    q, k, v = map(repeated, (rows_of(call.q, rows), call.k, call.v))
    blocks = BlockList(index.expand(shape), counts.expand(shape))
    parts = backend.run(Call(q, k, v, call.scale, None if mask is None else repeated(mask), False, blocks, scales))
    weights = lse_of(parts).softmax(0).nan_to_num_(0)
    out = (parts.out * weights[..., None]).sum(0, keepdim=True)
    return Result(out, lse_of(parts).logsumexp(0, keepdim=True) if call.need_lse else None)


@constant
def _key_ranges(keys: int, splits: int, unmasked: bool, device: torch.device) -> tuple[Tensor, Tensor]:
    blocks = count_blocks(keys, KEY_BLOCK)
    index = torch.arange(splits * count_blocks(blocks, splits), device="cpu").view(splits, 1, 1, -1)
    counts = torch.stack((((index < keys // KEY_BLOCK) & unmasked).sum(-1), (index < blocks).sum(-1)), dim=-1)
    return index.to(device, torch.int32), counts.to(device, torch.int32)
