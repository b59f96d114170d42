"""Opening a safetensors or GGUF file. Its tensors stay mapped, so only the header is read."""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from torch import Tensor

from lightx2v_xpu.errors import UserError
from lightx2v_xpu.linear import Stored
from lightx2v_xpu.loading import forms, names, sources, tokenizer

CUT_OFF = "is cut off or damaged. Download it again"
OTHER_FILES = {
    (b"PK\x03\x04", b"\x80"): "seems to be a pickled checkpoint, which could run code. Use a safetensors file",
    (b"version https://git-lfs",): "is a Git LFS pointer, not the weights. Run `git lfs pull`",
    (b"<", b"\n<"): "seems to be a web page, not the weights. Download the file itself",
    (b"GGUF",): "seems to be a GGUF file, where safetensors is needed",
}


class Checkpoint(NamedTuple):
    path: Path
    weights: dict[str, Stored]
    tokenizer: Callable[[], Any] | None = None
    """Builds the one that the file holds."""


def read(path: Path) -> Checkpoint:
    with sources.loading(str(path)):
        if _start(path).startswith(b"GGUF"):
            return _read_gguf(path)
        tensors, header = read_safetensors(path)
        vocabulary = [tensors.pop(name) for name in list(tensors) if names.bare(name) == "spiece_model"]
        build = partial(tokenizer.from_sentencepiece, vocabulary[0]) if vocabulary else None
        return Checkpoint(path, forms.from_safetensors(tensors, header), build)


def read_safetensors(path: Path) -> tuple[dict[str, Tensor], dict[str, str]]:
    """The tensors, and the text in the header."""
    from safetensors import SafetensorError, safe_open

    try:
        with safe_open(path, "pt") as file:
            return {name: file.get_tensor(name) for name in file.offset_keys()}, file.metadata() or {}
    except SafetensorError as error:
        start = _start(path)
        if start[8:9] == b"{" or len(start) <= 8:
            raise UserError(f"{path} {CUT_OFF} ({sources.first_line(error)}).") from None
        known = (words for starts, words in OTHER_FILES.items() if start.startswith(starts))
        raise UserError(f"{path} {next(known, 'is neither a safetensors nor a GGUF file')}.") from None


def _read_gguf(path: Path) -> Checkpoint:
    from gguf import GGUFReader

    try:
        reader = GGUFReader(path, "c")
    except (ValueError, IndexError) as error:
        raise UserError(f"{path} {CUT_OFF} ({sources.first_line(error)}).") from None
    build = partial(tokenizer.from_gguf, reader.fields) if "tokenizer.ggml.scores" in reader.fields else None
    return Checkpoint(path, {tensor.name: forms.from_gguf(tensor) for tensor in reader.tensors}, build)


def _start(path: Path) -> bytes:
    with path.open("rb") as file:
        return file.read(32)
