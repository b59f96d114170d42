"""Fixed random mixtures of channels: a rotation for Q and K, and a projection for V."""

from functools import reduce

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from lightx2v_xpu.attention.approx.replay import constant
from lightx2v_xpu.backends.contract import power_of_two

SKETCH_COLUMNS = 16


@constant
def rotation(dim: int, device: torch.device) -> Tensor:
    """[D, D]: random signs, then a Hadamard transform of each group of channels, with entries of 1 and -1.

    It spreads a large channel over the rest, which would otherwise share a few of int8's steps.
    """
    mixed = mixed_channels(dim)
    hadamard = reduce(np.kron, [np.array([[1, 1], [1, -1]])] * (mixed.bit_length() - 1))
    groups = torch.from_numpy(np.kron(np.eye(dim // mixed, dtype=np.int8), hadamard)).to(device)
    return (signs(dim, device)[:, None] * groups).bfloat16()


@constant
def projection(dim: int, device: torch.device) -> Tensor:
    """[D, SKETCH_COLUMNS]: each column sums adjacent channels with random signs, which keeps a length on average."""
    column = torch.arange(dim, device=device) // (tile_width(dim) // SKETCH_COLUMNS)
    return signs(dim, device)[:, None] * F.one_hot(column, SKETCH_COLUMNS)


def tile_width(dim: int) -> int:
    return max(power_of_two(dim), SKETCH_COLUMNS)


@constant
def signs(dim: int, device: torch.device) -> Tensor:
    return torch.from_numpy(np.random.default_rng(0).choice([-1, 1], dim)).to(device, torch.float32)


def mixed_channels(dim: int) -> int:
    """The largest power of two that divides `dim`."""
    return dim & -dim
