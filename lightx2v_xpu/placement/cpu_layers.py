"""Keep a model's linear and convolution layers off PyTorch's slow paths on the CPU.

Without instructions for a 16-bit dtype, torch multiplies in it eight times slower than in fp32. It sums in fp32
either way, so widening the operands for the product gives the same result, and the weights stay half the size.
torch also passes over oneDNN for most convolutions of a single clip, which slows a decode by more than half.
"""

from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

EMULATED = (torch.float16,) if torch.cpu._is_avx512_bf16_supported() else (torch.float16, torch.bfloat16)


class WideningLinear(nn.Linear):
    def forward(self, input: Tensor) -> Tensor:
        # A quantised weight is a tensor subclass, with a product of its own.
        if not (input.is_cpu and input.dtype in EMULATED and type(self.weight) is nn.Parameter):
            return super().forward(input)
        return F.linear(*_widen(input, self.weight, self.bias)).to(input.dtype)


def tune(model: nn.Module) -> None:
    for layer in model.modules():
        if type(layer) is nn.Linear:
            layer.__class__ = WideningLinear
        elif isinstance(layer, nn.Conv2d | nn.Conv3d) and _suits_onednn(layer):
            vars(layer)["_conv_forward"] = partial(_convolve, layer)


def _suits_onednn(layer: nn.Conv2d | nn.Conv3d) -> bool:
    return torch.backends.mkldnn.is_available() and layer.padding_mode == "zeros" and isinstance(layer.padding, tuple)


def _convolve(layer: Any, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    if not x.is_cpu or x.dtype != weight.dtype or x.ndim != weight.ndim or x.dtype == torch.float64:
        return type(layer)._conv_forward(layer, x, weight, bias)
    wide, weight, bias = _widen(x, weight, bias)
    geometry = layer.padding, layer.stride, layer.dilation, layer.groups
    return torch.mkldnn_convolution(wide, weight, bias, *geometry).to(x.dtype)


def _widen(*tensors: Tensor | None) -> list[Any]:
    return [x.float() if x is not None and x.dtype in EMULATED else x for x in tensors]
