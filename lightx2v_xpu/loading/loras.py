"""Finding LoRAs and attaching them."""

import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from lightx2v_xpu import families
from lightx2v_xpu.errors import UserError
from lightx2v_xpu.loading import sources


class Lora(NamedTuple):
    source: str | Path
    """A .safetensors file, or owner/repository/file on the Hub."""
    weight: float = 1.0
    target: str | None = None
    """"transformer" or "transformer_2", Wan 2.2's high-noise and low-noise experts. None is each one present."""


def find_loras(pipe: Any, loras: Sequence[Lora]) -> list[Lora]:
    """Check `loras` against a pipeline that may have no weights yet, and fetch their files."""
    for lora in loras:
        if not isinstance(lora, Lora):
            raise UserError(f"loras must hold Lora objects, as in loras=[Lora('style.safetensors')]; got {lora!r}")
        if not hasattr(pipe, "load_lora_weights"):
            raise UserError(f"diffusers cannot load a LoRA into {type(pipe).__name__}.")
        if not math.isfinite(lora.weight):
            raise UserError(f"The weight of the LoRA {lora.source} must be a number; got {lora.weight}.")
        if lora.target not in (None, *families.denoisers(pipe)):
            raise UserError(f"The LoRA {lora.source} is for {lora.target}, which this model does not have.")
    return [lora._replace(source=sources.weights_file(lora.source)) for lora in loras]


def add_loras(pipe: Any, loras: Sequence[Lora]) -> None:
    """Attach them unmerged, which suits quantised weights and rounds no small update away."""
    for target, model in families.denoisers(pipe).items():
        mine = {f"lora_{number}": lora for number, lora in enumerate(loras) if lora.target in (None, target)}
        for name, lora in mine.items():
            expert = {"load_into_transformer_2": True} if target == "transformer_2" else {}
            with sources.loading(f"the LoRA {lora.source}"):
                file = Path(lora.source)
                pipe.load_lora_weights(str(file.parent), weight_name=file.name, adapter_name=name, **expert)
            if name not in getattr(model, "peft_config", {}):
                raise UserError(f"The LoRA {lora.source} has no weights for this model.")
        if mine:
            model.set_adapters(list(mine), [lora.weight for lora in mine.values()])
