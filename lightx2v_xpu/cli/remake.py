"""`generate --from`: the options that the user left out, from a video's record.

The record may be a stranger's. It chooses nothing that is written, and nothing is downloaded for it.
"""

import argparse
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from pathlib import Path
from typing import Any

from huggingface_hub import constants, try_to_load_from_cache

from lightx2v_xpu import assets, backends
from lightx2v_xpu.cli.model_options import DTYPES, FILES, LORA_TARGETS
from lightx2v_xpu.errors import UserError
from lightx2v_xpu.generation.patching import replaced
from lightx2v_xpu.generation.records import Record
from lightx2v_xpu.generation.remake import locate
from lightx2v_xpu.loading import sources
from lightx2v_xpu.placement import devices


def fill(args: argparse.Namespace, record: Record) -> AbstractContextManager[None]:
    """Complete `args`. Returns what to load the model under, which is offline unless the user named it."""
    named = args.model is not None
    with sources.loading(f"the record in {args.source}"):
        _fill_files(args, record)
        if not named:
            args.model = _model(record, args.source.parent)
        _fill_acceleration(args, record)
        _fill_machine(args, record)
    return nullcontext() if named else _offline()


@contextmanager
def _offline() -> Iterator[None]:
    try:
        with replaced(constants, "HF_HUB_OFFLINE", True):
            yield
    except UserError as error:
        if "offline" not in str(error).lower():
            raise
        raise UserError(f"--from downloads a model only if --model names it. {error}") from None


def _default(args: argparse.Namespace, **values: Any) -> None:
    for name, value in values.items():
        if getattr(args, name) is None:
            setattr(args, name, value)


def _model(record: Record, folder: Path) -> str | None:
    name, path = record["model"], record.get("paths", {}).get("model")
    if name in record.get("transformer", ()):
        return None
    if "/" in name and not path:
        if isinstance(try_to_load_from_cache(name, "model_index.json"), str):
            return str(name)
        raise UserError(f"The video was made with {name!r}, which is not here. To download it, name it with --model.")
    if found := locate(name, path, folder) or (assets.MODEL if name == assets.MODEL.name else None):
        return str(found.absolute())
    raise UserError(f"The video was made with the model {name!r}, which is not here. Give it with --model.")


def _fill_files(args: argparse.Namespace, record: Record) -> None:
    """A file that the user names is fetched now, while that is allowed."""

    def found(slot: str, names: list[str], option: str) -> list[str]:
        paths = record.get("paths", {}).get(slot) or [None] * len(names)
        files = []
        for name, path in zip(names, [paths] if isinstance(paths, str) else paths, strict=True):
            if not (file := locate(name, path, args.source.parent)):
                raise UserError(f"The video was made with {name!r}, which is not here. Give it with --{option}.")
            files.append(str(file.absolute()))
        return files

    given = [sources.weights_file(file) for file in args.transformer]
    args.transformer = given or found("transformer", record.get("transformer", []), "transformer")
    for slot in FILES:
        if file := getattr(args, slot):
            setattr(args, slot, sources.weights_file(file))
        elif name := record.get(f"{slot}_file"):
            setattr(args, slot, *found(slot, [name], slot.replace("_", "-")))
    if any(getattr(args, option) for option in LORA_TARGETS):
        for option in LORA_TARGETS:
            setattr(args, option, [(sources.weights_file(file), weight) for file, weight in getattr(args, option)])
        return
    loras = record.get("loras", [])
    options = {target: option for option, target in LORA_TARGETS.items()}
    for lora, file in zip(loras, found("loras", [lora["source"] for lora in loras], "lora"), strict=True):
        option = options[lora["target"]]
        setattr(args, option, [*getattr(args, option), (file, float(lora["weight"]))])


def _fill_acceleration(args: argparse.Namespace, record: Record) -> None:
    asked_for_int8 = args.int8
    _default(args, int8=bool(record.get("int8")), dtype=record.get("dtype") if record.get("dtype") in DTYPES else None)
    if args.preset is None:  # A preset that the user names replaces all of these.
        args.preset = record.get("preset")
        args.int8_products = None if asked_for_int8 else record.get("int8_products")
        _default(args, tolerance=record.get("tolerance"), step_cache=record.get("step_cache"))
        if args.preset is None:
            args.made_by = "stock" if record.get("backend") == "stock" and not args.tolerance else "enable_xpu_sdp"


def _fill_machine(args: argparse.Namespace, record: Record) -> None:
    """What suited the device is repeated on that kind of device alone."""
    try:
        device = devices.pick_device(args.device or record.get("device"))
    except UserError:
        return
    placement = record.get("placement") or ""
    if not placement.startswith(f"{devices.device_name(device)},"):
        return
    _default(args, device=str(device), compile=bool(record.get("compile")), tile_vae=record.get("tiled"))
    served = list(record["backend"]) if isinstance(record.get("backend"), dict) else []
    if len(served) == 1 and args.dtype == record["dtype"] and not backends.get(served[0]).missing(device):
        _default(args, backend=served[0])
