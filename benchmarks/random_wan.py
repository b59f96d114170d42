"""Wan 2.1's parts with random weights, kept on the host as loading does."""

from typing import Any

import torch

from lightx2v_xpu.bench import wan


def fill(
    model: Any, dtype: torch.dtype, device: torch.device, convert: wan.Converter = lambda _, weight: weight
) -> Any:
    """Draw and convert each weight on `device`, which is quick."""
    return wan.fill(model, dtype, device, lambda name, weight: convert(name, weight).to("cpu"))


def empty_transformer(size: str) -> Any:
    return wan.empty_transformer(**wan.MODELS[size])


def other_parts(small: bool, device: torch.device) -> dict[str, Any]:
    return wan.other_parts(small, device, convert=lambda _, weight: weight.to("cpu"))
