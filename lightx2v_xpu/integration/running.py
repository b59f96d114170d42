"""The pipeline call under way: its schedule, its step, and what the parts keep until it ends.

Pipelines share models and schedulers freely, so a model cannot know whose it is. Each call says so instead.
"""

import functools
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from contextvars import ContextVar
from typing import Any

from diffusers import DiffusionPipeline, ModularPipeline
from torch import Tensor

CONTEXT = "xpu_call_context"
"""A pipeline's attribute, if it has one: makes a context manager for each of its calls."""


class Run:
    """A step is a change of timestep, not a forward, so guidance passes and skipped steps do not disturb the count."""

    def __init__(self, pipeline: Any) -> None:
        self.pipeline = pipeline
        self.index = 0
        """The step of the latest forward that `advance` was told of."""
        self.state: dict[Any, Any] = {}
        """For the parts' own use. It is emptied when the schedule starts again, and goes when the call ends."""
        self._schedule: Any = None
        self._first: tuple[float, float, int | None] | None = None
        self._latest: tuple[float, float, int | None] | None = None

    @property
    def scheduler(self) -> Any:
        return getattr(self.pipeline, "scheduler", None)

    @property
    def steps(self) -> int:
        """The length of the schedule, or 0 if there is none."""
        schedule = getattr(self.scheduler, "timesteps", None)
        return 0 if schedule is None else len(schedule)

    def advance(self, timestep: Tensor) -> None:
        """Take note of a forward at `timestep`. Telling it twice is harmless."""
        schedule = getattr(self.scheduler, "timesteps", None)
        # Both ends, since some models give each frame or token a timestep of its own. The scheduler's count, if it
        # has one, tells apart two timesteps that a pipeline has rounded to the same 16 bits.
        level = (float(timestep.min()), float(timestep.max()), getattr(self.scheduler, "step_index", None))
        if schedule is not self._schedule or level == self._first != self._latest:  # as for a long video's next piece
            self._schedule, self._first, self.index = schedule, level, 0
            self.state.clear()
        elif level != self._latest:
            self.index += 1
        self._latest = level


_run: ContextVar[Run | None] = ContextVar("run", default=None)


def current() -> Run | None:
    """The innermost pipeline call of this thread. None when a model is called by itself."""
    return _run.get()


def _announce_calls(pipeline_class: type) -> None:
    """Python looks `__call__` up on the class, and each kind of pipeline has its own."""
    if call := vars(pipeline_class).get("__call__"):
        pipeline_class.__call__ = _announced(call)  # type: ignore[method-assign]


def _announced(call: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(call)
    def __call__(self: Any, *args: Any, **kwargs: Any) -> Any:
        context: Callable[[], AbstractContextManager[Any]] = vars(self).get(CONTEXT, nullcontext)
        token = _run.set(Run(self))
        try:
            with context():
                return call(self, *args, **kwargs)
        finally:
            _run.reset(token)

    return __call__


def _announce_subclasses(root: Any) -> None:
    """Those that exist, and those that diffusers or the user defines later."""

    def __init_subclass__(cls: type, **options: Any) -> None:
        super(root, cls).__init_subclass__(**options)
        _announce_calls(cls)

    root.__init_subclass__ = classmethod(__init_subclass__)
    for member in _family(root):
        _announce_calls(member)


def _family(root: type) -> set[type]:
    return {root}.union(*map(_family, root.__subclasses__()))


_announce_subclasses(DiffusionPipeline)
_announce_subclasses(ModularPipeline)
