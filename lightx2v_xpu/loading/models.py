"""A pipeline's components, from a folder, the Hub or single files."""

import inspect
import json
import logging
from pathlib import Path
from typing import Any

import torch

from lightx2v_xpu import families
from lightx2v_xpu.errors import UserError
from lightx2v_xpu.loading import sources
from lightx2v_xpu.loading.defaults_file import read_defaults
from lightx2v_xpu.loading.folders import load_component
from lightx2v_xpu.loading.int8 import int8_config, quantise
from lightx2v_xpu.placement import devices
from lightx2v_xpu.placement.dtypes import dtype_for

log = logging.getLogger(__name__)

TRANSFORMER_SHARE = 0.7
"""Of the host's free memory. Past this, a text encoder is unlikely to fit beside it."""


def outline(model: str) -> Any:
    """The pipeline from its configuration alone: a weightless transformer and VAE, a scheduler, no encoders."""
    index_file = sources.model_file(model, "model_index.json")
    import diffusers
    from accelerate import init_empty_weights

    def part(name: str) -> Any:
        entry = index.get(name)
        if not isinstance(entry, list):
            return entry
        if entry[1] is None or not name.startswith(("transformer", "vae", "scheduler")):
            return None
        file = sources.model_file(model, f"{name}/{'scheduler_config' if name == 'scheduler' else 'config'}.json")
        with init_empty_weights():
            return getattr(diffusers, entry[1]).from_config(json.loads(file.read_bytes()))

    with sources.loading(model):
        index = json.loads(index_file.read_bytes())
        pipeline_class = getattr(diffusers, index["_class_name"])
        if not set(families.KEYWORDS["frames"]) & set(inspect.signature(pipeline_class.__call__).parameters):
            raise UserError(f"{model} is a {pipeline_class.__name__}, which does not make video from a prompt.")
        arguments = inspect.signature(pipeline_class).parameters
        sketch = pipeline_class(
            **{name: part(name) for name, each in arguments.items() if name in index or each.default is each.empty}
        )
    if not families.denoisers(sketch):
        raise UserError(f"{model} has no transformer.")
    defaults = read_defaults(Path(model), sketch, index)
    sketch.register_to_config(_name_or_path=model, **{families.DEFAULTS_KEY: defaults})
    return sketch


def warn_if_too_large(sketch: Any, dtype: torch.dtype) -> None:
    """Not a refusal: weights stored in `dtype` stay mapped from their files, and then they need not fit."""
    needed = sum(each.num_parameters() for each in families.denoisers(sketch).values()) * dtype.itemsize
    if needed > (free := devices.host_memory()) * TRANSFORMER_SHARE:
        log.warning(
            "The transformer alone takes %.0f GB of the host's free %.0f GB. If loading is killed, use --int8 or GGUF.",
            needed / devices.GB,
            free / devices.GB,
        )


def load(model: str, sketch: Any, dtype: torch.dtype, files: list[str | Path], int8: bool) -> Any:
    from diffusers import PipelineQuantizationConfig
    from diffusers.pipelines.pipeline_loading_utils import simple_get_class_obj

    denoisers = families.denoisers(sketch)
    if files and len(files) != len(denoisers):
        raise UserError(f"{model} has {len(denoisers)} transformer(s), so it needs as many files; got {len(files)}.")
    schemes = {name: int8_config(each) for name, each in denoisers.items() if int8}
    options = {
        name: _load_single_file(
            sources.weights_file(file), model, name, type(denoisers[name]), dtype, schemes.get(name)
        )
        for name, file in zip(denoisers, files, strict=False)
    }
    if int8 and not files:  # Quantised as they are read, so the 16-bit weights are never all in memory.
        options["quantization_config"] = PipelineQuantizationConfig(quant_mapping=schemes)
    with sources.loading(model):
        folder = Path(model if Path(model).is_dir() else type(sketch).download(model, **options))
        for name, entry in json.loads((folder / "model_index.json").read_bytes()).items():
            if name in sketch.components and name not in options and entry[1] and not (int8 and name in denoisers):
                model_class = simple_get_class_obj(*entry)
                if issubclass(model_class, torch.nn.Module):
                    options[name] = load_component(folder / name, model_class, dtype_for(getattr(sketch, name), dtype))
        pipe = type(sketch).from_pretrained(folder, dtype=dtype, **options)
    pipe.register_to_config(_name_or_path=model, **{families.DEFAULTS_KEY: families.own_defaults(sketch)})
    return pipe


def _load_single_file(file: Path, model: str, name: str, model_class: Any, dtype: torch.dtype, int8: Any) -> Any:
    from diffusers import GGUFQuantizationConfig
    from safetensors import safe_open

    with sources.loading(f"{file} as the {name} of {model}"):
        if file.suffix == ".gguf":
            if int8:
                raise UserError(f"{file.name} is quantised already; leave --int8 out.")
            scheme = GGUFQuantizationConfig(compute_dtype=dtype)
        else:
            scheme = int8
            with safe_open(file, "pt") as tensors:
                # diffusers would drop the scales with a warning, and generate noise.
                if any(key.endswith(("scale_weight", "weight_scale")) for key in tensors.keys()):  # noqa: SIM118
                    raise UserError(f"{file.name} holds scaled fp8 or int8 weights. Use the bf16 or the GGUF file.")
        loaded = model_class.from_single_file(
            str(file), config=model, subfolder=name, dtype=dtype, quantization_config=scheme
        )
    if int8:  # diffusers takes a single file to be quantised already.
        quantise(loaded, int8)
    return loaded
