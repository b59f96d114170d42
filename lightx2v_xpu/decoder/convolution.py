"""Convolutions of channels-last frames, [T, H, W, C], with their weights made ready for that."""

from functools import cache
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from lightx2v_xpu.backends.triton.activation import Matrix
from lightx2v_xpu.decoder.activation import Frames, Plain, Sum, shape_of, window
from lightx2v_xpu.decoder.winograd import TRANSFORMS

type Past = dict["Causal", Tensor]
"""The last two frames that each convolution has read."""

# Nearest x2 and then three taps, as two taps on the small picture: for even outputs, then for odd ones.
PHASES = ((1, 0, 0), (0, 1, 1), (1, 1, 0), (0, 0, 1))


class Causal:
    """A convolution over each frame and the two before it, after a `norm` and SiLU if there is one."""

    def __init__(self, conv: Any, norm: Any, dtype: torch.dtype, arithmetic: Plain, winograd: bool) -> None:
        self.weight, self.bias, self.dtype, self.arithmetic = conv.weight, conv.bias.to(dtype), dtype, arithmetic
        self.gamma = None if norm is None else norm.gamma.flatten().to(dtype)
        self.transforms = TRANSFORMS if winograd else {}
        self._kernels: dict[Matrix | None, Tensor] = {}

    def __call__(self, x: Frames, past: Past) -> Frames:
        """If `x` is a sum, its residual holds its total afterwards."""
        frames, *picture = shape_of(x)
        first = self not in past
        if first:
            past[self] = self.bias.new_zeros(2, *picture)
        if (transform := self.transforms.get(frames)) and self.gamma is not None:
            pictures = self.arithmetic.spread(x, self.gamma, past[self], transform.spread)
            terms = [convolve(pictures.pop(0)[None], kernel)[0] for kernel in self._kernel(transform.taps)]
            return Sum(terms, transform.mix, self.bias)
        inputs = window(self.arithmetic.total(x), self.gamma, past[self])
        if first and frames == 1:  # The other two taps meet zeros.
            return convolve(inputs[2:], _ready(self.weight[:, :, 2].movedim(1, -1), self.dtype), self.bias)
        return convolve(inputs, self._kernel(None), self.bias)

    def _kernel(self, taps: Matrix | None) -> Tensor:
        if taps not in self._kernels:
            weight = self.weight.movedim(1, -1)
            if taps is not None:
                weight = torch.einsum("kt,othwi->kohwi", _matrix(taps, weight.device), weight.float())
            self._kernels[taps] = _ready(weight, self.dtype)
        return self._kernels[taps]


class Doubling:
    """Nearest-neighbour upsampling by two and then a 3x3 `conv`, as four 2x2 convolutions of the small picture."""

    def __init__(self, conv: Any, dtype: torch.dtype) -> None:
        phases = _matrix(PHASES, conv.weight.device).view(2, 2, 3)
        weight = torch.einsum("ayh,bxw,oihw->aboyxi", phases, phases, conv.weight.float())
        self.kernel, self.bias = _ready(weight, dtype).flatten(0, 2), conv.bias.to(dtype)

    def __call__(self, x: Tensor) -> Tensor:
        (frames, height, width, _), channels = x.shape, len(self.bias)
        y = convolve(x, self.kernel)
        frame, row, pixel, _ = y.stride()
        # Output (2h + a, 2w + b) is phase (a, b) of the window that ends at (h + a, w + b).
        shape = frames, height, 2, width, 2, channels
        phases = y.as_strided(shape, (frame, row, row + 2 * channels, pixel, pixel + channels, 1))
        return torch.add(phases, self.bias, out=y.new_empty(shape)).view(frames, 2 * height, 2 * width, channels)


def convolve(x: Tensor, kernel: Tensor, bias: Tensor | None = None) -> Tensor:
    """`kernel` is [O, t, h, w, I], or [O, h, w, I] for each frame by itself. Pictures are padded, and time is not."""
    sides, margin = kernel.ndim - 2, kernel.shape[-2] // 2
    x, weight, padding = (x if sides == 2 else x[None]).movedim(-1, 1), kernel.movedim(-1, 1), (0, margin, margin)
    if x.is_cpu and _onednn_takes(x.dtype):  # torch passes oneDNN over for small inputs, and is far slower
        y = torch.mkldnn_convolution(x, weight, bias, padding[-sides:], (1,) * sides, (1,) * sides, 1)
    else:
        y = (F.conv2d if sides == 2 else F.conv3d)(x, weight, bias, padding=padding[-sides:])
    return y.movedim(1, -1).flatten(0, -4).contiguous()


def _ready(weight: Tensor, dtype: torch.dtype) -> Tensor:
    return weight.new_empty(weight.shape, dtype=dtype).copy_(weight)


@cache
def _matrix(rows: Matrix, device: torch.device) -> Tensor:
    """Cached, since a copy to the device waits for all that is queued there."""
    return torch.tensor(rows, dtype=torch.float32, device=device)


@cache
def _onednn_takes(dtype: torch.dtype) -> bool:
    native = dtype == torch.float32 or (dtype == torch.bfloat16 and torch.cpu._is_avx512_bf16_supported())
    return torch.backends.mkldnn.is_available() and native
