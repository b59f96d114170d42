"""A run of the benchmark, and its record."""

import platform
import statistics
import time
from collections.abc import Callable
from dataclasses import asdict, dataclass, field
from typing import Any

import torch

from lightx2v_xpu import backends
from lightx2v_xpu.bench import table
from lightx2v_xpu.bench.calls import measure_call, measure_paged
from lightx2v_xpu.bench.cases import Case
from lightx2v_xpu.bench.figures import Row, Settings
from lightx2v_xpu.choice import machine
from lightx2v_xpu.placement.devices import device_memory

FORMAT = 1
FULL_SIZE_MEMORY_MB = 40_000


def size_for(device: torch.device) -> str:
    if device.type == "cpu":
        return "small"
    return "full" if device_memory(device) >> 20 >= FULL_SIZE_MEMORY_MB else "medium"


@torch.no_grad()
def measure(case: Case, settings: Settings) -> list[Row]:
    if case.kind == "step":
        from lightx2v_xpu.bench.steps import measure_step  # Importing diffusers takes seconds.

        return measure_step(case, settings)
    return (measure_paged if case.kind == "paged" else measure_call)(case, settings)


@dataclass
class Run:
    settings: Settings
    rows: list[Row] = field(default_factory=list)
    failures: list[tuple[Case, str]] = field(default_factory=list)

    def add(self, cases: list[Case], show: Callable[[str], None]) -> None:
        """Measure `cases`, showing each line when it is known. One that fails does not stop the rest."""
        device, start = self.settings.device, time.perf_counter()
        software = ", ".join(f"{name} {version}" for name, version in machine.versions().items())
        threads = f", {torch.get_num_threads()} threads" if device.type == "cpu" else ""
        show(f"{machine.hardware(device)['name']}{threads}; {software}\n{table.HEADER}")
        for case in cases:
            try:
                rows = measure(case, self.settings)
            except Exception as error:
                self.failures.append((case, f"{type(error).__name__}: {error}"))
                show(f"{case.name} ({case.dtype}) failed: {self.failures[-1][1]}")
                continue
            self.rows += rows
            show("\n".join(map(table.line, rows)))
        if ratios := [row.ratio for row in self.rows if row.case.kind == "call"]:
            mean, taken = statistics.geometric_mean(ratios), time.perf_counter() - start
            show(f"Against PyTorch's best: geometric mean {mean:.2f}x, lowest {min(ratios):.2f}x ({taken:.0f} s)")

    def as_json(self) -> dict[str, Any]:
        device = self.settings.device
        used = {name for row in self.rows for name in row.served["backend"].split("+")}
        return {
            "format": FORMAT,
            "hardware": {"device": str(device), **machine.hardware(device), "threads": torch.get_num_threads()},
            "versions": {**machine.versions(), **machine.installed("diffusers"), "python": platform.python_version()},
            "backends": {name: backends.get(name).describe(device) for name in sorted(used)},
            "requested_backend": self.settings.backend,
            "rows": [{**asdict(row), "ratio": row.ratio} for row in self.rows],
            "failures": [{"case": asdict(case), "error": error} for case, error in self.failures],
        }
