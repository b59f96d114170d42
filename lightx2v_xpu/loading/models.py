"""A pipeline's components, from a folder, the Hub or single files."""

import inspect
import json
import logging
import re
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import nn

from lightx2v_xpu import assets, families
from lightx2v_xpu.errors import UserError
from lightx2v_xpu.loading import components, folders, names, sources, wan
from lightx2v_xpu.loading.checkpoint import Checkpoint
from lightx2v_xpu.loading.defaults_file import read_defaults
from lightx2v_xpu.loading.files import Files, Source
from lightx2v_xpu.placement import devices
from lightx2v_xpu.placement.dtypes import dtype_for

log = logging.getLogger(__name__)

TRANSFORMER_SHARE = 0.7
"""Of the host's free memory. Past this, a text encoder is unlikely to fit beside it."""
OUTLINED = ("transformer", "vae", "scheduler", "connectors")


class Origins(NamedTuple):
    """Where each of a pipeline's components will come from."""

    files: dict[str, Source]
    model: str
    from_model: list[str]


def outline(model: str | None, files: Files | None = None) -> Any:
    """The pipeline with no weights, from `model`'s configuration or else, for Wan, from the shapes in `files`.

    It has a transformer, a VAE, a scheduler, and the encoders that have files. Files on this machine are checked.
    """
    files = files or Files()
    if model is None and not files.transformers:
        raise UserError("Name a model with --model, or a Wan transformer's file with --transformer.")
    if model is None and wan.is_bundled(files.open(files.transformers[0])):
        model = str(assets.MODEL)
    sketch, origins = _recognised(files) if model is None else _configured(model, files)
    for name, source in origins.files.items():
        if getattr(sketch, name, None) is None:
            raise UserError(f"This model takes no {name.replace('_', ' ')}; leave {names.option(name)} out.")
        if Path(source).expanduser().is_file():
            _matched(files.open(source), name, sketch)
    sketch._xpu_origins = origins
    return sketch


def _recognised(files: Files) -> tuple[Any, Origins]:
    first, count = files.transformers[0], len(files.transformers)
    if count > 2:
        raise UserError(f"Wan has one transformer or two; got {count} files.")
    if count == 1 and re.search("high.?noise", Path(first).name, re.IGNORECASE):
        raise UserError(f"{first} is one of Wan 2.2's two experts. Give the low-noise one as a second --transformer.")
    within = {name: first for name in names.PREFIXES if names.holds(files.open(first).weights, name)}
    given = dict(zip(("transformer", "transformer_2"), files.transformers, strict=False)) | files.others
    opened = {name: files.open(source) for name, source in (within | given).items()}
    with sources.loading(f"{first} and its other files"):
        sketch, model, from_model = wan.outline(opened)
    sketch.register_to_config(_name_or_path=Path(first).name)
    used = {name: source for name, source in within.items() if getattr(sketch, name, None) is not None}
    return sketch, Origins(used | given, model, from_model)


def _configured(model: str, files: Files) -> tuple[Any, Origins]:
    index_file = sources.model_file(model, "model_index.json")
    import diffusers

    def part(name: str) -> Any:
        entry = index.get(name)
        if not isinstance(entry, list):
            return entry
        if entry[1] is None or not (name.startswith(OUTLINED) or name in files.others):
            return None
        file = sources.model_file(model, f"{name}/{'scheduler_config' if name == 'scheduler' else 'config'}.json")
        part_class, config = _class_of(entry), json.loads(file.read_bytes())
        if name == "scheduler":
            return part_class.from_config(config)
        is_diffusers = issubclass(part_class, diffusers.ConfigMixin)
        return components.weightless(part_class, config if is_diffusers else part_class.config_class.from_dict(config))

    with sources.loading(model):
        index = json.loads(index_file.read_bytes())
        pipeline_class = getattr(diffusers, index["_class_name"])
        if not set(families.KEYWORDS["frames"]) & set(inspect.signature(pipeline_class.__call__).parameters):
            raise UserError(f"{model} is a {pipeline_class.__name__}, which does not make video from a prompt.")
        arguments = inspect.signature(pipeline_class).parameters
        sketch = pipeline_class(
            **{name: part(name) for name, each in arguments.items() if name in index or each.default is each.empty}
        )
    if not (denoisers := families.denoisers(sketch)):
        raise UserError(f"{model} has no transformer.")
    if (count := len(files.transformers)) not in (0, len(denoisers)):
        raise UserError(f"{model} has {len(denoisers)} transformer(s), so it needs as many files; got {count}.")
    defaults = read_defaults(Path(model), sketch, index)
    sketch.register_to_config(_name_or_path=model, **{families.DEFAULTS_KEY: defaults})
    given = dict(zip(denoisers, files.transformers, strict=False)) | files.others
    present = [name for name in arguments if isinstance(index.get(name), list) and index[name][1]]
    return sketch, Origins(given, model, [name for name in present if name not in given])


def _class_of(entry: list[str]) -> Any:
    from diffusers.pipelines.pipeline_loading_utils import simple_get_class_obj

    return simple_get_class_obj(*entry)


def _matched(file: Checkpoint, name: str, sketch: Any) -> components.Weights:
    return components.matched(file, name.removesuffix("_2"), getattr(sketch, name))


def load(sketch: Any, files: Files, dtype: torch.dtype, int8: bool = False) -> Any:
    """The pipeline that `outline` sketched. `int8` stores the blocks' 16-bit weights in 8 bits."""
    from lightx2v_xpu.integration.int8 import mark

    origins, denoisers = sketch._xpu_origins, families.denoisers(sketch)
    if not (int8 or files.transformers):
        _warn_if_too_large(sketch, dtype)
    weights = {name: _matched(files.open(source), name, sketch) for name, source in origins.files.items()}
    parts = dict(sketch.components)

    def blank(name: str) -> Any:
        return components.weightless(type(parts[name]), parts[name].config)

    if origins.from_model:
        folder = _fetch(sketch, origins)
        index = json.loads((folder / "model_index.json").read_bytes())
    for name in sorted(origins.from_model, key=denoisers.__contains__):  # The long work comes last.
        with sources.loading(str(folder / name)):
            part_class = _class_of(index[name])
            if int8 and name in denoisers:
                parts[name] = blank(name)
                folders.fill_in_int8(folder / name, parts[name], dtype)
            elif issubclass(part_class, nn.Module):
                parts[name] = folders.load_model(folder / name, part_class, dtype_for(parts[name], dtype))
            else:
                parts[name] = folders.load_other(folder / name, part_class)
    for name, source in origins.files.items():
        with sources.loading(str(source)):
            parts[name] = blank(name)
            components.fill(parts[name], weights[name], dtype, int8 and name in denoisers)
    for name in denoisers if int8 else ():
        mark(parts[name])

    arguments = {**sketch.config, **parts}
    taken = inspect.signature(type(sketch)).parameters
    pipe = type(sketch)(**{key: value for key, value in arguments.items() if key in taken})
    defaults = {families.DEFAULTS_KEY: families.own_defaults(sketch)}
    pipe.register_to_config(_name_or_path=sketch.name_or_path, **defaults)
    return pipe


def _fetch(sketch: Any, origins: Origins) -> Path:
    folder = Path(origins.model) if Path(origins.model).is_dir() else _download(sketch, origins)
    # The libraries would take the path of a missing folder for a name on the Hub.
    if absent := [name for name in origins.from_model if not (folder / name).is_dir()]:
        raise UserError(f"{folder} is incomplete: it has no {sources.some(absent)}.")
    return folder


def _download(sketch: Any, origins: Origins) -> Path:
    """Only the components that have no file."""
    try:
        sources.model_file(origins.model, "model_index.json")
    except UserError as error:  # `outline` has read it already, unless Wan was recognised.
        options = " and ".join(names.option(name) for name in origins.from_model if name in names.PREFIXES)
        advice = f"Give {options}" if options else "Give a text encoder's file that holds its tokenizer"
        raise UserError(
            f"The {', '.join(origins.from_model)} of {origins.model} cannot be had. {advice}, or a folder as --model. "
            f"{error}"
        ) from None
    with sources.loading(origins.model):
        skipped = dict.fromkeys(sketch.components.keys() - origins.from_model)
        return Path(type(sketch).download(origins.model, **skipped))


def load_vae(model: str | None, file: Source | None, dtype: torch.dtype) -> Any:
    """A VAE alone: `model`'s, or that in `file`. With no model, the file must be Wan's."""
    files = Files.find(vae=file)
    if model is None:
        if file is None:
            raise UserError("Name a model with --model, or a Wan VAE's file with --vae.")
        vae = wan.vae(files.open(file))
    else:
        sketch = outline(model, files)
        vae = sketch.vae
    if file is None:
        folder = _fetch(sketch, sketch._xpu_origins._replace(from_model=["vae"]))
        return folders.load_model(folder / "vae", type(vae), dtype_for(vae, dtype))
    components.fill(vae, components.matched(files.open(file), "vae", vae), dtype)
    return vae


def _warn_if_too_large(sketch: Any, dtype: torch.dtype) -> None:
    """Not a refusal: weights stored in `dtype` stay mapped from their files, and then they need not fit."""
    needed = sum(each.num_parameters() for each in families.denoisers(sketch).values()) * dtype.itemsize
    if needed > (free := devices.host_memory()) * TRANSFORMER_SHARE:
        log.warning(
            "The transformer alone takes %.0f GB of the host's free %.0f GB. If loading is killed, use --int8, or an "
            "fp8 or GGUF file.",
            needed / devices.GB,
            free / devices.GB,
        )
