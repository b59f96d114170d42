"""How a model's layer sets its error budget and learns what served its calls, both at run time."""

from abc import ABC, abstractmethod
from typing import Any, NamedTuple

from torch import Tensor

from lightx2v_xpu.handles import new_handle, owner_of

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
    def __init__(self) -> None:
        self.handle = new_handle(self)

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__.update(state, handle=new_handle(self))

    @staticmethod
    def of(handle: Tensor | None) -> "LayerState | None":
        return None if handle is None else owner_of(handle)

    @abstractmethod
    def budget(self, queries: int, keys: int) -> Budget:
        """The budget, now, for a call with these lengths."""

    @abstractmethod
    def record(self, outcome: Outcome) -> None:
        """Take note of a finished call."""
