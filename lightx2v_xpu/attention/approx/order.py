"""Fixed choices of tokens: an order in which every block, half and quarter is a compact box, and even samples."""

import math

import numpy as np
import torch
from numpy.lib.stride_tricks import sliding_window_view
from torch import Tensor

from lightx2v_xpu.attention.approx.replay import constant
from lightx2v_xpu.attention.layer_state import Grid
from lightx2v_xpu.backends.contract import KEY_BLOCK, QUERY_BLOCK, count_blocks

SMALLEST_BOX = 16
# Attention falls off faster from frame to frame than within one, so a step in time counts as longer.
STEP_LENGTHS = (1.5, 1, 1)
GOLDEN = (math.sqrt(5) - 1) / 2
# The middle of a 3 x 3 x 3 cube and the six cells that share a face with it.
FACES = np.abs(np.indices((3, 3, 3)) - 1).sum(0).flatten() <= 1


@constant
def compact_order(grid: Grid, device: torch.device) -> Tensor:
    """The raster position of each token in the new order.

    Boxes are halved along their longest side. Each cut falls on a multiple of a power of two, so blocks
    never straddle one, as they do along a Morton curve when the sides are not powers of two.
    """
    if grid[:2] == (1, 1):
        return torch.arange(grid[2], device=device)
    places = np.indices(grid).reshape(3, -1)

    def cut(tokens: np.ndarray) -> list[np.ndarray]:
        if len(tokens) <= SMALLEST_BOX:
            return [tokens]
        box = places[:, tokens]
        tokens = tokens[np.lexsort(box[np.argsort((np.ptp(box, axis=1) + 1) * STEP_LENGTHS, kind="stable")])]
        unit = max(min(1 << (len(tokens) - 1).bit_length() - 1, QUERY_BLOCK), SMALLEST_BOX)
        middle = max(round(len(tokens) / 2 / unit), 1) * unit
        return cut(tokens[:middle]) + cut(tokens[middle:])

    return torch.from_numpy(np.concatenate(cut(np.arange(places.shape[1])))).to(device)


@constant
def compact_places(grid: Grid, device: torch.device) -> Tensor:
    """The place of each token in that order."""
    return compact_order(grid, device).argsort()


@constant
def touching_blocks(grid: Grid, device: torch.device) -> Tensor:
    """[query blocks, key blocks]: whether, in that order, the key block holds a query's own token or a neighbour."""
    place = compact_places(grid, torch.device("cpu")).view(grid).numpy()
    table = np.zeros((count_blocks(place.size, QUERY_BLOCK), count_blocks(place.size, KEY_BLOCK)), dtype=bool)
    for neighbour in sliding_window_view(np.pad(place, 1, mode="edge"), grid).reshape(27, *grid)[FACES]:
        table[place // QUERY_BLOCK, neighbour // KEY_BLOCK] = True
    return torch.from_numpy(table).to(device)


@constant
def scattered(count: int, length: int, device: torch.device) -> Tensor:
    """One place in each of `count` equal stretches, in no step with any grid. The same on every call."""
    i = np.arange(count)
    return torch.from_numpy(((i + (i * i * GOLDEN + 0.5) % 1) * length / count).astype(np.int64)).to(device)
