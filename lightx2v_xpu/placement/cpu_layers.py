"""Keep a model's linear and convolution layers off PyTorch's slow paths on the CPU.

`linear.Linear` widens the 16-bit dtypes that the processor would emulate, and convolutions do the same here. torch
also passes over oneDNN for most convolutions of a single clip, which slows a decode by more than half.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from lightx2v_xpu import linear
from lightx2v_xpu.integration.hooks import Hook, attach
from lightx2v_xpu.linear.plain import working_dtype


class OneDnn(Hook):
    method = "_conv_forward"

    def around(self, layer: Any, inner: Callable[..., Tensor], /, x: Tensor, weight: Tensor, bias: Any) -> Tensor:
        if not x.is_cpu or x.dtype != weight.dtype or x.ndim != weight.ndim or x.dtype == torch.float64:
            return inner(x, weight, bias)
        dtype, geometry = working_dtype(x.dtype, x.device), (layer.padding, layer.stride, layer.dilation, layer.groups)
        bias = None if bias is None else bias.to(dtype)
        return torch.mkldnn_convolution(x.to(dtype), weight.to(dtype), bias, *geometry).to(x.dtype)


def tune(model: nn.Module) -> None:
    for layer in model.modules():
        if type(layer) is nn.Linear:
            linear.adopt(layer)
        elif isinstance(layer, nn.Conv2d | nn.Conv3d) and _suits_onednn(layer):
            attach(layer, OneDnn())


def _suits_onednn(layer: nn.Conv2d | nn.Conv3d) -> bool:
    return torch.backends.mkldnn.is_available() and layer.padding_mode == "zeros" and isinstance(layer.padding, tuple)
