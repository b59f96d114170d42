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
from lightx2v_xpu.attention.approx.survey import estimating_dtype, head_chunks
from lightx2v_xpu.backends.contract import KEY_BLOCK, count_blocks, power_of_two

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


def block_sums(packing: Packing, rows: Tensor, lse: Tensor) -> BlockSums:
    """Of `rows` [R], whose log-sum-exp is `lse` [H, R]."""
    heads, length, dim = packing.k.rows.shape
    directions = _directions(heads, dim, estimating_dtype(rows), rows.device)
    count = count_blocks(packing.keys, KEY_BLOCK)
    sums = BlockSums(
        directions.new_empty(heads, len(rows), count, COLUMNS), directions.new_empty(heads, count, COLUMNS)
    )
    if fuses(rows) and not packing.masked and dim <= FUSED_HEAD_DIM:
        fill_blocks_fused(sums, packing, rows, directions, lse)
    else:
        for part in head_chunks(lse, max(len(rows), dim) * length):
            fill_blocks(sums, packing, rows, directions, part)
    return sums


def level_sums(sums: BlockSums, masses: Tensor, importance: Tensor, threshold: Tensor) -> LevelSums:
    """`masses` and `importance` are [H, R, blocks]. A level skips what is below its `threshold`, [H, levels]."""
    (heads, rows, count), levels = masses.shape, threshold.shape[1]
    found = LevelSums(masses.new_empty(heads, rows, 1, COLUMNS), *masses.new_empty(2, heads, rows, levels, COLUMNS))
    if fuses(masses):
        fill_levels_fused(found, sums, masses, importance, threshold)
    else:
        for part in head_chunks(masses, rows * levels * count):
            fill_levels(found, sums, masses, importance, threshold, part)
    return found


def fill_blocks(sums: BlockSums, packing: Packing, rows: Tensor, directions: Tensor, heads: slice) -> None:
    dtype, count = directions.dtype, sums.means.shape[1]
    keys, lowest = packing.keys, torch.finfo(dtype).min
    k, v = (x.rows[heads, : count * KEY_BLOCK].to(dtype) for x in (packing.k, packing.v))
    sketch = v @ directions[heads]
    sketch[..., 0] = 1
    sketch = sketch.view(-1, KEY_BLOCK, COLUMNS)

    # With rows outermost, the blocks of all heads form one batch for the second product, with no copy.
    s = k.new_empty(len(rows), *k.shape[:2])
    torch.bmm(packing.q.rows[heads, rows].to(dtype) * packing.scale, k.mT, out=s.transpose(0, 1))
    s[..., keys:] = lowest
    mask = mask_rows(packing.as_call(), rows[:, None].expand(-1, len(directions)))
    if mask is not None:
        mask = mask[0, heads].transpose(0, 1)
        s[..., :keys] = (
            s[..., :keys].where(mask, lowest) if mask.dtype == torch.bool else (s[..., :keys] + mask).clamp(min=lowest)
        )
    by_block = s.softmax(-1).view(len(rows), -1, KEY_BLOCK).transpose(0, 1) @ sketch
    sums.true[heads] = by_block.unflatten(0, (-1, count)).transpose(1, 2)
    sums.means[heads] = sketch.mean(1).unflatten(0, (-1, count))


def fill_blocks_fused(sums: BlockSums, packing: Packing, rows: Tensor, directions: Tensor, lse: Tensor) -> None:
    from lightx2v_xpu.attention.approx.fused import sum_blocks

    q, k, v = packing.q.rows, packing.k.rows, packing.v.rows
    heads, length, dim = k.shape
    with torch.accelerator.device_index(k.device.index):
        sum_blocks[count_blocks(len(rows), FUSED_ROWS), count_blocks(sums.means.shape[1], FUSED_BLOCKS), heads](
            q, k, v, rows, directions, lse, *sums, *lse.stride(), len(rows), q.shape[1], length, packing.keys,
            packing.scale, D=dim, BLOCK_D=max(power_of_two(dim), 16), ROWS=FUSED_ROWS, KEYS=KEY_BLOCK,
            BLOCKS=FUSED_BLOCKS, COLUMNS=COLUMNS, num_warps=FUSED_WARPS, num_stages=2,
        )  # fmt: skip


def fill_levels(
    found: LevelSums, sums: BlockSums, masses: Tensor, importance: Tensor, threshold: Tensor, heads: slice
) -> None:
    true = sums.true[heads]
    skip = true.new_empty(*true.shape[:2], threshold.shape[1], true.shape[2])
    torch.lt(importance[heads, :, None], threshold[heads, None, :, None], out=skip)
    found.exact[heads] = true.sum(2, keepdim=True, dtype=torch.float32)
    found.lost[heads] = skip @ true
    guess = skip.mul_(masses[heads, :, None].to(skip.dtype)).flatten(1, 2) @ sums.means[heads]
    found.guess[heads] = guess.unflatten(1, skip.shape[1:3])


def fill_levels_fused(found: LevelSums, sums: BlockSums, masses: Tensor, importance: Tensor, threshold: Tensor) -> None:
    from lightx2v_xpu.attention.approx.fused import sum_levels

    (heads, rows, count), levels = masses.shape, threshold.shape[1]
    with torch.accelerator.device_index(masses.device.index):
        sum_levels[rows, heads](
            *sums, masses.contiguous(), importance.contiguous(), threshold.contiguous(), *found, count,
            LEVELS=levels, BLOCK_L=max(power_of_two(levels + 1), 16), BLOCKS=128, COLUMNS=COLUMNS,
        )  # fmt: skip


@constant
def _directions(heads: int, dim: int, dtype: torch.dtype, device: torch.device) -> Tensor:
    """[H, D, COLUMNS]: each channel goes, with a random sign, to one column after the first."""
    signs = torch.from_numpy(np.random.default_rng(0).choice([-1, 1], (heads, dim, 1)))
    return (signs * F.one_hot(torch.arange(dim, device="cpu") % (COLUMNS - 1) + 1, COLUMNS)).to(device, dtype)
