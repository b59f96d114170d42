"""What a pipeline was loaded from, and how it ran, for a video's record."""

from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import lightx2v_xpu
from lightx2v_xpu import families
from lightx2v_xpu.generation.records import Record, portable
from lightx2v_xpu.loading.files import Files
from lightx2v_xpu.loading.loras import Lora
from lightx2v_xpu.loading.sources import weights_file
from lightx2v_xpu.placement.place import placement_of


def origin_of(pipe: Any) -> Record:
    """What was loaded. Files are named without their folders, which are under "paths" alone."""
    return dict(getattr(pipe, "_xpu_origin", {"model": type(pipe).__name__}))


def describe_origin(model: str | None, files: Files, loras: Sequence[Lora], **options: Any) -> Record:
    """With no `model`, its transformer's file gives the name."""
    folder = Path(model).resolve() if model and Path(model).is_dir() else None
    paths = {
        "model": folder and portable(folder),
        "transformer": [portable(weights_file(file)) for file in files.transformers],
        **{slot: portable(weights_file(file)) for slot, file in files.others.items()},
        "loras": [portable(lora.source) for lora in loras],
    }
    origin = {
        "model": folder.name if folder else model or Path(files.transformers[0]).name,
        **{slot if slot == "transformer" else f"{slot}_file": name for slot, name in files.names().items()},
        "loras": [lora._replace(source=Path(lora.source).name, weight=float(lora.weight))._asdict() for lora in loras],
        **options,
        "paths": {slot: found for slot, found in paths.items() if found},
    }
    return {key: value for key, value in origin.items() if value}


def describe_machine(pipe: Any) -> Record:
    placement = placement_of(pipe)
    return {
        "vae": type(pipe.vae).__name__,
        "dtype": families.dtype_name(pipe),
        "device": placement and str(placement.device),
        "placement": placement and placement.summary,
        "version": lightx2v_xpu.__version__,
    }


def describe_acceleration(pipe: Any, earlier: dict[str, int]) -> Record:
    """How the steps ran, with the attention calls that each back end has served since `earlier`."""
    from lightx2v_xpu.integration import acceleration, fusion

    now, options = lightx2v_xpu.report(pipe), acceleration.options_of(pipe)
    return {
        "preset": now.preset,
        "backend": dict(Counter(now.calls) - Counter(earlier)) or "stock",
        "tolerance": now.tolerance,
        "int8_products": options and options.int8,
        "step_cache": now.parts["steps"].details.get("limit", 0.0) if "steps" in now.parts else 0.0,
        "compile": fusion.ran_compiled(pipe),
    }
