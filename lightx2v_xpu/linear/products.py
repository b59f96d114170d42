"""A layer's output by either product. The layer is a `Linear` or a plain `nn.Linear`."""

import torch
from torch import Tensor, nn

from lightx2v_xpu.backends.int8 import PEAK, Int8Backend, Rounded
from lightx2v_xpu.linear import plain
from lightx2v_xpu.linear.layer import Linear
from lightx2v_xpu.linear.storage import as_operand


def exact(layer: nn.Linear, x: Tensor, gelu: bool) -> Tensor:
    return layer.exact(x, gelu) if isinstance(layer, Linear) else plain.product(x, layer.weight, layer.bias, gelu)


def in_int8(layer: nn.Linear, kernel: Int8Backend, x: Rounded, gelu: bool, dtype: torch.dtype) -> Tensor:
    if isinstance(layer, Linear):
        bias = layer.whole_bias(dtype)
    else:
        bias = None if layer.bias is None else layer.bias.to(dtype)
    return kernel.multiply(x, _operand(layer, kernel, dtype), bias, gelu, dtype)


def holds_operand(layer: nn.Linear) -> bool:
    return isinstance(layer, Linear) and layer.holds_operand()


def _operand(layer: nn.Linear, kernel: Int8Backend, dtype: torch.dtype) -> Rounded:
    """Tokens far outnumber a weight's rows, so making this on each call costs little, and nothing can go stale."""
    if not isinstance(layer, Linear):
        return kernel.round(layer.weight.to(dtype))
    if layer.holds_operand():
        return as_operand(layer.stored())
    weight, gain = layer.dense(dtype)
    values, scales = kernel.round(weight, PEAK * gain)
    return Rounded(values, scales if gain == 1 else scales / gain)
