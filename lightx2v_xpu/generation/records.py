"""A video's record: whole in NAME.json beside it, and without its private parts inside the file itself."""

import json
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

from lightx2v_xpu.errors import UserError
from lightx2v_xpu.generation.files import record_path

Record = dict[str, Any]

FORMAT = 1
PROMPTS = ("prompt", "negative_prompt")
PRIVATE = ("notes", "paths", "digests", "report")
"""Notes quote the prompts. Paths and digests say which of the user's files were read."""
MAX_BYTES = 2**20


def whole(record: Record) -> bytes:
    text = json.dumps({"format": FORMAT, **record}, ensure_ascii=False, indent=2)
    return f"{text}\n".encode(errors="backslashreplace")  # which is JSON's own spelling of a lone surrogate


def shareable(record: Record, with_prompts: bool = False) -> str:
    hidden = PRIVATE if with_prompts else PRIVATE + PROMPTS
    return json.dumps({"format": FORMAT} | {key: value for key, value in record.items() if key not in hidden})


def portable(path: str | Path) -> str:
    """A path for the record: absolute, but without the name of the user's home folder."""
    path = Path(path).absolute()
    with suppress(ValueError, RuntimeError):
        path = "~" / path.relative_to(Path.home())
    return path.as_posix()


def read_record(path: str | Path) -> Record:
    """The record of a video, given its mp4 or its NAME.json. An mp4 with no NAME.json beside it may lack prompts."""
    path = Path(path)
    if path.suffix.lower() == ".json":
        return _read(path, _start)
    return completed(_read(path, _comment), path)


def completed(inside: Record, path: Path) -> Record:
    """The record beside `path` if it agrees with the one `inside` that file, and otherwise that one."""
    if not record_path(path).is_file():
        return inside
    try:
        beside = _read(record_path(path), _start)
    except UserError:
        if "prompt" in inside:
            return inside
        raise
    return beside if all(beside.get(key) == value for key, value in inside.items()) else inside


def _start(file: Any) -> bytes:
    return file.read(MAX_BYTES)


def _comment(file: Any) -> str:
    import av

    # With the format named, a playlist that is called .mp4 fetches nothing.
    with av.open(file, format="mp4") as container:
        return container.metadata.get("comment", "")


def _read(path: Path, text_of: Callable[[Any], str | bytes]) -> Record:
    import av

    try:
        with path.open("rb") as file:
            try:
                record = json.loads(text_of(file))
            except (av.FFmpegError, OSError, ValueError, RecursionError) as error:
                if isinstance(error, json.JSONDecodeError) and error.pos:
                    raise UserError(f"The record in {path} is not valid JSON: {error}.") from None
                record = None
    except OSError as error:
        raise UserError(f"Cannot read {path}: {error.strerror}.") from None
    if not isinstance(record, dict) or "format" not in record:
        raise UserError(f"{path} holds no record of a video: it is damaged, or lightx2v-xpu did not write it.")
    if (version := record.pop("format")) != FORMAT:
        raise UserError(f"The record in {path} has format {version!r}, and this version reads {FORMAT}. Upgrade.")
    return record
