"""The `cpu` int8 product: oneDNN's, through torch, on slices that stay in the cache between the passes over them."""

import torch
from torch import Tensor

from lightx2v_xpu.backends.int8 import Reference, Rounded, epilogue

# oneDNN repacks the weight for each slice, which must be worth that.
ROWS, CHANNELS = 1024, 1536


class CpuInt8(Reference):
    name = "cpu"

    def missing(self, device: torch.device) -> str | None:
        # Elsewhere torch falls back on a plain loop.
        served = device.type == "cpu" and torch.backends.mkldnn.is_available() and torch.cpu._is_vnni_supported()
        return None if served else "it needs a processor with AVX-512 VNNI or AMX"

    def multiply(self, x: Rounded, w: Rounded, bias: Tensor | None, gelu: bool, dtype: torch.dtype) -> Tensor:
        out = x.values.new_empty(len(x.values), len(w.values), dtype=dtype)
        for n in _slices(len(w.values), CHANNELS):
            for m in _slices(len(x.values), ROWS):
                sums = torch._int_mm(x.values[m], w.values[n].T)
                out[m, n] = epilogue(sums, x.scales[m], w.scales[n], None if bias is None else bias[n], gelu)
        return out


def _slices(length: int, step: int) -> list[slice]:
    return [slice(start, start + step) for start in range(0, length, step)]
