"""What each part of `enable_xpu_acceleration` provides. A part is a module of this package."""

from dataclasses import dataclass, field
from typing import Any, Protocol

from lightx2v_xpu.presets import Options


@dataclass(frozen=True)
class PartReport:
    active: bool
    """Whether the part has served any call since it was enabled."""
    summary: str
    """One line: what ran, or why nothing did."""
    details: dict[str, Any] = field(default_factory=dict)
    """The same as plain data, fit for JSON: counts and measured errors."""


class Part(Protocol):
    """`target` is a pipeline or any one model, which may hold nothing that concerns the part."""

    def enable(self, target: Any, options: Options) -> None:
        """Take these options, which may switch the part off, and clear its report. They are checked already.

        This is quick and does not raise. Devices and dtypes may yet change, so checks wait for the first call.
        """

    def disable(self, target: Any) -> None:
        """Restore stock, bit for bit. Harmless if the part is off."""

    def describe(self, target: Any) -> PartReport | None:
        """None if the part is off, or `target` holds nothing for it."""
