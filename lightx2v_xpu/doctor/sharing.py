"""The findings, as JSON that tells nothing of who made it. Paths and names come in with other programs' messages."""

import getpass
import json
import platform
import re
import sys
import tempfile
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path
from typing import Any

from lightx2v_xpu.cache import cache_folder
from lightx2v_xpu.doctor.findings import Findings

MESSAGES = {"error", "missing", "faults", "remembered", "served", "build"}
_PIECE = r"\S*[/\\]\S*"
# A folder's name may have spaces, so pieces that a few words part are one path.
PATH = re.compile(rf"{_PIECE}(?:(?: [^\s/\\]+){{0,4}} {_PIECE})*")
LIBRARY = re.compile(r"[/\\]([\w+-]+\.(?:h|hpp|dll|so))\b[^/\\]*$")
"""The name of a header or a library is often the whole diagnosis."""


def as_json(findings: Findings) -> str:
    return json.dumps(_without_people(asdict(findings)), indent=1)


def _without_people(value: Any, message: bool = False) -> Any:
    match value:
        case dict():
            return {key: _without_people(each, message or key in MESSAGES) for key, each in value.items()}
        case list():
            return [_without_people(each, message) for each in value]
    return anonymous(value) if message and isinstance(value, str) else value


def anonymous(text: str) -> str:
    folders = (Path.home(), Path.cwd(), cache_folder(), sys.prefix, tempfile.gettempdir(), Path(__file__).parents[2])
    for folder in sorted(map(str, folders), key=len, reverse=True):
        text = text.replace(folder, "/") if Path(folder).name else text
    text = PATH.sub(lambda path: "<path>" + "".join(f"/{name}" for name in LIBRARY.findall(path[0])), text)
    names = [Path.home().name, platform.node()]
    with suppress(OSError, KeyError):  # The user of a container may have no name.
        names.append(getpass.getuser())
    for name in sorted(filter(None, names), key=len, reverse=True):
        text = re.sub(rf"(?<![^\W_]){re.escape(name)}(?![^\W_])", "<name>", text, flags=re.IGNORECASE)
    return text
