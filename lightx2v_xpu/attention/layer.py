"""One attention layer's share of the error budget, and its record of what served it."""

import math
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Protocol

import torch
from torch import Tensor

from lightx2v_xpu.attention.layer_state import Budget, Grid, LayerState, Outcome

EXACT = Budget()
# Early steps settle a video's layout, and an error there changes all that follows. This share of the steps,
# rounded up, runs exact. training/README.md has the PSNR at other shares.
EXACT_SHARE = 0.2


def exact_steps(steps: int) -> int:
    return math.ceil(round(EXACT_SHARE * steps, 6))


class Forward(Protocol):
    """What a model's layers share: the tolerance, and the grid and step of the forward under way."""

    tolerance: float
    grid: Grid | None
    early: bool


class Layer(LayerState):
    def __init__(self, watch: Forward) -> None:
        super().__init__()
        self.watch: Forward | None = watch  # None once the layer is disabled
        self.restart(None)

    def restart(self, backend: str | None) -> None:
        """Take a back end, and forget all calls so far."""
        self.backend = backend
        self.calls: Counter[tuple[str, str | None]] = Counter()  # by back end and reason
        self.precisions: Counter[str] = Counter()  # this and the next two cover the calls that had a budget
        self.density_sum = 0.0
        self.worst_error = 0.0
        self._video: tuple[int, int] | None = None
        self._budgeted = False
        self._withheld: str | None = None

    def budget(self, queries: int, keys: int) -> Budget:
        budget, self._withheld = self._plan(queries, keys)
        self._video, self._budgeted = None, budget.tolerance > 0
        return budget

    def _plan(self, queries: int, keys: int) -> tuple[Budget, str | None]:
        """The budget, and the reason if the user's tolerance is withheld."""
        watch = self.watch
        if watch is None or not watch.tolerance:
            return EXACT, None
        if queries != keys:
            return EXACT, "cross-attention runs exact"
        start, length = self._video or (0, queries)
        tokens = None if watch.grid is None else math.prod(watch.grid)
        if tokens is not None and queries < tokens:
            return EXACT, "attention over less than the whole video runs exact"
        if watch.early:
            return EXACT, "early steps run exact"
        if length == tokens:
            return Budget(watch.tolerance, watch.grid, start), None
        # The order of these tokens is unknown, but a flat grid still keeps any text around them exact.
        return Budget(watch.tolerance, None if self._video is None else (1, 1, length), start), None

    def record(self, outcome: Outcome) -> None:
        self.calls[outcome.backend, outcome.reason or self._withheld] += 1
        if self._budgeted:
            self.precisions[outcome.precision] += 1
            self.density_sum += outcome.density
            self.worst_error = max(self.worst_error, outcome.error)

    @contextmanager
    def unrecorded(self) -> Iterator[None]:
        """Leave the calls made within out of the record."""
        kept = self.calls.copy(), self.precisions.copy(), self.density_sum, self.worst_error
        try:
            yield
        finally:
            self.calls, self.precisions, self.density_sum, self.worst_error = kept

    def note_bypass(self, backend: str, reason: str) -> None:
        """Record a call that never reached the attention layer."""
        if torch.compiler.is_compiling():
            _note_bypass(self.handle, backend, reason)
        else:
            self.calls[backend, reason] += 1

    def note_video(self, start: int, length: int) -> None:
        """Say where the video lies in the next call's joint sequence."""
        if torch.compiler.is_compiling():
            _note_video(self.handle, start, length)
        else:
            self._video = start, length


# These claim to write to the handle. That keeps them in a compiled graph, and ahead of the attention that reads it.


@torch.library.custom_op("lightx2v_xpu::note_bypass", mutates_args=("handle",), tags=(torch.Tag.cudagraph_unsafe,))
def _note_bypass(handle: Tensor, backend: str, reason: str) -> None:
    if isinstance(layer := LayerState.of(handle), Layer):
        layer.calls[backend, reason] += 1


@torch.library.custom_op("lightx2v_xpu::note_video", mutates_args=("handle",), tags=(torch.Tag.cudagraph_unsafe,))
def _note_video(handle: Tensor, start: int, length: int) -> None:
    if isinstance(layer := LayerState.of(handle), Layer):
        layer._video = start, length
