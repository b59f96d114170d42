"""The int8 product: what its kernels are given, what they owe, and the result in plain PyTorch.

A linear layer is two passes. `round` turns each group of a row's channels by an orthogonal matrix, which spreads an
outlier over its group, and rounds the row to int8 with one scale. Inputs and weights take the same pass, so the turns
cancel in `multiply`, whose epilogue applies both scales, the bias and GELU.

Index names: m token, n output channel, k input channel. Offsets are 64 bits wide.
"""

from abc import ABC, abstractmethod
from functools import cache, reduce
from typing import ClassVar, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

K_STEP, N_STEP = 64, 16
"""Input and output channels are multiples of these."""
MAX_K = 2**15
"""So a row fits in one work-group, and sums stay well inside int32."""
PEAK = 127.0
# The reference rounds a slice at a time, which keeps each thread's fp32 copies in its cache.
SLICE = 2**17


class Rounded(NamedTuple):
    """Rotated rows, as `values * scales[:, None]`. Both are contiguous, and start on 16 bytes at least."""

    values: Tensor
    """[rows, K], int8, from -128 to 127."""
    scales: Tensor
    """[rows], fp32."""


class Int8Backend(ABC):
    """Launchers for both passes. They run on the current stream, give fresh tensors, and are deterministic.

    The floating dtype is fp16 or bf16; a kernel that is offered on the CPU takes fp32 too. No dimension is empty.
    """

    name: ClassVar[str]

    @abstractmethod
    def missing(self, device: torch.device) -> str | None:
        """Why this back end cannot run on `device` and what to install, or None if it can. Cheap."""

    @abstractmethod
    def round(self, x: Tensor, peak: float = PEAK) -> Rounded:
        """Rotate `x`, [rows, K] with any strides, in fp32, and round to nearest so that each row reaches `peak`.

        A row of zeros gets zeros and a finite scale. A row that holds NaN or infinity gets a scale that is not finite.
        """

    @abstractmethod
    def multiply(self, x: Rounded, w: Rounded, bias: Tensor | None, gelu: bool, dtype: torch.dtype) -> Tensor:
        """[M, N] in `dtype`, contiguous. Sums are int32, and the epilogue is fp32.

        `bias` is [N], contiguous and in `dtype`. GELU is the tanh form.
        """

    def describe(self, device: torch.device) -> str:
        """The variant that runs on `device`."""
        return self.name


class Reference(Int8Backend):
    name = "reference"

    def missing(self, device: torch.device) -> str | None:
        return None

    def round(self, x: Tensor, peak: float = PEAK) -> Rounded:
        out = Rounded(x.new_empty(x.shape, dtype=torch.int8), x.new_empty(len(x), dtype=torch.float32))
        rows = max(SLICE * torch.get_num_threads() // x.shape[1], 1) if x.is_cpu else SLICE // 64
        for part, values, scales in zip(*(each.split(rows) for each in (x, *out)), strict=True):
            turned = rotate(part.float(), group_size(x.shape[1]))
            scales.copy_(turned.abs().amax(1) / peak)
            values.copy_(turned.div_(scales.where(scales > 0, 1)[:, None]).round_())
        return out

    def multiply(self, x: Rounded, w: Rounded, bias: Tensor | None, gelu: bool, dtype: torch.dtype) -> Tensor:
        return epilogue(x.values.float() @ w.values.float().T, x.scales, w.scales, bias, gelu).to(dtype)


def epilogue(sums: Tensor, rows: Tensor, channels: Tensor, bias: Tensor | None, gelu: bool) -> Tensor:
    out = sums.float().mul_(rows[:, None])
    out = out.mul_(channels) if bias is None else torch.addcmul(bias.float(), out, channels, out=out)
    return F.gelu(out, approximate="tanh") if gelu else out


def fits(inputs: int, outputs: int) -> bool:
    return inputs % K_STEP == 0 and outputs % N_STEP == 0 and 0 < inputs <= MAX_K and outputs > 0


def group_size(channels: int) -> int:
    """How many adjacent channels are rotated together."""
    return 256 if channels % 256 == 0 else K_STEP


@cache
def hadamard(size: int, dtype: torch.dtype, device: torch.device) -> Tensor:
    """The rotation of `size` channels, a power of 4. It is symmetric, its own inverse, and exact in every dtype.

    It is a Kronecker power of the step `y[i] = (x[0] + x[1] + x[2] + x[3]) / 2 - x[3 - i]`, as in ComfyUI's rotated
    int8 files. Sylvester's matrix would gather a row's mean into one channel, and so make an outlier of its own.
    """
    with torch.inference_mode(False):
        step = 0.5 - torch.eye(4, dtype=torch.float32, device="cpu").flip(0)
        return reduce(torch.kron, [step] * (size.bit_length() // 2)).to(device, dtype)


def rotate(x: Tensor, group: int) -> Tensor:
    if group == 256 and x.is_cpu and x.dtype == torch.float32:  # Two small steps take a third of the time.
        step = hadamard(16, x.dtype, x.device)
        return (step @ (x.reshape(-1, 16) @ step).view(-1, 16, 16)).view(x.shape)
    return (x.reshape(-1, group) @ hadamard(group, x.dtype, x.device)).view(x.shape)
