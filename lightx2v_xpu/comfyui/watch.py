"""What a model's layers share: the tolerance, and the grid and step that ComfyUI's options give."""

from typing import Any

from torch import Tensor

from lightx2v_xpu.attention.layer import EXACT_SHARE, exact_steps
from lightx2v_xpu.attention.layer_state import Grid

SAME_SIGMA = 1e-3
"""Samplers round and nudge their sigmas by less than this share."""


class Watch:
    def __init__(self, model: Any, tolerance: float) -> None:
        self.tolerance = tolerance
        self.grid: Grid | None = None
        self.early = False
        self._model = model
        self._sigma: Tensor | None = None

    def observe(self, options: dict[str, Any]) -> None:
        sides = options.get("grid_sizes", ())
        self.grid = (int(sides[0]), int(sides[1]), int(sides[2])) if len(sides) == 3 else None
        sigma, schedule = options.get("sigmas"), options.get("sample_sigmas")
        if sigma is None or schedule is None:
            self.early = False
        elif sigma is not self._sigma:  # Reading it waits for the device, so only once in a pass.
            self.early = float(sigma.max()) > self._first_late_sigma(schedule.tolist()) * (1 + SAME_SIGMA)
        self._sigma = sigma

    def _first_late_sigma(self, schedule: list[float]) -> float:
        sampling = self._model.model_sampling
        if schedule[-1] == 0 and schedule[0] >= float(sampling.sigma_max) * (1 - SAME_SIGMA):
            return schedule[exact_steps(len(schedule) - 1)]
        # A sampler that has only part of the steps, as each of Wan 2.2's two does, cannot count the rest.
        return float(sampling.percent_to_sigma(EXACT_SHARE))
