"""Checks and choices on disk: one file for each combination of operation, device, driver and software.

Nothing here raises. A cache that is damaged, read-only or locked only costs a new measurement.
"""

import hashlib
import inspect
import json
import logging
import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import cache
from importlib import import_module
from pathlib import Path
from typing import Any

import torch
from filelock import FileLock, Timeout

from lightx2v_xpu import backends
from lightx2v_xpu.cache import cache_folder
from lightx2v_xpu.choice import machine
from lightx2v_xpu.choice.operation import Operation

logger = logging.getLogger(__name__)

FORMAT = 1
# After this long, the process that holds the lock is taken to be suspended.
LONGEST_WAIT = 400.0


class Store:
    """A table of text by text."""

    def __init__(self, operation: Operation[Any, Any], device: torch.device, kernels: dict[str, str]) -> None:
        """`kernels` names the variant of each kernel that can run: installing one makes earlier choices stale."""
        self._identity = {
            "format": FORMAT,
            "hardware": machine.hardware(device),
            "versions": machine.versions(),
            "kernels": kernels,
            "code": _code_digest(Path(inspect.getfile(type(operation))).parent),
        }
        self.key = hashlib.sha256(json.dumps(self._identity, sort_keys=True).encode()).hexdigest()[:16]
        self.path = cache_folder() / "choices" / f"{device.type}-{operation.name}-{self.key}.json"
        self._lock_path = self.path.with_name(f"{device.type}.lock")

    def read(self) -> dict[str, str]:
        with suppress(OSError, ValueError, KeyError, TypeError, AttributeError, RecursionError):
            content = json.loads(self.path.read_bytes())
            if content["identity"] == self._identity:
                return {key: value for key, value in content["entries"].items() if isinstance(value, str)}
        return {}

    def add(self, key: str, value: str) -> None:
        entries = self.read()
        if entries.get(key) == value:
            return
        content = {"identity": self._identity, "entries": entries | {key: value}}
        draft = self.path.with_suffix(f".{os.getpid()}.tmp")
        try:
            self.path.parent.mkdir(parents=True, exist_ok=True)
            draft.write_text(json.dumps(content, indent=1, sort_keys=True))
            draft.replace(self.path)
        except OSError as error:
            logger.info("The choice of kernel could not be saved, and will be made again: %s", error)
            with suppress(OSError):
                draft.unlink()

    @contextmanager
    def exclusive(self) -> Iterator[None]:
        """Keep other processes from measuring meanwhile: they would spoil the timing, and might disagree."""
        lock = FileLock(self._lock_path, is_singleton=True)  # One trial may ask for another choice.
        with ExitStack() as held:
            with suppress(OSError, NotImplementedError):
                try:
                    held.enter_context(lock.acquire(timeout=1))
                except Timeout:
                    logger.warning("Waiting for another process that is choosing a kernel")
                    held.enter_context(lock.acquire(timeout=LONGEST_WAIT))
            yield


@cache
def _code_digest(folder: Path) -> str:
    """Of the kernels, their launchers and the operation's `folder`, which change within one version."""
    digest = hashlib.sha256()
    folders = (Path(backends.__path__[0]), Path(import_module("lightx2v_xpu.csrc").__path__[0]), folder)
    for path in sorted(path for each in folders for path in each.rglob("*")):
        if "__pycache__" not in path.parts:
            with suppress(OSError):
                digest.update(path.read_bytes())
    return digest.hexdigest()[:16]
