"""The figures taken of each rival: time, error and memory."""

import math
import os
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from lightx2v_xpu.bench.cases import Case
from lightx2v_xpu.choice.timing import Rival, race


@dataclass(frozen=True)
class Settings:
    device: torch.device
    backend: str | None = None
    seconds: float = 1.0
    """Spent on timing each case, once it has had its `rounds`."""
    rounds: int = 3


@dataclass
class Figures:
    name: str
    ms: float
    """The median."""
    ms_p10: float
    ms_p90: float
    samples: int
    tflops: float | None = None
    error: float | None = None
    """Relative L2 error. NaN in a result counts as an error of 1."""
    peak_mb: float | None = None
    """Beyond the inputs; the output counts."""


@dataclass
class Row:
    case: Case
    subject: Figures
    baseline: Figures
    served: dict[str, Any]
    """The back end, with what else the call reported of itself."""
    others: list[Figures] = field(default_factory=list)

    @property
    def ratio(self) -> float:
        return self.baseline.ms / self.subject.ms


def timed(rivals: Mapping[str, Rival], flops: Mapping[str, int], settings: Settings) -> dict[str, Figures]:
    figures = {}
    for name, samples in race(rivals, settings.device, settings.seconds, settings.rounds).items():
        low, median, high = (torch.tensor(samples) * 1e3).quantile(torch.tensor([0.1, 0.5, 0.9])).tolist()
        tflops = flops[name] / median / 1e9 if name in flops else None
        figures[name] = Figures(name, median, low, high, len(samples), tflops)
    return figures


def relative_error(out: Tensor, exact: Tensor) -> float:
    """The worst over the batch."""
    difference, size = (
        torch.linalg.vector_norm(x.flatten(1), dim=1, dtype=torch.float32) for x in (out - exact, exact)
    )
    error = float((difference / size).max())
    return error if math.isfinite(error) else 1.0


def with_peak(rival: Rival, device: torch.device) -> tuple[Tensor, float]:
    """The rival's result, and the most megabytes that it held of torch's allocator."""
    if device.type == "cpu":
        os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # Or the profiler writes two lines into the table.
        with rival.setting(), torch.autograd.profiler.profile(profile_memory=True) as profile:
            out = rival.call()
        changes = [event for event in profile.kineto_results.events() if event.name() == "[memory]"]
        sizes = [event.nbytes() for event in sorted(changes, key=lambda event: event.start_ns())]
        return out, int(torch.tensor([0, *sizes]).cumsum(0).max()) / 2**20
    allocator = torch.get_device_module(device)
    allocator.reset_peak_memory_stats(device)
    before = allocator.memory_allocated(device)
    with rival.setting():
        out = rival.call()
    return out, (allocator.max_memory_allocated(device) - before) / 2**20
