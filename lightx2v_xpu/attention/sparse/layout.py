"""Where tokens go: an order in which every block is a compact box of the video, and which blocks may be skipped."""

import math
from functools import lru_cache
from typing import NamedTuple

import numpy as np
import torch
from numpy.lib.stride_tricks import sliding_window_view
from torch import Tensor

from lightx2v_xpu.attention.layer_state import Budget, Grid
from lightx2v_xpu.attention.masks import block_map
from lightx2v_xpu.backends.contract import KEY_BLOCK, QUERY_BLOCK, Call, count_blocks, unexpanded
from lightx2v_xpu.backends.sparse_contract import ABSENT, EDGE, KEPT, OPTIONAL

SAMPLED_ROWS = 64
SMALLEST_BOX = 16
# Attention falls off faster from frame to frame than within one, so a step in time counts as longer.
STEP_LENGTHS = (1.5, 1, 1)
# The middle of a 3 x 3 x 3 cube and the six cells that share a face with it.
FACES = np.abs(np.indices((3, 3, 3)) - 1).sum(0).flatten() <= 1
GOLDEN = (math.sqrt(5) - 1) / 2


class Layout(NamedTuple):
    q_order: Tensor
    """The caller's token for each place, padded to whole blocks with the last. Text keeps its places."""
    k_order: Tensor
    kinds: Tensor
    """[H, query blocks, key blocks], uint8"""
    video: slice
    sampled: Tensor
    """Places spread evenly over the video, in no step with any grid."""


def lay_out(call: Call, budget: Budget) -> Layout:
    _, queries, heads, _ = call.q.shape
    grid = budget.grid or (1, 1, queries)
    video = slice(budget.start, budget.start + math.prod(grid))
    if call.causal or (call.mask is not None and not _treats_alike(unexpanded(call.mask), video)):
        grid = (1, 1, math.prod(grid))  # A mask goes by position, and reordering it would take L x L memory.
    layout = _unmasked(grid, budget.start, queries, call.k.shape[1], call.q.device)
    kinds = layout.kinds
    if call.causal or call.mask is not None:
        visited, whole = (x[0] for x in block_map(call))
        kinds = kinds.where(whole, EDGE).where(visited, ABSENT)
    return layout._replace(kinds=kinds.expand(heads, -1, -1))


def _treats_alike(mask: Tensor, video: slice) -> bool:
    """Whether all video tokens are alike to the mask, as rows and as keys. So they are if it only pads the text."""
    mask = mask.view(torch.uint8) if mask.dtype == torch.bool else mask
    if mask.shape[2] > 1:
        if not torch.equal(*mask[:, :, video].aminmax(dim=2)):
            return False
        mask = torch.cat((mask[:, :, : video.start + 1], mask[:, :, video.stop :]), dim=2)
    return mask.shape[3] == 1 or torch.equal(*mask[..., video].aminmax(dim=3))


@lru_cache(maxsize=4)
def _unmasked(grid: Grid, start: int, queries: int, keys: int, device: torch.device) -> Layout:
    video = slice(start, start + math.prod(grid))
    order, key_order = np.arange(queries), np.arange(keys)
    # The last few boxes go first, to fill the text's last block, so that no other block straddles two.
    order[video] = start + np.roll(compact_order(grid), 0 if grid[:2] == (1, 1) else -start % QUERY_BLOCK)
    kinds = np.full((count_blocks(queries, QUERY_BLOCK), count_blocks(keys, KEY_BLOCK)), OPTIONAL, np.uint8)
    if queries == keys:
        key_order = order
        # Real heads often attend to one adjacent token, which no mean shows.
        place = order.argsort()[video].reshape(grid)
        for neighbour in sliding_window_view(np.pad(place, 1, mode="edge"), grid).reshape(27, *grid)[FACES]:
            kinds[place // QUERY_BLOCK, neighbour // KEY_BLOCK] = KEPT
        kinds[:, np.r_[: video.start, video.stop : keys] // KEY_BLOCK] = KEPT
    kinds[:, keys // KEY_BLOCK :] = EDGE
    i = np.arange(SAMPLED_ROWS)
    sampled = start + ((i + (i * i * GOLDEN + 0.5) % 1) * math.prod(grid) / SAMPLED_ROWS).astype(np.int64)
    padded = np.pad(order, (0, -queries % QUERY_BLOCK), "edge"), np.pad(key_order, (0, -keys % KEY_BLOCK), "edge")
    tables = [torch.from_numpy(x).to(device) for x in (*padded, kinds, sampled)]
    return Layout(tables[0], tables[1], tables[2], video, tables[3])


def compact_order(grid: Grid) -> np.ndarray:
    """The raster position of each token in the new order.

    Boxes are halved along their longest side. Each cut falls on a multiple of a power of two, so blocks
    never straddle one, as they do along a Morton curve when the sides are not powers of two.
    """
    if grid[:2] == (1, 1):
        return np.arange(grid[2])
    places = np.indices(grid).reshape(3, -1)

    def cut(tokens: np.ndarray) -> list[np.ndarray]:
        if len(tokens) <= SMALLEST_BOX:
            return [tokens]
        box = places[:, tokens]
        tokens = tokens[np.lexsort(box[np.argsort((np.ptp(box, axis=1) + 1) * STEP_LENGTHS, kind="stable")])]
        unit = max(min(1 << (len(tokens) - 1).bit_length() - 1, QUERY_BLOCK), SMALLEST_BOX)
        middle = max(round(len(tokens) / 2 / unit), 1) * unit
        return cut(tokens[:middle]) + cut(tokens[middle:])

    return np.concatenate(cut(np.arange(places.shape[1])))
