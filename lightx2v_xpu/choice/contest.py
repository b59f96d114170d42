"""Kernels on one and the same call: which are right, and how fast."""

import math
from collections.abc import Callable, Mapping

import torch
from torch import Tensor

from lightx2v_xpu.choice.operation import Standings, Verdict
from lightx2v_xpu.choice.timing import Rival, race, seconds
from lightx2v_xpu.errors import is_device_lost

# A race lasts at least BUDGET seconds. It has ROUNDS rounds, unless those would outlast PATIENCE.
BUDGET, PATIENCE = 0.15, 1.0
ROUNDS = 5
# A kernel this far behind, on a call this long, gets no more rounds.
HOPELESS, TELLING_SECONDS = 2.0, 0.02


def contest[R](
    calls: Mapping[str, Callable[[], R]], device: torch.device, exact: Tensor, spot: Callable[[R], Tensor], slack: float
) -> Standings:
    """Run each call, and time those that are right.

    `spot` takes from a result the part that `exact` states, on the CPU. A right result is at most twice as far from
    it as the best one, plus a relative error of `slack`.
    """
    errors, faults = {}, {}
    for name, call in calls.items():
        try:
            errors[name] = _error(spot(call()), exact)
        except Exception as error:
            if is_device_lost(error):  # Every later kernel would fail too, through no fault of its own.
                raise
            faults[name] = Verdict.of(error)

    representative = bool(exact.isfinite().all())
    if representative and errors:
        # Hard inputs cost every kernel accuracy, so the best of them sets the standard.
        limit = 2 * min(*errors.values(), 0.1) + slack
        for name, distance in errors.items():
            if distance > limit:
                faults[name] = Verdict(f"it gave wrong values, with a relative error of {distance:.2g}")
    rivals = {name: Rival(call) for name, call in calls.items() if name not in faults}
    return Standings(times(rivals, device), faults, representative)


def _error(out: Tensor, exact: Tensor) -> float:
    error = float((out.cpu().double() - exact).norm() / exact.double().norm().clamp(min=1e-30))
    return error if math.isfinite(error) else math.inf


def times(rivals: Mapping[str, Rival], device: torch.device) -> dict[str, float]:
    """Each warm rival's lower quartile: other work on the machine only ever adds time."""
    if not rivals:
        return {}
    taken = {name: seconds(rival, device) for name, rival in rivals.items()}
    limit = max(HOPELESS * min(taken.values()), TELLING_SECONDS)
    # One interruption must not put a kernel out.
    doubtful = [name for name, first in taken.items() if limit < first < PATIENCE]
    taken |= {name: min(taken[name], seconds(rivals[name], device)) for name in doubtful}
    close = {name: rival for name, rival in rivals.items() if taken[name] <= limit}
    if len(close) > 1:
        rounds = min(math.ceil(PATIENCE / sum(taken[name] for name in close)), ROUNDS)
        for name, samples in race(close, device, BUDGET, rounds).items():
            taken[name] = sorted([taken[name], *samples])[len(samples) // 4]
    return taken
