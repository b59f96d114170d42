"""Finding LoRAs, attaching them unmerged, and setting their weights."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from numbers import Real
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from lightx2v_xpu import families
from lightx2v_xpu.errors import UserError
from lightx2v_xpu.linear import adopt, dequantise
from lightx2v_xpu.loading import lora_file, sources
from lightx2v_xpu.loading.lora_file import Change
from lightx2v_xpu.loading.lora_targets import Target, locate


class Lora(NamedTuple):
    source: str | Path
    """A .safetensors file, or owner/repository/file on the Hub."""
    weight: float = 1.0
    target: str | None = None
    """"transformer" or "transformer_2", Wan 2.2's high-noise and low-noise experts. None is each one present."""


class Sum(NamedTuple):
    """A tensor outside the linear layers. It is small, so it is kept and summed afresh when a weight changes."""

    stock: Tensor
    terms: list[tuple[Tensor, Tensor]]
    """Each LoRA's difference and its weight."""


@dataclass
class Attached:
    """A pipeline's LoRAs. Its transformers hold this, so that pipelines that share them share it."""

    weights: list[Tensor] = field(default_factory=list)
    sums: dict[Target, Sum] = field(default_factory=dict)

    def write_sums(self) -> None:
        for (module, name, _), (stock, terms) in self.sums.items():
            getattr(module, name).data.copy_(sum((each * weight for each, weight in terms), stock.float()))


def find_loras(pipe: Any, loras: Sequence[Lora]) -> list[Lora]:
    """Fetch the files of `loras`, and check them against a pipeline that may have no weights yet."""
    for lora in loras:
        if not isinstance(lora, Lora):
            raise UserError(f"loras must hold Lora objects, as in loras=[Lora('style.safetensors')]; got {lora!r}")
        _check_weight(lora.weight, f"the LoRA {lora.source}")
        if lora.target not in (None, *families.denoisers(pipe)):
            raise UserError(f"The LoRA {lora.source} is for {lora.target}, which this model does not have.")
    found = [lora._replace(source=sources.weights_file(lora.source)) for lora in loras]
    for lora in found:
        _located(pipe, lora)
    return found


def _check_weight(weight: Any, owner: str) -> None:
    if not (isinstance(weight, Real) and math.isfinite(weight)):
        raise UserError(f"The weight of {owner} must be a number; got {weight!r}.")


def _located(pipe: Any, lora: Lora) -> list[tuple[Target, Change]]:
    models = [model for name, model in families.denoisers(pipe).items() if lora.target in (None, name)]
    with sources.loading(f"the LoRA {lora.source}"):
        changes = lora_file.read(path := Path(lora.source))
        return [pair for model in models for pair in locate(path, changes, pipe, model)]


def _attached(pipe: Any) -> Attached:
    return getattr(families.first_denoiser(pipe), "_xpu_loras", None) or Attached()


def add_loras(pipe: Any, loras: Sequence[Lora]) -> None:
    """Attach what `find_loras` returned, before the pipeline is placed."""
    attached = _attached(pipe)
    for lora in loras:
        with torch.inference_mode(False):  # It is filled in place later, in any mode.
            weight = torch.tensor(float(lora.weight), dtype=torch.float64, device="cpu")
        with sources.loading(f"the LoRA {lora.source}"), torch.no_grad():
            for target, change in _located(pipe, lora):
                _attach(target, change, weight, attached.sums)
        attached.weights.append(weight)
        for model in families.denoisers(pipe).values():
            model._xpu_loras = attached
    attached.write_sums()


def _attach(target: Target, change: Change, weight: Tensor, sums: dict[Target, Sum]) -> None:
    module, name, shape = target
    if isinstance(module, nn.Linear):
        if type(module.weight) is not nn.Parameter:
            raise ValueError(f"another library has quantised {change.layer}. Use --int8, or an fp8 or GGUF file.")
        layer = adopt(module)
        if change.row_norms is not None:
            difference = _difference(change, dequantise(layer.stored(), torch.float32))
            change = Change(change.layer, (), "dense", (difference.to(layer.weight.dtype),))
        tensors = change.tensors if len(change.tensors) > 1 else [change.tensors[0].reshape(shape)]
        layer.add_update("bias" if name == "bias" else change.kind, tensors, weight, change.scale)
        return
    if target not in sums:
        tensor = getattr(module, name)
        sums[target] = Sum(tensor.data, [])
        tensor.data = tensor.data.clone()
    sums[target].terms.append((_difference(change, sums[target].stock.float()), weight))


def _difference(change: Change, stock: Tensor) -> Tensor:
    wide = [each.float() for each in change.tensors]
    whole = wide[0] if len(wide) == 1 else torch.kron(*wide) if change.kind == "kronecker" else wide[0] @ wide[1]
    whole = whole.reshape(stock.shape) * change.scale
    if change.row_norms is None:
        return whole
    directions = nn.functional.normalize((stock + whole).flatten(1), dim=1)
    return (directions * change.row_norms.reshape(-1, 1)).reshape(stock.shape) - stock


def lora_weights(pipe: Any) -> list[float]:
    return [float(each) for each in _attached(pipe).weights]


def set_lora_weights(pipe: Any, weights: Sequence[float]) -> None:
    """Give each LoRA, in the order in which they were loaded, a new weight. Nothing is reloaded or recompiled."""
    from lightx2v_xpu.placement import offload

    attached = _attached(pipe)
    if len(weights) != len(attached.weights):
        raise UserError(f"This pipeline has {len(attached.weights)} LoRA(s); got {len(weights)} weight(s).")
    for weight in weights:
        _check_weight(weight, "a LoRA")
    if list(weights) != lora_weights(pipe):
        for kept, weight in zip(attached.weights, weights, strict=True):
            kept.fill_(weight)
        offload.settle(pipe)  # A block that an interrupted run left on the device would lose what is written to it.
        attached.write_sums()
