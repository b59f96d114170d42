"""Which of one model's passes to compute, over one run of a schedule."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from numbers import Number
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import TreeSpec, tree_flatten, tree_unflatten

from lightx2v_xpu.steps.track import Track

# Shorter runs are of distilled models, whose every step counts, or too coarse to extrapolate.
SHORTEST_RUN = 10

type Flat = tuple[list[Any], TreeSpec]


@dataclass
class Tally:
    """What became of a video's passes."""

    computed: list[int] = field(default_factory=list)
    skipped: list[int] = field(default_factory=list)
    """The step of each pass."""
    errors: list[float] = field(default_factory=list)
    """The relative error of each guess, as the next computed pass revealed it."""
    obstacle: str | None = None
    """Why none could be skipped."""


@dataclass
class Branch:
    """The passes that share a conditioning, such as guidance's positive prompt."""

    conditioning: Flat
    track: Track
    layout: Any = None
    dtypes: Sequence[torch.dtype] = ()

    def result(self, outputs: list[Tensor]) -> Any:
        return tree_unflatten([each.to(dtype) for each, dtype in zip(outputs, self.dtypes, strict=True)], self.layout)


class Skipper:
    """Branches skip a step together, since guidance magnifies any difference between their errors.

    `levels` has each step's noise level, and then where the last one ends. `limit` is the relative error allowed in a
    guess. `agree` turns this process's wish to skip into the decision, where several must compute together.
    """

    def __init__(
        self, levels: Sequence[float], limit: float, tally: Tally, agree: Callable[[bool], bool] = bool
    ) -> None:
        self.levels, self.limit, self.tally, self.agree = levels, limit, tally, agree
        if len(levels) - 1 < SHORTEST_RUN:
            tally.obstacle = f"a run of fewer than {SHORTEST_RUN} steps is too short to gain"
        elif len(set(levels[:-1])) < len(levels) - 1:
            tally.obstacle = "the scheduler visits a noise level twice"
        self._step, self._skipping = -1, False
        self._waiting: list[Branch] = []
        self._seen: list[Branch] = []

    def __call__(self, step: int, conditioning: Any, compute: Callable[[], Any]) -> Any:
        """`compute()`, or a guess at it. `conditioning` is all of its input that should not change between steps."""
        if self.tally.obstacle or not max(self._step, 0) <= step < len(self.levels) - 1:
            self.tally.computed.append(step)
            return compute()
        branch = self._branch(step, tree_flatten(conditioning))
        if self.agree(self._skipping and step < branch.track.due):
            self.tally.skipped.append(step)
            return branch.result(branch.track.guess(step))
        self.tally.computed.append(step)
        result = compute()
        outputs, branch.layout = tree_flatten(result)
        if not all(isinstance(each, Tensor) and each.is_floating_point() and each.ndim for each in outputs):
            self.tally.obstacle = "the model returns more than its prediction"
            return result
        branch.dtypes = [each.dtype for each in outputs]
        outputs, errors = branch.track.learn(step, outputs)
        self.tally.errors += errors
        return branch.result(outputs) if errors else result

    def _branch(self, step: int, conditioning: Flat) -> Branch:
        """Each of the last step's branches continues at most once, and one that does not is forgotten."""
        if step != self._step:
            self._step, self._waiting, self._seen = step, self._seen, []
            self._skipping = all(step < branch.track.due for branch in self._waiting)
        at = next((at for at, each in enumerate(self._waiting) if _same(each.conditioning, conditioning)), None)
        self._seen.append(Branch(conditioning, Track(self.levels, self.limit)) if at is None else self._waiting.pop(at))
        return self._seen[-1]


def _same(a: Flat, b: Flat) -> bool:
    """An object of any other kind may hold state, such as a cache that the pass would fill, so it equals nothing."""

    def equal(x: Any, y: Any) -> bool:
        if isinstance(x, Tensor) and isinstance(y, Tensor):
            return x is y or (x.device == y.device and torch.equal(x, y))
        return type(x) is type(y) and isinstance(x, Number | str | None) and x == y

    return a[1] == b[1] and all(map(equal, a[0], b[0]))
