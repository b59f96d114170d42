"""What served each layer's attention, and why, as data and as a table."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

from lightx2v_xpu.attention.layer import Layer


@dataclass(frozen=True)
class LayerReport:
    name: str
    calls: dict[str, int]
    """By back end. "model" counts the calls of a processor that does not use SDPA."""
    reasons: dict[str, int] = field(default_factory=dict)
    """Why calls went to PyTorch, or ran exact despite a tolerance, and how many."""
    density: float | None = None
    """The mean share of blocks computed. This and the next two cover only the calls that had a budget."""
    precisions: dict[str, int] = field(default_factory=dict)
    error: float | None = None
    """The largest estimated relative error."""


@dataclass(frozen=True, repr=False)
class AttentionReport:
    """Every call since the last `enable_...`. Prints as a table; `dataclasses.asdict` gives plain data."""

    layers: tuple[LayerReport, ...]
    unpatched: dict[str, str]
    """Modules whose attention the plugin does not see, with the reason."""
    tolerance: float = 0.0

    @property
    def calls(self) -> dict[str, int]:
        """The number of calls by back end, the busiest first."""
        return _total(layer.calls for layer in self.layers)

    @property
    def reasons(self) -> dict[str, int]:
        return _total(layer.reasons for layer in self.layers)

    @property
    def summary(self) -> str:
        mode = f"tolerance {self.tolerance:g}" if self.tolerance else "exact"
        return f"{mode}: {_counts(self.calls) or 'no attention calls yet'}" if self.layers else "off"

    def __repr__(self) -> str:
        return f"lightx2v-xpu, {self.summary}\n\n{self.table()}" if self.layers else "lightx2v-xpu is not enabled"

    def table(self) -> str:
        notes = {reason: number for number, reason in enumerate(self.reasons, 1)}
        lines = aligned(self._rows(notes))
        footer = [f"[{notes[reason]}] {reason} ({count} of the calls)" for reason, count in self.reasons.items()]
        outside = defaultdict(list)
        for name, reason in self.unpatched.items():
            outside[_pattern(name), reason].append(name)
        footer += [f"{_span(names)} {reason}" for (_, reason), names in outside.items()]
        return "\n".join([*lines, "", *footer]).rstrip()

    def _rows(self, notes: dict[str, int]) -> list[list[str]]:
        """Layers that differ only in their index share a row, unless they spent a budget."""
        groups = defaultdict(list)
        for layer in self.layers:
            name = _pattern(layer.name) if layer.density is None else layer.name
            groups[name, tuple(layer.calls), tuple(layer.reasons)].append(layer)
        rows = [["layer", "calls", "density", "precision", "error", "notes"]]
        for layers in groups.values():
            first = layers[0]
            rows.append(
                [
                    _span([layer.name for layer in layers]),
                    _counts(_total(layer.calls for layer in layers)) or "none",
                    "" if first.density is None else f"{first.density:.0%}",
                    ", ".join(first.precisions),
                    "" if first.error is None else f"{first.error:.3f}",
                    " ".join(f"[{number}]" for number in sorted(notes[reason] for reason in first.reasons)),
                ]
            )
        return rows


def describe(name: str, layer: Layer) -> LayerReport:
    counts = list(layer.calls.items())  # a copy, in case another thread is generating
    calls = _total({backend: count} for (backend, _), count in counts)
    reasons = _total({reason: count} for (_, reason), count in counts if reason)
    precisions = _total([dict(layer.precisions)])
    if not precisions:
        return LayerReport(name, calls, reasons)
    return LayerReport(
        name, calls, reasons, layer.density_sum / sum(precisions.values()), precisions, layer.worst_error
    )


def _total(counts: Iterable[dict[str, int]]) -> dict[str, int]:
    return dict(sum(map(Counter, counts), Counter[str]()).most_common())


def _counts(calls: dict[str, int]) -> str:
    return ", ".join(f"{count} on {backend}" for backend, count in calls.items())


def _pattern(name: str) -> str:
    return re.sub(r"\b\d+\b", "*", name)


def _span(names: Sequence[str]) -> str:
    return names[0] if len(names) == 1 else f"{_pattern(names[0])} ({len(names)})"


def aligned(rows: list[list[str]]) -> list[str]:
    """Aligned lines, without the columns that hold only a heading."""
    columns = [column for column in zip(*rows, strict=True) if any(column[1:])]
    padded = [[cell.ljust(max(map(len, column))) for cell in column] for column in columns]
    return ["  ".join(row).rstrip() for row in zip(*padded, strict=True)]
