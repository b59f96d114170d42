"""For sampled rows: what the blocks that each level would skip add to a row, in truth and by their stand-ins.

Values are taken in the few columns of V's sketch.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from lightx2v_xpu.attention.approx.fused import fuses
from lightx2v_xpu.attention.approx.mixing import SKETCH_COLUMNS, tile_width
from lightx2v_xpu.attention.approx.packing import Packing
from lightx2v_xpu.attention.approx.parts import head_chunks
from lightx2v_xpu.attention.approx.probe import mask_rows
from lightx2v_xpu.backends.contract import KEY_BLOCK, count_blocks, power_of_two

FUSED_ROWS, FUSED_BLOCKS = 64, 8
# Four warps would use Hopper's wgmma, and ptxas 12.8 miscompiles these narrow products into a read out of bounds.
FUSED_WARPS = 2


class BlockSums(NamedTuple):
    log_mass: Tensor
    """[H, R, blocks], fp32: the log-sum-exp of a row's scores in each key block."""
    values: Tensor
    """[H, R, blocks, columns]: its attention within that block."""


class Blocks(NamedTuple):
    """All are [H, R, blocks], and the values have columns besides."""

    true_mass: Tensor
    true_values: Tensor
    guessed_mass: Tensor
    guessed_values: Tensor
    """The same for all rows, so R is 1."""
    tilts: Tensor
    """How far the row's own score for the block's mean key lies above that of its query block's mean."""
    importance: Tensor


class LevelSums(NamedTuple):
    """Over the blocks that each level skips, in fp32."""

    mass: Tensor
    """[2, H, R, levels]: true, and guessed."""
    values: Tensor
    """[2, H, R, levels, columns], weighted by those masses."""
    tilt: Tensor
    """[H, R, levels], weighted by the guessed masses."""
    exact: Tensor
    """[H, R, 1, columns]: the true values over all blocks."""


def block_sums(packing: Packing, rows: Tensor) -> BlockSums:
    """Of the packed `rows` [R]."""
    shape = (len(packing.centre), len(rows), count_blocks(packing.keys, KEY_BLOCK))
    sums = BlockSums(packing.centre.new_empty(shape), packing.sketch.new_empty(*shape, SKETCH_COLUMNS))
    (fill_blocks_fused if fuses(rows) and packing.plain else fill_blocks)(sums, packing, rows)
    return sums


def level_sums(blocks: Blocks, threshold: Tensor) -> LevelSums:
    """A level skips the blocks whose importance is below its `threshold`, [H, levels]."""
    shape = (2, *blocks.importance.shape[:2], threshold.shape[1])
    sizes = (shape, (*shape, SKETCH_COLUMNS), shape[1:], (*shape[1:3], 1, SKETCH_COLUMNS))
    found = LevelSums(*map(threshold.new_empty, sizes))
    (fill_levels_fused if fuses(threshold) else fill_levels)(found, blocks, threshold)
    return found


def fill_blocks(sums: BlockSums, packing: Packing, rows: Tensor) -> None:
    dtype, count, keys = sums.values.dtype, sums.values.shape[2], packing.keys
    lowest, (all_heads, length, dim) = torch.finfo(dtype).min, packing.k.rows.shape
    masks = mask_rows(packing.as_call(), rows[:, None].expand(-1, all_heads))
    for heads in head_chunks(sums.values, max(len(rows), dim) * length):
        k, sketch = (x[heads, : count * KEY_BLOCK].to(dtype) for x in (packing.k.rows, packing.sketch))
        # With rows outermost, the blocks of all heads form one batch for the second product, with no copy.
        s = k.new_empty(len(rows), *k.shape[:2])
        torch.bmm(packing.q.rows[heads, rows].to(dtype) * packing.scale, k.mT, out=s.transpose(0, 1))
        s[..., keys:] = lowest
        if masks is not None:
            mask, real = masks[0, heads].transpose(0, 1), s[..., :keys]
            real.copy_(real.where(mask, lowest) if mask.dtype == torch.bool else (real + mask).clamp(min=lowest))
        s = s.unflatten(2, (count, KEY_BLOCK))
        top = s.amax(-1, keepdim=True)
        total = s.sub_(top).exp_().sum(-1, keepdim=True, dtype=torch.float32)
        sums.log_mass[heads] = (top + total.log())[..., 0].transpose(0, 1)
        by_block = s.flatten(1, 2).transpose(0, 1) @ sketch.reshape(-1, KEY_BLOCK, SKETCH_COLUMNS)
        sums.values[heads] = by_block.unflatten(0, (-1, count)).transpose(1, 2) / total.transpose(0, 1)


def fill_blocks_fused(sums: BlockSums, packing: Packing, rows: Tensor) -> None:
    from lightx2v_xpu.attention.approx.fused.blocks import sum_blocks

    q, k, count = packing.q.rows, packing.k.rows, sums.values.shape[2]
    heads, length, dim = k.shape
    with torch.accelerator.device_index(k.device.index):
        sum_blocks[count_blocks(len(rows), FUSED_ROWS), count_blocks(count, FUSED_BLOCKS), heads](
            q, k, packing.sketch, rows, *sums, len(rows), q.shape[1], length, packing.keys, packing.scale,
            D=dim, BLOCK_D=tile_width(dim), ROWS=FUSED_ROWS, KEYS=KEY_BLOCK, BLOCKS=FUSED_BLOCKS,
            COLUMNS=SKETCH_COLUMNS, num_warps=FUSED_WARPS, num_stages=2,
        )  # fmt: skip


def fill_levels(found: LevelSums, blocks: Blocks, threshold: Tensor) -> None:
    for heads in head_chunks(threshold, blocks.importance[0].numel() * threshold.shape[1]):
        part = Blocks(*(x[heads] for x in blocks))
        skip = threshold.new_empty(found.tilt[heads].shape + part.importance.shape[2:])
        torch.lt(part.importance[:, :, None], threshold[heads, None, :, None], out=skip)
        true = part.true_mass[..., None] * part.true_values
        found.exact[heads] = true.sum(2, keepdim=True)
        found.values[0, heads] = skip @ true
        found.values[1, heads] = skip @ (part.guessed_mass[..., None] * part.guessed_values)
        rest = skip @ torch.stack((part.true_mass, part.guessed_mass, part.guessed_mass * part.tilts), dim=-1)
        found.mass[0, heads], found.mass[1, heads], found.tilt[heads] = rest.unbind(-1)


def fill_levels_fused(found: LevelSums, blocks: Blocks, threshold: Tensor) -> None:
    from lightx2v_xpu.attention.approx.fused.blocks import sum_levels

    (heads, rows, count), levels = blocks.importance.shape, threshold.shape[1]
    with torch.accelerator.device_index(threshold.device.index):
        sum_levels[rows, heads](
            *(x.contiguous() for x in (*blocks, threshold)), *found, count, LEVELS=levels,
            BLOCK_L=max(power_of_two(levels + 1), 16), BLOCKS=64, COLUMNS=SKETCH_COLUMNS, num_warps=FUSED_WARPS,
        )  # fmt: skip
