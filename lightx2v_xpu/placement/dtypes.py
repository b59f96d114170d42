"""The dtype of each of a pipeline's components."""

from typing import Any

import torch
from torch import nn

from lightx2v_xpu import families

DEFAULT_DTYPE = torch.bfloat16
"""fp16 overflows in several of these models."""
FP32_MODELS = ("AutoencoderKLWan",)
"""Their authors run them in fp32, and they are small."""


def dtype_for(model: nn.Module, dtype: torch.dtype) -> torch.dtype:
    return torch.float32 if type(model).__name__ in FP32_MODELS else dtype


def dtype_of(model: nn.Module, tensor_name: str, dtype: torch.dtype) -> torch.dtype:
    """What loading `model` in `dtype` gives one of its floating-point tensors."""
    wanted = dtype_for(model, dtype)
    if wanted == torch.bfloat16 and type(model).__module__.startswith("transformers"):
        return wanted  # There the list guards against fp16's overflow only.
    kept = set(getattr(model, "_keep_in_fp32_modules", None) or ())
    return wanted if kept.isdisjoint(tensor_name.split(".")) else torch.float32


def cast(pipe: Any, dtype: torch.dtype) -> None:
    """Give each component the dtypes that loading it in `dtype` would. `Module.to` also rounds the fp32 parts."""
    for model in families.modules(pipe).values():
        wanted = dtype_for(model, dtype)
        if getattr(model, "dtype", wanted) == wanted or getattr(model, "hf_quantizer", None):
            continue
        for name, tensor in model.state_dict(keep_vars=True).items():
            if tensor.is_floating_point():
                tensor.data = tensor.data.to(dtype_of(model, name, dtype))
