"""The file in which a model's folder states its own defaults."""

import json
from pathlib import Path
from typing import Any

from lightx2v_xpu import families
from lightx2v_xpu.errors import UserError
from lightx2v_xpu.loading import sources

NAME = "generation_defaults.json"
FORMAT = 1
RESERVED = {"prompt", "image", "generator", "output_type"}
"""Arguments that `generate` gives itself."""


def read_defaults(folder: Path, pipe: Any, index: dict[str, Any]) -> dict[str, Any]:
    """The arguments for `pipe` that `folder` states, and the frame rate, which not every pipeline takes.

    With no file, they are those that `save_pretrained` has put in the model's `index`.
    """
    file = folder / NAME
    if not file.is_file():
        return _checked(index.get(families.DEFAULTS_KEY) or {}, pipe, folder / "model_index.json")
    with sources.loading(str(file)):
        stated = dict(json.loads(file.read_bytes()))
    if stated.pop("format", None) != FORMAT:
        raise UserError(f'{file} must have "format": {FORMAT}, the one that this version reads.')
    return _checked(stated, pipe, file)


def _checked(stated: dict[str, Any], pipe: Any, file: Path) -> dict[str, Any]:
    if unknown := sorted(stated.keys() - {"fps", *(families.parameters(pipe).keys() - RESERVED)}):
        usual = [families.keyword(pipe, setting) for setting in families.KEYWORDS if setting != "fps"]
        raise UserError(
            f"{file} cannot set {', '.join(unknown)} for {type(pipe).__name__}. "
            f"The usual names are {', '.join(filter(None, usual))} and fps."
        )
    try:
        for setting, value in families.as_settings(stated).items():
            families.check_limits(setting, value)
    except UserError as error:
        raise UserError(f"{file}: {error}") from None
    return stated
