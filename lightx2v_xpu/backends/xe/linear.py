"""Launches the int8 product's two passes, csrc/xe/rounding.cl and product.cl."""

import torch
from torch import Tensor

from lightx2v_xpu.backends.contract import count_blocks, readable
from lightx2v_xpu.backends.int8 import PEAK, Int8Backend, Rounded
from lightx2v_xpu.backends.xe.engine import FLOP_PER_ELEMENT
from lightx2v_xpu.backends.xe.kernel import XeKernel
from lightx2v_xpu.backends.xe.modules import VECTOR, Product, Rounding

# A 2D block store takes rows of 64 to 2**24 bytes.
MIN_CHANNELS, MAX_CHANNELS = 32, 2**23


class XeLinear(XeKernel, Int8Backend):
    name = "xe"

    def round(self, x: Tensor, peak: float = PEAK) -> Rounded:
        rows, channels = x.shape
        x = readable(x, VECTOR.alignment)
        rounded = Rounded(x.new_empty(x.shape, dtype=torch.int8), x.new_empty(rows, dtype=torch.float32))
        arguments = x, *rounded, x.stride(0) * x.element_size(), channels, peak
        self.engine(x.device).run(Rounding(VECTOR, x.dtype), rows, FLOP_PER_ELEMENT * channels, arguments)
        return rounded

    def multiply(self, x: Rounded, w: Rounded, bias: Tensor | None, gelu: bool, dtype: torch.dtype) -> Tensor:
        (tokens, depth), channels, device = x.values.shape, len(w.values), x.values.device
        if channels > MAX_CHANNELS:
            raise ValueError(f"xe takes at most {MAX_CHANNELS} output channels; got {channels}")
        module = Product(self.family(device), dtype)
        out = x.values.new_empty(tokens, max(channels, MIN_CHANNELS), dtype=dtype)
        x_values, w_values = (readable(each.values, module.family.alignment) for each in (x, w))
        tensors = x_values, x.scales, w_values, w.scales, bias, out
        height, width = module.block
        groups = count_blocks(tokens, height) * count_blocks(channels, width)
        sizes = tokens, channels, depth, out.shape[1] * out.element_size()
        self.engine(device).run(module, groups, 2 * height * width * depth, (*tensors, *sizes, gelu))
        return out[:, :channels].contiguous()
