"""`load_pipeline`: check everything that can be checked from the configuration, then load and place."""

import inspect
import json
import logging
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch

from lightx2v_xpu.errors import UserError
from lightx2v_xpu.generation import devices, families, placement, sources, weights
from lightx2v_xpu.generation.defaults_file import read_defaults
from lightx2v_xpu.generation.settings import Settings, resolve
from lightx2v_xpu.generation.weights import Lora

log = logging.getLogger(__name__)

TRANSFORMER_SHARE = 0.7
"""Of the host's free memory. Past this, a text encoder is unlikely to fit beside it."""


def load_pipeline(
    model: str | Path,
    device: str | torch.device | None = None,
    *,
    settings: Settings | Sequence[Settings] = (),
    transformer: str | Path | Sequence[str | Path] = (),
    loras: Sequence[Lora] = (),
    int8: bool = False,
    step_cache: float | None = None,
    shift: float | None = None,
    dtype: torch.dtype | None = None,
    plan: str | None = None,
    max_memory: float | None = None,
    tile_vae: bool | None = None,
    compile: bool = False,
) -> Any:
    """Load a diffusers video pipeline and `place` it. The last five arguments are `place`'s.

    Args:
        model: A folder, or a name on the Hugging Face Hub.
        settings: The videos to come. They are checked before any weights are fetched, and planned for.
        transformer: A safetensors or GGUF file to use for the model's transformer; for Wan 2.2, two.
        int8: Run the transformer's linear layers in 8 bits, which halves their memory. Slow without `compile`.
        step_cache: The threshold of diffusers' first-block cache, such as 0.1.
        shift: The scheduler's flow shift.
    """
    placement.check_options(dtype, plan, max_memory)
    device = devices.pick_device(device)
    dtype = dtype or weights.DEFAULT_DTYPE
    model = str(Path(model).expanduser()) if str(model).startswith("~") else str(model)

    def adjust(pipe: Any) -> None:
        if shift is not None:
            weights.set_shift(pipe, shift)
        if step_cache is not None:
            weights.add_step_cache(pipe, step_cache)

    sketch = outline(model)
    adjust(sketch)
    sizes = [resolve(sketch, each).size for each in ([settings] if isinstance(settings, Settings) else settings)]
    loras = weights.find_loras(sketch, loras)
    files = [transformer] if isinstance(transformer, str | Path) else list(transformer)

    if not (int8 or files):
        _warn_if_too_large(sketch, dtype)
    pipe = _load(model, sketch, dtype, files, int8)
    weights.add_loras(pipe, loras)
    adjust(pipe)
    origin = {
        "model": Path(model).resolve().name if Path(model).is_dir() else model,
        "transformer": [Path(file).name for file in files],
        "loras": [lora._replace(source=Path(lora.source).name)._asdict() for lora in loras],
        "int8": int8,
        "step_cache": step_cache,
        "shift": shift,
        "compile": compile,
    }
    pipe._xpu_origin = {key: value for key, value in origin.items() if value}
    size = sizes[0] if sizes else None
    return placement.place(
        pipe, device, dtype=dtype, plan=plan, max_memory=max_memory, tile_vae=tile_vae, size=size, compile=compile
    )


def origin_of(pipe: Any) -> dict[str, Any]:
    """What was loaded, for a video's metadata. It names files but not the folders that they were in."""
    return dict(getattr(pipe, "_xpu_origin", {"model": type(pipe).__name__}))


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


def _warn_if_too_large(sketch: Any, dtype: torch.dtype) -> None:
    """Not a refusal: weights stored in `dtype` stay mapped from their files, and then they need not fit."""
    needed = sum(each.num_parameters() for each in families.denoisers(sketch).values()) * dtype.itemsize
    if needed > (free := devices.host_memory()) * TRANSFORMER_SHARE:
        log.warning(
            "The transformer alone takes %.0f GB of the host's free %.0f GB. If loading is killed, use --int8 or GGUF.",
            needed / devices.GB,
            free / devices.GB,
        )


def _load(model: str, sketch: Any, dtype: torch.dtype, files: list[str | Path], int8: bool) -> Any:
    from diffusers import PipelineQuantizationConfig

    denoisers = families.denoisers(sketch)
    if files and len(files) != len(denoisers):
        raise UserError(f"{model} has {len(denoisers)} transformer(s), so it needs as many files; got {len(files)}.")
    schemes = {name: weights.int8_config(each) for name, each in denoisers.items() if int8}
    options = {
        name: _load_single_file(
            sources.weights_file(file), model, name, type(denoisers[name]), dtype, schemes.get(name)
        )
        for name, file in zip(denoisers, files, strict=False)
    }
    if int8 and not files:  # Quantised as they are read, so the 16-bit weights are never all in memory.
        options["quantization_config"] = PipelineQuantizationConfig(quant_mapping=schemes)
    with sources.loading(model):
        dtypes = {"default": dtype, "vae": weights.dtype_for(sketch.vae, dtype)}
        pipe = type(sketch).from_pretrained(model, dtype=dtypes, **options)
    pipe.register_to_config(**{families.DEFAULTS_KEY: families.own_defaults(sketch)})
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
        weights.quantise(loaded, int8)
    return loaded
