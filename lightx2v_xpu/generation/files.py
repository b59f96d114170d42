"""Writing files so that none is replaced unasked, and none is left half-written."""

import contextlib
import itertools
import os
import secrets
from collections.abc import Callable
from pathlib import Path

from lightx2v_xpu.errors import UserError


def check_output(path: str | Path, overwrite: bool = False) -> None:
    """Refuse now a video file that could not be written later."""
    path = Path(path)
    try:
        if path.is_dir() or path.suffix.lower() != ".mp4":
            raise UserError(f"The output must be a file whose name ends in .mp4; got {path}.")
        if path.exists() and not overwrite:
            raise UserError(f"{path} exists. Choose another name, or pass --overwrite.")
        probe = _scratch_beside(path)
        probe.touch()
        probe.unlink()
    except OSError as error:
        raise UserError(f"Cannot write {path}: {error.strerror}.") from None


def free_name(path: str | Path) -> Path:
    """`path`, or the first of name-2, name-3, ... that is not taken."""
    path = Path(path)
    numbered = (path.with_stem(f"{path.stem}-{number}") for number in itertools.count(2))
    return next(each for each in itertools.chain([path], numbered) if not os.path.lexists(each))


def write_whole(path: Path, write: Callable[[Path], object], overwrite: bool = False) -> Path:
    """Have `write` fill a scratch file, then name it `path`, or the next free name if that is taken."""
    scratch = _scratch_beside(path)
    try:
        write(scratch)
        return scratch.replace(path if overwrite else _claim(path))
    except OSError as error:
        raise UserError(f"Cannot write {path}: {error.strerror}.") from None
    finally:
        scratch.unlink(missing_ok=True)


def _scratch_beside(path: Path) -> Path:
    return path.with_name(f".{secrets.token_hex(8)}.part")


def _claim(path: Path) -> Path:
    """Create a free name exclusively, since another run may be after the same one."""
    while True:
        with contextlib.suppress(FileExistsError):
            (name := free_name(path)).touch(exist_ok=False)
            return name
