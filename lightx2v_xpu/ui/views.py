"""The page's pieces of HTML. They are macros in views.html, where Jinja escapes every value."""

import time
from typing import Any
from urllib.parse import quote

from jinja2 import Environment, PackageLoader

from lightx2v_xpu import families, presets
from lightx2v_xpu.generation import origin_of
from lightx2v_xpu.placement.place import placement_of

UNLISTED = {"prompt", "notes", "report", "seconds", "psnr", "paths", "digests"}
"""Parts of a record that are shown elsewhere, or not at all."""


def render(macro: str, *arguments: Any) -> str:
    return str(getattr(_TEMPLATE.module, macro)(*arguments)).strip()


def header(pipe: Any) -> str:
    placement = placement_of(pipe)
    model = "small demonstration model" if families.is_bundled(pipe) else origin_of(pipe)["model"]
    return render("header", model, placement and placement.summary)


def _plain(value: Any) -> str:
    if isinstance(value, dict):
        return ", ".join(f"{name} {_plain(each)}" for name, each in value.items() if each is not None)
    if isinstance(value, list | tuple):
        return "; ".join(map(_plain, value))
    if isinstance(value, bool):
        return "yes" if value else "no"
    return f"{value:g}" if isinstance(value, float) else str(value)


def _rows(record: dict[str, Any]) -> dict[str, str]:
    shown = {name: value for name, value in record.items() if name not in UNLISTED and value not in (None, "", [], {})}
    return {name.replace("_", " "): _plain(value) for name, value in shown.items()}


def _preset(record: dict[str, Any]) -> str:
    """Of a record, or of a run's keywords. "exact" alone would be untrue of a video with a tolerance."""
    if not (own := presets.PRESETS.get(str(record.get("preset")))):
        return ""
    parts = record.get("tolerance"), record.get("step_cache"), bool(record.get("int8_products", record.get("int8")))
    return own.preset if parts == (own.tolerance, own.step_cache, bool(own.int8)) else f"{own.preset}, adjusted"


def _duration(seconds: float) -> str:
    minutes, rest = divmod(round(seconds), 60)
    return f"{seconds:.1f} s" if seconds < 100 else f"{minutes} min {rest} s"


_JINJA = Environment(
    loader=PackageLoader("lightx2v_xpu.ui", "."), autoescape=True, trim_blocks=True, lstrip_blocks=True
)
_JINJA.filters |= {
    "duration": _duration,
    "plain": _plain,
    "preset": _preset,
    "rows": _rows,
    "url": lambda entry: f"videos/{quote(entry.path.name, safe='')}",
    "when": lambda moment: time.strftime("%d %b %Y, %H:%M", time.localtime(moment)).lstrip("0"),
}
_TEMPLATE = _JINJA.get_template("views.html")
