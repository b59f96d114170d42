"""The forms in which a weight is kept."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from lightx2v_xpu.backends.int8 import K_STEP, PEAK, Reference, Rounded, group_size, rotate
from lightx2v_xpu.linear.plain import working_dtype


class Stored(NamedTuple):
    """The weight `decode(data) * scale`, turned back in groups of `rotation` channels."""

    data: Tensor
    """[out, in] in int8, fp8 or any floating dtype; or whatever `decode` reads."""
    scale: Tensor | None = None
    """One number, or one for each row."""
    rotation: int = 0
    """0, or a power of 4. See `backends.int8.hadamard`."""
    decode: Callable[[Tensor], Tensor] | None = None
    """For block formats such as GGUF's. It must pickle, and work on every device."""


def quantise(weight: Tensor) -> Stored:
    """8 bits for each weight. Where the shape allows, this is the very operand of the int8 product."""
    weight, channels = weight.detach(), weight.shape[1]
    if channels % K_STEP:
        scale = (weight.float().abs().amax(1, keepdim=True) / PEAK).clamp(min=torch.finfo(torch.float32).tiny)
        return Stored((weight / scale).round().to(torch.int8), scale)
    return Stored(*Reference().round(weight), group_size(channels))


def dequantise(stored: Stored, dtype: torch.dtype) -> Tensor:
    data, scale, rotation, decode = stored
    weight = (decode(data) if decode else data).to(working_dtype(dtype, data.device), copy=scale is not None)
    if rotation:
        weight = rotate(weight, rotation)
    if scale is not None:
        weight.mul_(scale.float().reshape(-1, 1))  # In place, the product is formed in fp32 and rounded once.
    return weight.to(dtype)


def is_operand(stored: Stored) -> bool:
    data, scale, rotation, decode = stored
    return not decode and scale is not None and data.dtype == torch.int8 and rotation == group_size(data.shape[1])


def as_operand(stored: Stored) -> Rounded:
    assert stored.scale is not None
    scales = stored.scale.float().reshape(-1).expand(len(stored.data)).contiguous()
    return Rounded(_aligned(stored.data), _aligned(scales))


def _aligned(x: Tensor) -> Tensor:
    """A tensor that is mapped from a file may start anywhere."""
    return x.clone() if x.data_ptr() % 16 else x
