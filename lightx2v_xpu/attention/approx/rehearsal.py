"""For sampled rows: what the blocks that each level would skip add to a row, in truth and by their stand-ins.

Values are projected on a few random directions, which keeps the size of an error on average. A sum's first
column is the mass, and the rest are the projected values.
"""

from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from lightx2v_xpu.attention.approx.packing import Packing, fuses
from lightx2v_xpu.attention.approx.probe import mask_rows
from lightx2v_xpu.attention.approx.replay import constant
from lightx2v_xpu.attention.approx.survey import estimating_dtype
from lightx2v_xpu.backends.contract import KEY_BLOCK, count_blocks

COLUMNS = 16
FUSED_ROWS, FUSED_BLOCKS = 64, 8
# Four warps would use Hopper's wgmma, and ptxas 12.8 miscompiles these narrow products into a read out of bounds.
FUSED_WARPS = 2
# Wider tiles would not fit the shared memory of a desktop GPU.
FUSED_HEAD_DIM = 128


class BlockSums(NamedTuple):
    true: Tensor
    """[H, R, blocks, COLUMNS]: each key block's part in each row."""
    means: Tensor
    """[H, blocks, COLUMNS]: each key block's mean."""


class LevelSums(NamedTuple):
    """In fp32."""

    exact: Tensor
    """[H, R, 1, COLUMNS]: over all blocks."""
    lost: Tensor
    """[H, R, levels, COLUMNS]: over the skipped ones."""
    guess: Tensor
    """The same, as the stand-ins have it."""


def block_sums(packing: Packing, rows: Tensor, heads: slice, lse: Tensor) -> BlockSums:
    """Of `rows` [R], whose log-sum-exp is `lse` [H, R]."""
    call = packing.call
    directions = _directions(*call.q.shape[2:], estimating_dtype(rows), rows.device)[heads]
    if fuses(rows) and call.mask is None and not call.causal and call.q.shape[3] <= FUSED_HEAD_DIM:
        return fused_block_sums(packing, rows, heads, directions, lse)
    return plain_block_sums(packing, rows, heads, directions)


def level_sums(sums: BlockSums, masses: Tensor, importance: Tensor, threshold: Tensor) -> LevelSums:
    """`masses` and `importance` are [H, R, blocks]. A level skips what is below its `threshold`, [H, levels]."""
    return (fused_level_sums if fuses(masses) else plain_level_sums)(sums, masses, importance, threshold)


def plain_block_sums(packing: Packing, rows: Tensor, heads: slice, directions: Tensor) -> BlockSums:
    call, dtype = packing.call, directions.dtype
    keys, lowest = call.k.shape[1], torch.finfo(dtype).min
    count = count_blocks(keys, KEY_BLOCK)
    k, v = (x.rows[heads, : count * KEY_BLOCK].to(dtype) for x in (packing.k, packing.v))
    sketch = v @ directions
    sketch[..., 0] = 1
    sketch = sketch.view(-1, KEY_BLOCK, COLUMNS)

    # With rows outermost, the blocks of all heads form one batch for the second product, with no copy.
    s = k.new_empty(len(rows), *k.shape[:2])
    torch.bmm(packing.q.rows[heads, rows].to(dtype) * call.scale, k.mT, out=s.transpose(0, 1))
    s[..., keys:] = lowest
    mask = mask_rows(call, rows[:, None].expand(-1, call.q.shape[2]))
    if mask is not None:
        mask = mask[0, heads].transpose(0, 1)
        s[..., :keys] = (
            s[..., :keys].where(mask, lowest) if mask.dtype == torch.bool else (s[..., :keys] + mask).clamp(min=lowest)
        )
    by_block = (s.softmax(-1).view(len(rows), -1, KEY_BLOCK).transpose(0, 1) @ sketch).unflatten(0, (-1, count))
    return BlockSums(by_block.transpose(1, 2).contiguous(), sketch.mean(1).unflatten(0, (-1, count)))


def fused_block_sums(packing: Packing, rows: Tensor, heads: slice, directions: Tensor, lse: Tensor) -> BlockSums:
    import triton

    from lightx2v_xpu.attention.approx.fused import sum_blocks

    q, k, v = (x.rows[heads] for x in (packing.q, packing.k, packing.v))
    keys, dim = packing.call.k.shape[1], k.shape[2]
    count = count_blocks(keys, KEY_BLOCK)
    sums = BlockSums(k.new_empty(len(k), len(rows), count, COLUMNS), k.new_empty(len(k), count, COLUMNS))
    with torch.accelerator.device_index(k.device.index):
        sum_blocks[count_blocks(len(rows), FUSED_ROWS), count_blocks(count, FUSED_BLOCKS), len(k)](
            q, k, v, rows, directions, lse, *sums, *lse.stride(), len(rows), q.shape[1], k.shape[1], keys,
            packing.call.scale, D=dim, BLOCK_D=max(triton.next_power_of_2(dim), 16), ROWS=FUSED_ROWS, KEYS=KEY_BLOCK,
            BLOCKS=FUSED_BLOCKS, COLUMNS=COLUMNS, num_warps=FUSED_WARPS, num_stages=2,
        )  # fmt: skip
    return sums


def plain_level_sums(sums: BlockSums, masses: Tensor, importance: Tensor, threshold: Tensor) -> LevelSums:
    true, means = sums
    skip = true.new_empty(*importance.shape[:2], threshold.shape[1], importance.shape[2])
    torch.lt(importance[:, :, None], threshold[:, None, :, None], out=skip)
    lost = (skip @ true).float()
    guess = (skip.mul_(masses[:, :, None].to(skip.dtype)).flatten(1, 2) @ means).view_as(lost)
    return LevelSums(true.sum(2, keepdim=True, dtype=torch.float32), lost, guess.float())


def fused_level_sums(sums: BlockSums, masses: Tensor, importance: Tensor, threshold: Tensor) -> LevelSums:
    import triton

    from lightx2v_xpu.attention.approx.fused import sum_levels

    (heads, rows, count), levels = masses.shape, threshold.shape[1]
    found = LevelSums(masses.new_empty(heads, rows, 1, COLUMNS), *masses.new_empty(2, heads, rows, levels, COLUMNS))
    with torch.accelerator.device_index(masses.device.index):
        sum_levels[rows, heads](
            *sums, masses.contiguous(), importance.contiguous(), threshold.contiguous(), *found, count,
            LEVELS=levels, BLOCK_L=max(triton.next_power_of_2(levels + 1), 16), BLOCKS=128, COLUMNS=COLUMNS,
        )  # fmt: skip
    return found


@constant
def _directions(heads: int, dim: int, dtype: torch.dtype, device: torch.device) -> Tensor:
    """[H, D, COLUMNS]: each channel goes, with a random sign, to one column after the first."""
    signs = torch.from_numpy(np.random.default_rng(0).choice([-1, 1], (heads, dim, 1)))
    return (signs * F.one_hot(torch.arange(dim, device="cpu") % (COLUMNS - 1) + 1, COLUMNS)).to(device, dtype)
