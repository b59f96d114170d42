"""Pairing the tensors of a file into stored weights: fp8 and int8 with their scales, and GGUF's blocks."""

import json
import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from lightx2v_xpu.linear import Stored, dequantise
from lightx2v_xpu.loading import names, rows, sources

FORMATS = {"float8_e4m3fn": torch.float8_e4m3fn, "float8_e5m2": torch.float8_e5m2, "int8_tensorwise": torch.int8}
"""By the names in ComfyUI's markers."""
SCALES = ("scale_weight", "weight_scale", "weight._scale")
"""ComfyUI's older name; its newer one and LightX2V's; quanto's."""
UNUSED = re.compile(r"(^|\.)(scaled_fp8|scale_input|input_scale|output_scale|comfy_quant)$")
"""Markers, and scales for rounding a layer's inputs to fp8, which is not done here."""
OTHER_FORMS = re.compile(r"\.(qweight|weight\._shift|weight\.absmax|weight_scale_2|weight_scale_inv|pre_quant_scale)$")
SLICE = 2**24
"""Elements that are widened at a time."""


class UnknownFormError(ValueError):
    def __init__(self, what: str) -> None:
        super().__init__(f"it is quantised in an unknown form ({what}). Use a 16-bit, fp8, int8 or GGUF file.")


@dataclass(frozen=True)
class Blocks:
    """Decodes rows of GGUF's blocks."""

    function: Callable[[Tensor, int, int], Tensor]
    elements: int
    size: int

    def __call__(self, data: Tensor) -> Tensor:
        return self.function(data.reshape(-1, self.size), self.elements, self.size).reshape(*data.shape[:-1], -1)


def from_safetensors(tensors: dict[str, Tensor], header: dict[str, str]) -> dict[str, Stored]:
    markers = dict(json.loads(header.get("_quantization_metadata", "{}")).get("layers", {}))
    for name, tensor in tensors.items():
        if name.endswith(".comfy_quant"):
            markers[name.removesuffix(".comfy_quant")] = json.loads(tensor.numpy().tobytes())
    markers = {names.bare(layer): marker for layer, marker in markers.items()}  # Only some writers keep the prefix.

    found, left = {}, {name: tensor for name, tensor in tensors.items() if not UNUSED.search(name)}
    for name in [name for name in left if name.endswith((".weight", ".weight._data"))]:
        layer = name.removesuffix("._data").removesuffix(".weight")
        scale = next((left.pop(key) for each in SCALES if (key := f"{layer}.{each}") in left), None)
        found[f"{layer}.weight"] = _paired(layer, left.pop(name), scale, markers.get(names.bare(layer)))
    if any(name.endswith("scaled_fp8") for name in tensors) and all(map(is_plain, found.values())):
        raise ValueError("it is incomplete: it is marked as scaled fp8, and has no scales.")
    if other := [name for name in left if OTHER_FORMS.search(name)]:
        raise UnknownFormError(sources.some(other))
    return found | {name: Stored(tensor) for name, tensor in left.items()}


def _paired(layer: str, data: Tensor, scale: Tensor | None, marker: Any) -> Stored:
    marker = {"format": marker} if isinstance(marker, str) else marker or {}
    options: dict[str, Any] = marker.get("params", {}) | marker
    if (form := options.get("format")) and form not in FORMATS:
        raise UnknownFormError(f"{form!a}")
    if form and data.dtype == torch.uint8:
        data = data.view(FORMATS[form])
    if not (data.is_floating_point() or data.dtype == torch.int8):
        raise UnknownFormError(f"{layer}.weight is {data.dtype}")
    if scale is None:
        if form or data.dtype == torch.int8:
            raise ValueError(f"it is incomplete: it lacks the scale of {layer}.weight.")
        return Stored(data)
    if not scale.is_floating_point() or (scale.numel() != 1 and not scale.numel() == len(scale) == len(data)):
        raise UnknownFormError(f"{layer} has {list(scale.shape)} scales for a weight of {list(data.shape)}")
    if not (scale := scale.float().reshape(-1)).isfinite().all():
        raise ValueError(f"it is damaged: the scale of {layer}.weight is not a number.")
    group: int = options.get("convrot_groupsize", 256) if options.get("convrot") else 0
    if options.get("convrot") and (group not in (4, 16, 64, 256, 1024, 4096) or data.shape[-1] % group):
        raise UnknownFormError(f"{layer} is rotated in groups of {group!a}")
    return _matrix_or_plain(Stored(data, scale, group))


def from_gguf(tensor: Any) -> Stored:
    from diffusers.quantizers.gguf.utils import dequantize_functions
    from gguf import GGML_QUANT_SIZES

    data, form = torch.from_numpy(tensor.data), tensor.tensor_type
    if form.name == "BF16":
        return Stored(data.view(torch.bfloat16))
    if data.dtype != torch.uint8:
        return Stored(data)
    if form not in dequantize_functions:
        raise UnknownFormError(f"GGUF's {form.name}")
    return _matrix_or_plain(Stored(data, decode=Blocks(dequantize_functions[form], *GGML_QUANT_SIZES[form])))


def _matrix_or_plain(stored: Stored) -> Stored:
    """Only matrices are large enough to be worth keeping in their form."""
    if stored.data.ndim == 2:
        return stored
    matrix = stored.data.flatten(1) if stored.scale is not None and stored.data.ndim > 2 else stored.data
    return Stored(dequantise(stored._replace(data=torch.atleast_2d(matrix)), torch.float32).reshape(shape(stored)))


def is_plain(stored: Stored) -> bool:
    """Whether `stored.data` holds the weight's own values."""
    return stored.scale is None and stored.decode is None


def shape(stored: Stored) -> tuple[int, ...]:
    if isinstance(blocks := stored.decode, Blocks):
        return *stored.data.shape[:-1], stored.data.shape[-1] // blocks.size * blocks.elements
    return tuple(stored.data.shape)


def select(stored: Stored, which: rows.Rows) -> Stored:
    scale = stored.scale if stored.scale is None or stored.scale.numel() == 1 else stored.scale[which]
    return stored._replace(data=stored.data[which], scale=scale)


def widen(stored: Stored, dtype: torch.dtype) -> Tensor:
    """A slice at a time: umt5's embedding alone would take 4 GB in fp32."""
    if is_plain(stored):
        return stored.data.to(dtype)
    wide = torch.empty(shape(stored), dtype=dtype)
    step = max(SLICE // wide.shape[1], 1)
    for start in range(0, len(wide), step):
        wide[start : start + step] = dequantise(select(stored, slice(start, start + step)), torch.float32)
    return wide
