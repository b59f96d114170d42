"""One component from a diffusers folder, refused if any of its tensors is missing."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch

from lightx2v_xpu.errors import UserError
from lightx2v_xpu.loading import sources


def load_component(folder: Path, model_class: Any, dtype: torch.dtype) -> Any:
    """transformers would fill a missing tensor with random numbers, and diffusers would leave it without data."""
    files = sorted(folder.glob("*.safetensors"))
    where = files[0] if len(files) == 1 else folder
    with sources.loading(str(where)), _without_load_reports():
        model, found = model_class.from_pretrained(folder, dtype=dtype, output_loading_info=True)
    if missing := {*found["missing_keys"], *(name for name, tensor in model.state_dict().items() if tensor.is_meta)}:
        raise UserError(f"{where} is incomplete: it lacks {sources.some(missing)}.")
    return model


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
