"""The presets of `enable_xpu_acceleration`. This imports no torch, so that front ends can list and check them."""

from dataclasses import dataclass, fields, replace
from numbers import Real
from typing import Any

from lightx2v_xpu.errors import UserError


class OptionError(UserError, ValueError):
    """A preset that does not exist, or a value that its keyword cannot take."""


@dataclass(frozen=True)
class Options:
    preset: str = "exact"
    tolerance: float = 0.0
    """The relative error allowed in each attention call."""
    int8: bool | None = None
    """Whether linear layers use int8 products where those pay. None: only in a model loaded with `int8=True`."""
    step_cache: float = 0.0
    """The relative error allowed in the model's output at a skipped step. 0 skips none."""
    compile: bool | None = None
    """Whether the repeated blocks are compiled. None: where the compiler works and the job repays it."""
    backend: str | None = None
    """The attention kernel. None: the fastest."""


PRESETS = {
    "exact": Options(),
    "fast": Options("fast", tolerance=0.05, int8=True, step_cache=0.04),
    "fastest": Options("fastest", tolerance=0.10, int8=True, step_cache=0.10),
}
KEYWORDS = tuple(field.name for field in fields(Options))[1:]


def resolve(preset: str = "exact", **keywords: Any) -> Options:
    """`preset`, with each keyword that is not None in place of its own value."""
    if unknown := [name for name in keywords if name not in KEYWORDS]:
        raise TypeError(f"unknown keyword {unknown[0]!r}; the keywords are {', '.join(KEYWORDS)}")
    if not isinstance(preset, str) or preset not in PRESETS:
        raise OptionError(f"unknown preset {preset!r}; the presets are {', '.join(PRESETS)}")
    given = {name: value for name, value in keywords.items() if value is not None}
    for name, value in given.items():
        if name in ("int8", "compile") and not isinstance(value, bool):
            raise OptionError(f"{name} must be True, False or None; got {value!r}")
        if name in ("tolerance", "step_cache"):
            if not (isinstance(value, Real) and 0 <= float(value) < 1):
                usual = getattr(PRESETS["fast"], name)
                raise OptionError(f"{name} is a relative error from 0 to below 1, such as {usual}; got {value!r}")
            given[name] = float(value)
    return replace(PRESETS[preset], **given)
