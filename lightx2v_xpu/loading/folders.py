"""One component from a diffusers folder, refused if any of its tensors is missing."""

import json
import logging
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch

from lightx2v_xpu.errors import UserError
from lightx2v_xpu.linear import Stored
from lightx2v_xpu.loading import checkpoint, components, sources


def load_model(folder: Path, model_class: Any, dtype: torch.dtype) -> Any:
    """transformers would fill a missing tensor with random numbers, and diffusers would leave it without data."""
    files = sorted(folder.glob("*.safetensors"))
    where = files[0] if len(files) == 1 else folder
    with sources.loading(str(where)), _without_load_reports():
        try:
            model, found = model_class.from_pretrained(
                folder, dtype=dtype, output_loading_info=True, ignore_mismatched_sizes=True
            )
        except Exception:
            for file in files:  # The libraries do not say which one is damaged.
                checkpoint.read_safetensors(file)
            raise
    if other := [name for name, *_ in found["mismatched_keys"]]:
        raise UserError(f"{where} is for another model: {sources.some(other)} do not have the sizes in config.json.")
    if missing := {*found["missing_keys"], *(name for name, tensor in model.state_dict().items() if tensor.is_meta)}:
        raise UserError(f"{where} is incomplete: it lacks {sources.some(missing)}.")
    return model


def load_other(folder: Path, part_class: Any) -> Any:
    """A scheduler, processor or tokenizer. transformers would give the last an empty vocabulary if it found none."""
    files = getattr(part_class, "vocab_files_names", {}).values()
    if files and not any((folder / name).is_file() for name in {*files, "tokenizer.json"}):
        raise UserError(f"{folder} is incomplete: it has no {' or '.join(files)}.")
    return part_class.from_pretrained(folder)


def fill_in_int8(folder: Path, model: Any, dtype: torch.dtype) -> None:
    """Round a weightless transformer's weights as they are read. One shard is open at a time."""
    files = _weight_files(folder)
    shapes = {name: Stored(each.data.to("meta")) for file in files for name, each in _read(file, model).items()}
    components.matched(checkpoint.Checkpoint(files[0] if len(files) == 1 else folder, shapes), "transformer", model)
    for file in files:
        components.fill(model, _read(file, model), dtype, int8=True)


def _weight_files(folder: Path) -> list[Path]:
    for name in ("diffusion_pytorch_model.safetensors", "diffusion_pytorch_model.bin"):
        if (index := folder / f"{name}.index.json").is_file():
            return [folder / each for each in sorted(set(json.loads(index.read_bytes())["weight_map"].values()))]
        if (folder / name).is_file():
            return [folder / name]
    raise UserError(f"{folder} is incomplete: it has no diffusion_pytorch_model.safetensors.")


def _read(file: Path, model: Any) -> components.Weights:
    if file.suffix == ".bin":
        weights = {name: Stored(each) for name, each in torch.load(file, "cpu", weights_only=True, mmap=True).items()}
    else:
        weights = checkpoint.read(file).weights
    return {name: weights[name] for name in model.state_dict() if name in weights}


@contextmanager
def _without_load_reports() -> Iterator[None]:
    """They list every missing tensor, and advise training the model."""
    loggers = [logging.getLogger(name) for name in ("transformers.modeling_utils", "diffusers.models.modeling_utils")]

    def is_error(record: logging.LogRecord) -> bool:
        return record.levelno >= logging.ERROR

    for logger in loggers:
        logger.addFilter(is_error)
    try:
        yield
    finally:
        for logger in loggers:
            logger.removeFilter(is_error)
