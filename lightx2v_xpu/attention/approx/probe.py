"""A few rows against every key, through the same kernel as the rest."""

import math

import numpy as np
import torch
from torch import Tensor

from lightx2v_xpu.attention.approx.parts import lse_of, rows_of, share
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
GOLDEN = (math.sqrt(5) - 1) / 2


@constant
def scattered(count: int, length: int, device: torch.device) -> Tensor:
    """One place in each of `count` equal stretches, in no step with any grid. The same on every call."""
    i = np.arange(count)
    return torch.from_numpy(((i + (i * i * GOLDEN + 0.5) % 1) * length / count).astype(np.int64)).to(device)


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


def attend_rows(backend: Backend, call: Call, rows: Tensor) -> Result:
    """Rows `[R, H]` of a call of one sample, with the output in fp32."""
    count, heads = rows.shape
    tiles = heads * count_blocks(count, QUERY_BLOCK)
    splits = max(BUSY_TILES["cpu" if call.q.is_cpu else "gpu"] // tiles, 1)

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
    whole = parts._replace(lse=lse_of(parts).logcumsumexp(0)[-1:])
    return whole._replace(out=(parts.out * share(parts, whole)[..., None]).sum(0, keepdim=True))


@constant
def _key_ranges(keys: int, splits: int, unmasked: bool, device: torch.device) -> tuple[Tensor, Tensor]:
    blocks = count_blocks(keys, KEY_BLOCK)
    index = torch.arange(splits * count_blocks(blocks, splits), device="cpu").view(splits, 1, 1, -1)
    counts = torch.stack((((index < keys // KEY_BLOCK) & unmasked).sum(-1), (index < blocks).sum(-1)), dim=-1)
    return index.to(device, torch.int32), counts.to(device, torch.int32)
