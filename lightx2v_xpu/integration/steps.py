"""Which denoising step a model is at, and whether that step may spend the error budget."""

import math
import weakref
from typing import Any

from torch import Tensor

# Early steps settle a video's layout, and an error there changes all that follows. This share of the steps,
# rounded up, runs exact. docs/demo-model.md has the PSNR at other shares.
EXACT_SHARE = 0.2


class Steps:
    """Counts a generation's steps from the timesteps that its models are given.

    A step is a change of timestep, not a forward, so guidance passes and step caches do not disturb the count.
    All of a pipeline's models share one counter. Without a pipeline there is no schedule, and no step is early.
    """

    def __init__(self, pipeline: Any = None) -> None:
        # Weak, so that a model neither keeps its pipeline's text encoder alive nor drags it into a copy.
        self._pipeline = None if pipeline is None else weakref.ref(pipeline)
        self._scheduler = getattr(pipeline, "scheduler", None)
        self._schedule: Any = None
        self._first: tuple[float, float] | None = None
        self._latest: tuple[float, float] | None = None
        self.index = 0

    def __getstate__(self) -> dict[str, Any]:
        return {**self.__dict__, "_pipeline": None}

    @property
    def early(self) -> bool:
        return self._schedule is not None and self.index < math.ceil(round(EXACT_SHARE * len(self._schedule), 6))

    def advance(self, timestep: Tensor) -> None:
        """Take note of a forward at `timestep`."""
        pipeline = self._pipeline and self._pipeline()
        self._scheduler = getattr(pipeline, "scheduler", self._scheduler)
        schedule = getattr(self._scheduler, "timesteps", None)
        # Both ends, since some models give each frame or token a timestep of its own.
        level = (float(timestep.min()), float(timestep.max()))
        if schedule is not self._schedule or level == self._first:
            self._schedule, self._first, self.index = schedule, level, 0
        elif level != self._latest:
            self.index += 1
        self._latest = level
