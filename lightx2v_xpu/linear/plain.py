"""The product in the input's own dtype.

Without instructions for a 16-bit dtype, torch multiplies in it on the CPU eight times slower than in fp32. It sums in
fp32 either way, so widening the operands gives the same result.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

EMULATED = (torch.float16,) if torch.cpu._is_avx512_bf16_supported() else (torch.float16, torch.bfloat16)


def working_dtype(dtype: torch.dtype, device: torch.device) -> torch.dtype:
    return torch.float32 if device.type == "cpu" and dtype in EMULATED else dtype


def product(x: Tensor, weight: Tensor, bias: Tensor | None, gelu: bool, gain: float = 1.0) -> Tensor:
    """The layer's output, for a `weight` that is `gain` times the real one."""
    dtype = working_dtype(x.dtype, x.device)
    wide, weight, bias = x.to(dtype), weight.to(dtype), None if bias is None else bias.to(dtype)
    if gain == 1:
        out = F.linear(wide, weight, bias)
    else:
        start, beta = (wide.new_zeros(()), 0) if bias is None else (bias, 1)
        out = torch.addmm(start, wide.reshape(-1, x.shape[-1]), weight.T, beta=beta, alpha=1 / gain)
        out = out.view(*x.shape[:-1], len(weight))
    out = out.to(x.dtype)
    return F.gelu(out, approximate="tanh") if gelu else out
