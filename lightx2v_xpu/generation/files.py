"""Writing files so that none is replaced unasked, none is left half-written, and no work is lost."""

import itertools
import os
import secrets
import stat
import tempfile
from collections.abc import Callable
from contextlib import ExitStack, suppress
from pathlib import Path

import pathvalidate

from lightx2v_xpu.errors import UserError

Write = Callable[[Path], object]

ON_WINDOWS = os.name == "nt"
WITH_RECORDS = (".mp4", ".safetensors")
OWNER_ONLY = 0o600
LONGEST_RESCUED_STEM = 100


class SavedElsewhere(UserError):
    """The file could not be written where it was wanted, and is at `path`."""

    def __init__(self, message: str, path: Path) -> None:
        super().__init__(message)
        self.path = path


def record_path(path: str | Path) -> Path:
    """Where the record of a video, or of saved latents, lies."""
    return Path(path).with_suffix(".json")


def taken(path: Path) -> Path | None:
    """`path` or its record, if either exists."""
    return next(filter(os.path.lexists, _with_record(path)), None)


def free_name(path: str | Path) -> Path:
    """`path`, or the first of name-2, name-3, ... that is not taken."""
    path = Path(path)
    numbered = (path.with_stem(f"{path.stem}-{number}") for number in itertools.count(2))
    return next(each for each in itertools.chain([path], numbered) if not taken(each))


def check_output(path: str | Path, overwrite: bool = False) -> None:
    """Refuse now a video file that could not be written later."""
    if Path(path).suffix.lower() != ".mp4":
        raise UserError(f"The output must be a file whose name ends in .mp4; got {path}.")
    check_writable(Path(path), overwrite)


def check_writable(path: Path, overwrite: bool) -> None:
    _check_name(path)
    try:
        for each in _with_record(path):
            with suppress(FileNotFoundError):  # `exists` would hide a name that is too long.
                if stat.S_ISDIR(each.lstat().st_mode):
                    raise UserError(f"{each} is a folder. Choose another name.")
                if not overwrite:
                    raise UserError(f"{each} exists. Choose another name, or pass --overwrite.")
        probe = scratch_beside(path)
        probe.touch()
        probe.unlink()
    except OSError as error:
        raise _cannot_write(path, error) from None


def keep(path: Path, write: Write, record: bytes, overwrite: bool = False) -> Path:
    """`write_whole`, or else `SavedElsewhere`: beside `path`, or in the current, home or temporary folder."""
    try:
        return write_whole(path, write, overwrite, record)
    except UserError as error:
        failure = error
    name = pathvalidate.sanitize_filename(path.stem, "_", max_len=LONGEST_RESCUED_STEM) + path.suffix
    for folder in (path.parent.absolute, Path.cwd, Path.home, tempfile.gettempdir):
        try:  # The folder that was chosen may have been private, and these are not.
            saved = write_whole(Path(folder(), name), write, record=record, mode=OWNER_ONLY)
        except (UserError, OSError, RuntimeError):
            continue
        raise SavedElsewhere(f"{failure} It is saved as {saved} instead.", saved)
    raise UserError(f"{failure} Nor is there room for it in the current, home or temporary folder.")


def write_whole(
    path: Path, write: Write, overwrite: bool = False, record: bytes | None = None, mode: int | None = None
) -> Path:
    """Have `write` fill a scratch file, then name it `path`, or the next free name if that is taken.

    `record` goes beside it. A file that is replaced hands on its permissions; others get `mode`, or the usual ones.
    """
    _check_name(path)
    writers: list[Write] = [write] if record is None else [write, lambda scratch: scratch.write_bytes(record)]
    modes = [mode] * len(writers)
    try:
        with ExitStack() as scratches, ExitStack() as undo:
            if overwrite:
                own, beside = _mode(path), _mode(record_path(path))
                modes = [own or beside, beside or own] if record else [own]
            filled = [_fill(path, *each, scratches) for each in zip(writers, modes, strict=True)]
            names = (_with_record(path) if overwrite else _claim(path, undo))[: len(filled)]
            if overwrite and record and names[1].is_file():
                # Windows may refuse to replace either file, and the old video must then keep its own record.
                old = names[1].replace(scratch_beside(path))
                scratches.callback(old.unlink, missing_ok=True)
                undo.callback(old.replace, names[1])
            for scratch, name in zip(filled, names, strict=True):
                scratch.replace(name)
            undo.pop_all()
    except OSError as error:
        raise _cannot_write(path, error) from None
    for name, wanted in zip(names, modes, strict=True):
        if wanted is not None:
            with suppress(OSError):  # Some file systems have no permissions.
                name.chmod(wanted)
    return names[0]


def scratch_beside(path: Path) -> Path:
    return path.with_name(f".{secrets.token_hex(8)}.part")


def _with_record(path: Path) -> list[Path]:
    return [path, record_path(path)] if path.suffix.lower() in WITH_RECORDS else [path]


def _check_name(path: Path) -> None:
    """Windows takes some of these without a word: NUL.mp4 is a device, and a:b.mp4 a hidden stream of the file a."""
    if ON_WINDOWS and not pathvalidate.is_valid_filename(path.name, platform="windows"):
        raise UserError(
            f'Windows forbids the name {path.name}. Avoid < > : " | ? *, names such as CON and NUL, and very long ones.'
        )


def _cannot_write(path: Path, error: OSError) -> UserError:
    return UserError(f"Cannot write {path}: {error.strerror or error}.")


def _mode(path: Path) -> int | None:
    return stat.S_IMODE(path.stat().st_mode) if path.is_file() else None


def _fill(path: Path, write: Write, mode: int | None, scratches: ExitStack) -> Path:
    scratch = scratch_beside(path)
    scratch.touch(0o666 if mode is None else OWNER_ONLY)
    scratches.callback(scratch.unlink, missing_ok=True)
    write(scratch)
    with scratch.open("rb+") as file:
        os.fsync(file.fileno())  # A full network share, or a drive that is gone, may say so only now.
    return scratch


def _claim(path: Path, undo: ExitStack) -> list[Path]:
    """Create a free name exclusively, since another run may be after the same one."""
    while True:
        with suppress(FileExistsError):
            (name := free_name(path)).touch(exist_ok=False)
            undo.callback(name.unlink)
            return _with_record(name)
