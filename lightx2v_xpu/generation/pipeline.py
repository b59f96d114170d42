"""`load_pipeline`: check everything that can be checked from the configuration, then load and place."""

import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch

from lightx2v_xpu import families
from lightx2v_xpu.errors import UserError
from lightx2v_xpu.generation.settings import Settings, resolve
from lightx2v_xpu.loading.loras import Lora, add_loras, find_loras
from lightx2v_xpu.loading.models import load, outline, warn_if_too_large
from lightx2v_xpu.placement import devices, dtypes
from lightx2v_xpu.placement.place import check_options, place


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
    check_options(dtype, plan, max_memory)
    device = devices.pick_device(device)
    dtype = dtype or dtypes.DEFAULT_DTYPE
    model = str(Path(model).expanduser()) if str(model).startswith("~") else str(model)

    def adjust(pipe: Any) -> None:
        if shift is not None:
            set_shift(pipe, shift)
        if step_cache is not None:
            add_step_cache(pipe, step_cache)

    sketch = outline(model)
    adjust(sketch)
    sizes = [resolve(sketch, each).size for each in ([settings] if isinstance(settings, Settings) else settings)]
    loras = find_loras(sketch, loras)
    files = [transformer] if isinstance(transformer, str | Path) else list(transformer)

    if not (int8 or files):
        warn_if_too_large(sketch, dtype)
    pipe = load(model, sketch, dtype, files, int8)
    add_loras(pipe, loras)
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
    return place(
        pipe, device, dtype=dtype, plan=plan, max_memory=max_memory, tile_vae=tile_vae, size=size, compile=compile
    )


def origin_of(pipe: Any) -> dict[str, Any]:
    """What was loaded, for a video's metadata. It names files but not the folders that they were in."""
    return dict(getattr(pipe, "_xpu_origin", {"model": type(pipe).__name__}))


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


def set_shift(pipe: Any, shift: float) -> None:
    """How far the schedule leans towards the noisy steps. Distilled models name the value they need."""
    config = pipe.scheduler.config
    key = next((key for key in ("flow_shift", "shift") if key in config), None)
    if key is None or config.get("use_dynamic_shifting"):
        raise UserError(f"This model's scheduler ({type(pipe.scheduler).__name__}) has no fixed shift to set.")
    if not 0 < shift < math.inf:
        raise UserError(f"The shift must be above 0; got {shift}.")
    pipe.scheduler = type(pipe.scheduler).from_config(config, **{key: shift})
