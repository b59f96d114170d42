"""Keeps the twin's compiled kernels in the user's cache. A damaged or read-only cache only costs a new build."""

import hashlib
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import cache

from lightx2v_xpu.backends.xe.modules import SOURCES
from lightx2v_xpu.cache import cache_folder

# A file ends in the SHA-256 of what precedes it, since one that is cut short or half written would crash the runtime.
DIGEST_BYTES = 32


def built(name: str, inputs: Sequence[str], build: Callable[[], bytes]) -> bytes:
    """What `build` makes, given everything that it depends on besides the sources."""
    key = hashlib.sha256(repr((_sources_digest(), *inputs)).encode()).hexdigest()[:16]
    path = cache_folder() / "xe" / f"{key}-{name}"
    with suppress(OSError):
        if (kept := path.read_bytes()) == _signed(kept[:-DIGEST_BYTES]):
            return kept[:-DIGEST_BYTES]
    data = build()
    with suppress(OSError):
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(_signed(data))
    return data


def _signed(data: bytes) -> bytes:
    return data + hashlib.sha256(data).digest()


@cache
def _sources_digest() -> str:
    files = sorted(path for path in SOURCES.iterdir() if path.suffix in (".cl", ".h"))
    return hashlib.sha256(b"".join(path.read_bytes() for path in files)).hexdigest()
