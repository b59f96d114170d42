"""Keeps compiled files in the user's cache. A damaged or read-only cache only costs a new build."""

import hashlib
import tempfile
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import cache
from pathlib import Path

from lightx2v_xpu.backends.xe.variants import SOURCES
from lightx2v_xpu.cache import cache_folder

FORMAT = 1
# A file ends in the SHA-256 of what precedes it. Loaders of libraries ignore that; a truncated one would crash them.
DIGEST_BYTES = 32


def built(name: str, inputs: Sequence[str], build: Callable[[], bytes]) -> Path:
    """The file that `build` makes, given everything that it depends on besides the sources."""
    key = hashlib.sha256(repr((FORMAT, _sources_digest(), *inputs)).encode()).hexdigest()[:16]
    path = cache_folder() / "xe" / f"{key}-{name}"
    for kept in (path, Path(_scratch().name, path.name)):
        with suppress(OSError):
            if kept.read_bytes() == _signed(contents(kept)):
                return kept
    data = _signed(build())
    try:
        return _write(path, data)
    except OSError:
        return _write(Path(_scratch().name, path.name), data)


def contents(path: Path) -> bytes:
    return path.read_bytes()[:-DIGEST_BYTES]


def _signed(data: bytes) -> bytes:
    return data + hashlib.sha256(data).digest()


def _write(path: Path, data: bytes) -> Path:
    path.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=path.parent) as folder:
        whole = Path(folder, path.name)
        whole.write_bytes(data)
        return whole.replace(path)


@cache
def _scratch() -> tempfile.TemporaryDirectory[str]:
    return tempfile.TemporaryDirectory(ignore_cleanup_errors=True)  # Windows cannot delete a loaded library


@cache
def _sources_digest() -> str:
    files = sorted(path for path in SOURCES.iterdir() if path.is_file())
    return hashlib.sha256(b"".join(path.read_bytes() for path in files)).hexdigest()
