"""Following rows through diffusers' converters, which rename, split and reorder tensors.

A quantised weight or a LoRA cannot pass through them itself. A tensor of row numbers goes in its place, and what comes
out says which rows each layer takes.
"""

import torch
from torch import Tensor

type Rows = slice | Tensor

MARK = torch.float64
"""Exact under the converters' multiplications by 1."""
MOST = 2**24


def marks(number: int, rows: int, columns: int = 1) -> Tensor:
    """Stands for the matrix with that `number`."""
    return (number * MOST + torch.arange(rows, dtype=MARK))[:, None].expand(rows, columns)


def origin(marked: Tensor) -> tuple[int, Rows]:
    """The number of the matrix that `marked` came from, and its rows there. A slice selects them with no copy."""
    number = int(marked[0, 0]) // MOST
    rows = marked[:, 0].long() - number * MOST
    if not torch.equal(marked[:, 0], marked[:, -1]) or rows.min() < 0 or rows.max() >= MOST:
        raise ValueError("diffusers rearranges its tensors in a way that only plain weights allow.")
    return number, slice(int(rows[0]), int(rows[-1]) + 1) if (rows.diff() == 1).all() else rows
