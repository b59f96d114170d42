"""What can be done to a pipeline's weights: dtypes, 8-bit layers, LoRAs, the step cache, compilation."""

import math
from collections.abc import Sequence
from importlib.util import find_spec
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import nn

from lightx2v_xpu.errors import UserError
from lightx2v_xpu.generation import families, sources

DEFAULT_DTYPE = torch.bfloat16
"""fp16 overflows in several of these models."""
FP32_MODELS = ("AutoencoderKLWan",)
"""Their authors run them in fp32, and they are small."""


class Lora(NamedTuple):
    source: str | Path
    """A .safetensors file, or owner/repository/file on the Hub."""
    weight: float = 1.0
    target: str | None = None
    """"transformer" or "transformer_2", Wan 2.2's high-noise and low-noise experts. None is each one present."""


def dtype_for(model: nn.Module, dtype: torch.dtype) -> torch.dtype:
    return torch.float32 if type(model).__name__ in FP32_MODELS else dtype


def cast(pipe: Any, dtype: torch.dtype) -> None:
    """Give each component the dtypes that loading it in `dtype` would. `Module.to` also rounds the fp32 parts."""
    for model in families.modules(pipe).values():
        wanted = dtype_for(model, dtype)
        if getattr(model, "dtype", wanted) == wanted or getattr(model, "hf_quantizer", None):
            continue
        kept = set(getattr(model, "_keep_in_fp32_modules", None) or ())
        if wanted == torch.bfloat16 and type(model).__module__.startswith("transformers"):
            kept = set()  # There the list guards against fp16's overflow only.
        for name, tensor in model.state_dict(keep_vars=True).items():
            if tensor.is_floating_point():
                tensor.data = tensor.data.to(wanted if kept.isdisjoint(name.split(".")) else torch.float32)


def block_lists(model: nn.Module) -> dict[str, nn.ModuleList]:
    return {name: child for name, child in model.named_children() if isinstance(child, nn.ModuleList)}


def int8_config(model: nn.Module) -> Any:
    """8-bit weights and activations for the blocks' projections. Embeddings and modulation stay as they are."""
    if not find_spec("torchao"):
        raise UserError('8-bit layers need torchao. In the clone, run: pip install -e ".[int8]"')
    from diffusers import TorchAoConfig
    from torchao.quantization import Int8DynamicActivationInt8WeightConfig

    linear = [name for name, layer in model.named_modules() if isinstance(layer, nn.Linear)]
    spared = [name for name in linear if name.split(".")[0] not in block_lists(model) or "norm" in name]
    # torchao would otherwise turn on TF32 and long autotuning for the whole process.
    scheme = Int8DynamicActivationInt8WeightConfig(set_inductor_config=False, version=2)
    return TorchAoConfig(scheme, modules_to_not_convert=spared)


def quantise(model: nn.Module, config: Any) -> None:
    from torchao.quantization import quantize_

    spared = config.modules_to_not_convert
    quantize_(model, config.quant_type, lambda layer, name: isinstance(layer, nn.Linear) and name not in spared)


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


def add_step_cache(pipe: Any, threshold: float) -> None:
    """Skip a step's later blocks while the first block's output has moved by less than `threshold`."""
    from diffusers import FirstBlockCacheConfig

    if not 0 < threshold < 1:
        raise UserError(f"The step cache's threshold must be between 0 and 1, such as 0.1; got {threshold}.")
    for model in families.denoisers(pipe).values():
        try:
            model.enable_cache(FirstBlockCacheConfig(threshold=threshold))
        except (AttributeError, IndexError, ValueError):
            raise UserError(f"diffusers has no step cache for {type(model).__name__}.") from None


def compile_blocks(pipe: Any) -> None:
    for model in families.denoisers(pipe).values():
        if not model._repeated_blocks:  # Several families do not name theirs.
            model._repeated_blocks = [type(block).__name__ for each in block_lists(model).values() for block in each]
        model.compile_repeated_blocks()


def set_shift(pipe: Any, shift: float) -> None:
    """How far the schedule leans towards the noisy steps. Distilled models name the value they need."""
    config = pipe.scheduler.config
    key = next((key for key in ("flow_shift", "shift") if key in config), None)
    if key is None or config.get("use_dynamic_shifting"):
        raise UserError(f"This model's scheduler ({type(pipe.scheduler).__name__}) has no fixed shift to set.")
    if not 0 < shift < math.inf:
        raise UserError(f"The shift must be above 0; got {shift}.")
    pipe.scheduler = type(pipe.scheduler).from_config(config, **{key: shift})
