"""`load_pipeline`: check everything that can be checked from the configuration, then load and place."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch

from lightx2v_xpu import presets
from lightx2v_xpu.generation.origin import describe_origin
from lightx2v_xpu.generation.schedulers import shifted
from lightx2v_xpu.generation.settings import Settings, resolve
from lightx2v_xpu.loading.files import Files
from lightx2v_xpu.loading.loras import Lora, add_loras, find_loras
from lightx2v_xpu.loading.models import load, outline
from lightx2v_xpu.placement import devices, dtypes
from lightx2v_xpu.placement.place import check_options, place


def load_pipeline(
    model: str | Path | None = None,
    device: str | torch.device | None = None,
    *,
    settings: Settings | Sequence[Settings] = (),
    transformer: str | Path | Sequence[str | Path] = (),
    text_encoder: str | Path | None = None,
    vae: str | Path | None = None,
    image_encoder: str | Path | None = None,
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
        model: A folder, or a name on the Hugging Face Hub. Wan needs none if `transformer` is given.
        settings: The videos to come. They are checked before any weights are fetched, and planned for.
        transformer: A safetensors or GGUF file to use for the model's transformer; for Wan 2.2, two.
        text_encoder, vae, image_encoder: Likewise, a file in place of the model's own.
        int8: Keep the transformer's linear layers in 8 bits, and use int8 products where they pay.
        step_cache: Skip the steps whose output can be predicted within this relative error, such as 0.04.
        shift: The scheduler's flow shift.
    """
    check_options(dtype, plan, max_memory)
    options = presets.resolve(step_cache=step_cache, int8=bool(int8) or None)
    device = devices.pick_device(device)
    dtype = dtype or dtypes.DEFAULT_DTYPE
    if model is not None:
        model = str(Path(model).expanduser()) if str(model).startswith("~") else str(model)

    files = Files.find(transformer=transformer, text_encoder=text_encoder, vae=vae, image_encoder=image_encoder)
    sketch = outline(model, files)
    loras = find_loras(sketch, loras)
    if shift is not None:
        shifted(sketch.scheduler, shift)
    sketch._xpu_origin = {"loras": loras, "shift": shift}  # all that `resolve` reads of it
    sizes = [resolve(sketch, each).size for each in ([settings] if isinstance(settings, Settings) else settings)]

    pipe = load(sketch, files, dtype, int8)
    add_loras(pipe, loras)
    if shift is not None:
        pipe.scheduler = shifted(pipe.scheduler, shift)
    pipe._xpu_origin = describe_origin(model, files, loras, int8=bool(int8), shift=shift)
    _switch_on(pipe, options)
    size = sizes[0] if sizes else None
    return place(
        pipe, device, dtype=dtype, plan=plan, max_memory=max_memory, tile_vae=tile_vae, size=size, compile=compile
    )


def _switch_on(pipe: Any, options: presets.Options) -> None:
    from lightx2v_xpu.integration import int8, step_cache

    if options.int8:
        int8.enable(pipe, options)
    if options.step_cache:
        step_cache.enable(pipe, options)
