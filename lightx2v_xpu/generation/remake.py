"""From a record back to what made its video. The record may be a stranger's, so nothing here is fetched."""

import os
from dataclasses import fields
from pathlib import Path, PureWindowsPath
from typing import Any

from PIL import Image

from lightx2v_xpu.errors import UserError
from lightx2v_xpu.generation.inputs import digest, read_image
from lightx2v_xpu.generation.recipes import RECIPES
from lightx2v_xpu.generation.records import Record
from lightx2v_xpu.generation.settings import IMAGES, Settings

SUPERSEDED = {
    "recipe": ("steps", "guidance", "scheduler", "shift", "sigmas"),
    "sigmas": ("steps", "shift"),
    "steps": ("sigmas",),
    "shift": ("sigmas",),
}
"""What the record says of these no longer holds once that setting is changed."""


def settings_from(record: Record, folder: str | Path = ".", **overrides: Any) -> Settings:
    """The settings of `record`, with `overrides` in their place. Images that have moved are looked for in `folder`."""
    kept = {each.name: record[each.name] for each in fields(Settings) if record.get(each.name) is not None}
    for name, value in overrides.items():
        if (list(value) if isinstance(value, tuple) else value) != record.get(name):
            kept = {key: each for key, each in kept.items() if key not in SUPERSEDED.get(name, ())}
    for name in IMAGES:
        if kept.pop(name, False) and name not in overrides:
            kept[name] = _image(record, name, Path(folder))
    chosen = kept | overrides
    if "prompt" not in chosen:
        raise UserError(
            "The record has no prompt: the .json file that keeps it is gone, or no longer matches the video. "
            "Give the prompt, or name the .json file itself."
        )
    recipe = RECIPES.get(str(chosen.get("recipe")))
    guidance = chosen.get("guidance", recipe and recipe.settings["guidance"])
    if "negative_prompt" not in overrides and guidance in (0, 1, [1, 1], (1, 1)):  # where it has no effect
        chosen.pop("negative_prompt", None)
    return Settings(**chosen)


def locate(name: str, path: str | None, folder: Path) -> Path | None:
    """A file or folder that a record names: where it was, or in `folder`, or in the current one.

    A path that starts with two slashes is passed over, since Windows would log in to the host that it names.
    """
    name = PureWindowsPath(name).name
    places = [folder / name, Path(name)] if name.strip(".") else []
    if path and not PureWindowsPath(path).drive.startswith("\\\\"):
        places.insert(0, Path(os.path.expanduser(path)))  # noqa: PTH111 (pathlib's raises for an unknown user)
    return next(filter(os.path.exists, places), None)


def _image(record: Record, name: str, folder: Path) -> Image.Image:
    path = record.get("paths", {}).get(name)
    file = path and locate(path, path, folder)
    if file and file.is_file() and digest(image := read_image(file)) == record["digests"][name]:
        return image
    problem = (
        f"{path!r}, which has {'changed' if file else 'gone'}" if path else "an image that its record does not name"
    )
    raise UserError(f"The video was made from {problem}. Give it with --{name.replace('_', '-')}.")
