"""What lies between two convolutions: finishing the first one's sum, the norm and SiLU, and the second one's window.

Frames are [T, H, W, C]. To save memory, everything here uses up its input.
"""

import itertools
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from lightx2v_xpu.backends.triton.activation import EPSILON, Matrix, Pass, launch

# Elements of a frame, for each of a processor's threads.
CACHED = 2**17


class Sum(NamedTuple):
    """Frames that are yet to be added up, as `mix @ terms + bias + residual`."""

    terms: list[Tensor]
    mix: Matrix
    bias: Tensor
    residual: Tensor | None = None


type Frames = Tensor | Sum


def shape_of(x: Frames) -> tuple[int, ...]:
    return (len(x.mix), *x.terms[0].shape) if isinstance(x, Sum) else x.shape


def normalise(x: Tensor, gamma: Tensor) -> Tensor:
    return F.rms_norm(x, gamma.shape, gamma, EPSILON)


def window(x: Tensor, gamma: Tensor | None, past: Tensor) -> Tensor:
    """The two `past` frames, then `x`, activated if there is a `gamma`. The last two become the past."""
    frames = x.new_empty(len(x) + 2, *x.shape[1:])
    frames[:2] = past
    if gamma is None:
        frames[2:] = x
    else:
        for frame, rows in itertools.product(range(len(x)), _strips(x[0])):
            torch.ops.aten.silu.out(normalise(x[frame, rows], gamma), out=frames[2 + frame, rows])
    past.copy_(frames[-2:])
    return frames


class Plain:
    """Winograd's transforms and what lies between them, in PyTorch."""

    def total(self, x: Frames) -> Tensor:
        if not isinstance(x, Sum):
            return x
        frames = x.terms[0].new_zeros(shape_of(x)) if x.residual is None else x.residual
        self.run(Pass(frames, x.terms, x.mix, x.bias))
        x.terms.clear()
        return frames

    def spread(self, x: Frames, gamma: Tensor, past: Tensor, spread: Matrix) -> list[Tensor]:
        """`spread @ window(x, gamma, past)`. A sum's residual becomes its total."""
        if isinstance(x, Sum):
            self.run(Pass(x.residual, x.terms, x.mix, x.bias, gamma, past, spread, x.terms))
            return x.terms
        pictures = [torch.empty_like(past[0]) for _ in spread]
        self.run(Pass(x, gamma=gamma, past=past, spread=spread, window=pictures))
        return pictures

    def run(self, work: Pass) -> None:
        for rows in _strips((work.terms or work.window)[0]):
            x: Any = None if work.x is None else work.x[:, rows]
            if work.terms:
                mixed = _times(work.mix, torch.stack([term[rows] for term in work.terms])).add_(work.bias)
                x = mixed if x is None else x.add_(mixed)
            if work.window:
                pictures = _times(work.spread, window(x, work.gamma, work.past[:, rows]))
                for picture, strip in zip(work.window, pictures, strict=True):
                    picture[rows] = strip


class Fused(Plain):
    """The same, in one Triton kernel."""

    def run(self, work: Pass) -> None:
        launch(work)


def _strips(picture: Tensor) -> list[slice]:
    """On a processor, few enough rows that the temporaries stay in its cache."""
    height = len(picture)
    rows = max(CACHED * torch.get_num_threads() * height // picture.numel(), 1) if picture.is_cpu else height
    return [slice(first, first + rows) for first in range(0, height, rows)]


def _times(matrix: Matrix, frames: Tensor) -> Tensor:
    return torch.tensordot(frames.new_tensor(matrix), frames, 1)
