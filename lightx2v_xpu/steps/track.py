"""One branch's outputs along the schedule: guessing the next, and learning from each miss."""

from collections import deque
from collections.abc import Sequence

import torch
from torch import Tensor

# A gap is at most this many times the one before it: a miss says little about distances far beyond its own.
GROWTH = 2


class Track:
    """A guess lies on the line through the last two computed outputs, each a list of tensors with the batch first.

    Its error is about the path's curvature times its `_reach`, and the miss at each computed step gives the curvature.
    """

    def __init__(self, levels: Sequence[float], limit: float) -> None:
        self.levels, self.limit = levels, limit
        self.due = 0
        """The next step that must be computed."""
        self._known: deque[tuple[int, list[Tensor]]] = deque(maxlen=2)
        self._guessed: list[int] = []

    def guess(self, step: int) -> list[Tensor]:
        self._guessed.append(step)
        return self._extrapolated(step)

    def learn(self, step: int, outputs: list[Tensor]) -> tuple[list[Tensor], list[float]]:
        """Take a computed output. Returns one that also makes up for the guesses before it, and their errors."""
        exact = [each.to(torch.float32, copy=True) for each in outputs]
        if len(self._known) < 2:
            self._known.append((step, exact))
            return outputs, []
        misses = [a - b for a, b in zip(exact, self._extrapolated(step), strict=True)]
        curvature = _relative(misses, exact) / self._reach(step)
        errors = [curvature * self._reach(each) for each in self._guessed]
        # Each guess moved the latents wrongly by its error times its step's length. A last step may be very short
        # in levels and still move them far, as DDIM's does.
        owed = sum(self._reach(each) * self._length(each) for each in self._guessed)
        share = owed / (self._reach(step) * max(self._length(step), self._length(step - 1)))

        end = min(step + GROWTH * (step - self._known[-1][0]), len(self.levels) - 2)
        self._known.append((step, exact))
        self._guessed.clear()
        self.due = next((at for at in range(step + 1, end) if not curvature * self._reach(at) <= self.limit), end)
        return [a + share * miss for a, miss in zip(exact, misses, strict=True)], errors

    def _reach(self, step: int) -> float:
        a, b = (self.levels[known] - self.levels[step] for known, _ in self._known)
        return abs(a * b)

    def _length(self, step: int) -> float:
        return abs(self.levels[step] - self.levels[step + 1])

    def _extrapolated(self, step: int) -> list[Tensor]:
        (first, older), (second, newer) = self._known
        weight = (self.levels[first] - self.levels[step]) / (self.levels[first] - self.levels[second])
        return [a.lerp(b, weight) for a, b in zip(older, newer, strict=True)]


def _relative(misses: list[Tensor], outputs: list[Tensor]) -> float:
    """Of the worst sample in the batch."""
    norms = [[each.reshape(len(each), -1).norm(dim=1) for each in pair] for pair in zip(misses, outputs, strict=True)]
    return float(torch.cat([miss / whole for miss, whole in norms]).max())
