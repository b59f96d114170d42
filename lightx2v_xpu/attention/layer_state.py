"""A layer's state: how a model's layer sets its error budget and learns what served its calls.

Both happen inside the custom op, at run time, so they work within a compiled graph and a change of
budget recompiles nothing. The graph carries only `LayerState.handle`, a tensor, which lets every layer
share one compiled block.
"""

import itertools
import weakref
from abc import ABC, abstractmethod
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor

Grid = tuple[int, int, int]


class Budget(NamedTuple):
    """The relative error that a call may have, and where its video tokens lie."""

    tolerance: float = 0.0
    grid: Grid | None = None
    """(frames, height, width) of the video tokens, in raster order."""
    start: int = 0
    """The first video token. Tokens outside the grid are text, and stay exact."""


class Outcome(NamedTuple):
    """How one call was served."""

    backend: str
    reason: str | None = None
    """Why it went to PyTorch, or why it ran exact despite a budget."""
    density: float = 1.0
    """The share of blocks that the budget kept."""
    precision: str = "16-bit"
    error: float = 0.0
    """The estimated relative error."""


class LayerState(ABC):
    _numbers = itertools.count()
    _alive: ClassVar["weakref.WeakValueDictionary[int, LayerState]"] = weakref.WeakValueDictionary()

    def __init__(self) -> None:
        self._register()

    def __setstate__(self, state: dict[str, Any]) -> None:
        """A copied or unpickled state is a new one."""
        self.__dict__.update(state)
        self._register()

    def _register(self) -> None:
        number = next(LayerState._numbers)
        with torch.inference_mode(False):
            self.handle = torch.tensor(number, device="cpu")
        LayerState._alive[number] = self

    @staticmethod
    def of(handle: Tensor | None) -> "LayerState | None":
        return None if handle is None else LayerState._alive.get(int(handle))

    @abstractmethod
    def budget(self, queries: int, keys: int) -> Budget:
        """The budget, now, for a call with these lengths."""

    @abstractmethod
    def record(self, outcome: Outcome) -> None:
        """Take note of a finished call."""
