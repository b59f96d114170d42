"""An order for a video's tokens in which every block, half block and quarter block is a compact box."""

import numpy as np
import torch
from numpy.lib.stride_tricks import sliding_window_view
from torch import Tensor

from lightx2v_xpu.attention.approx.replay import constant
from lightx2v_xpu.attention.site import Grid
from lightx2v_xpu.backends.contract import KEY_BLOCK, QUERY_BLOCK, count_blocks

SMALLEST_BOX = 16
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
        tokens = tokens[np.lexsort(box[np.argsort(np.ptp(box, axis=1), kind="stable")])]
        unit = max(min(1 << (len(tokens) - 1).bit_length() - 1, QUERY_BLOCK), SMALLEST_BOX)
        middle = max(round(len(tokens) / 2 / unit), 1) * unit
        return cut(tokens[:middle]) + cut(tokens[middle:])

    return torch.from_numpy(np.concatenate(cut(np.arange(places.shape[1])))).to(device)


@constant
def touching_blocks(grid: Grid, device: torch.device) -> Tensor:
    """[query blocks, key blocks]: whether, in that order, the key block holds a query's own token or a neighbour."""
    place = compact_order(grid, torch.device("cpu")).argsort().view(grid).numpy()
    table = np.zeros((count_blocks(place.size, QUERY_BLOCK), count_blocks(place.size, KEY_BLOCK)), dtype=bool)
    for neighbour in sliding_window_view(np.pad(place, 1, mode="edge"), grid).reshape(27, *grid)[FACES]:
        table[place // QUERY_BLOCK, neighbour // KEY_BLOCK] = True
    return torch.from_numpy(table).to(device)
