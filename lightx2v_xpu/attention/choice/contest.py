"""Back ends on one and the same call: which are right, and how fast."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from lightx2v_xpu.attention.choice.check import Verdict
from lightx2v_xpu.attention.choice.probe import spot
from lightx2v_xpu.attention.choice.timing import Rival, race, seconds
from lightx2v_xpu.backends import reference
from lightx2v_xpu.backends.contract import Call, Result

Runner = Callable[[str, Call], Result]

SPOT_ROWS = 32
EPSILONS = 4
# A race lasts at least BUDGET seconds. It has ROUNDS rounds, unless those would outlast PATIENCE.
BUDGET, PATIENCE = 0.15, 1.0
ROUNDS = 5
# A back end this far behind, on a call this long, gets no more rounds.
HOPELESS, TELLING_SECONDS = 2.0, 0.02


class Standings(NamedTuple):
    seconds: dict[str, float]
    """Of the back ends that were right."""
    faults: dict[str, Verdict]
    representative: bool
    """False if the call's own result is not finite. Then nothing was verified, and the times may be unusual."""


def contest(names: Sequence[str], call: Call, run: Runner) -> Standings:
    rows = torch.linspace(0, call.q.shape[1] - 1, SPOT_ROWS, dtype=torch.float64, device="cpu").long()
    exact = reference.attend(spot(call, rows), torch.float32).out
    errors, faults = {}, {}
    for name in names:
        try:
            errors[name] = _error(run(name, call).out[-1:, rows, -exact.shape[2] :], exact)
        except Exception as error:
            faults[name] = Verdict.of(error)

    representative = bool(exact.isfinite().all())
    if representative and errors:
        # Hard inputs cost every back end accuracy, so the best of them sets the standard.
        limit = 2 * min(*errors.values(), 0.1) + EPSILONS * torch.finfo(call.v.dtype).eps
        for name, distance in errors.items():
            if distance > limit:
                faults[name] = Verdict(f"it gave wrong values, with a relative error of {distance:.2g}")
    rivals = {name: Rival(partial(run, name, call)) for name in names if name not in faults}
    return Standings(_times(rivals, call.q.device), faults, representative)


def _error(out: Tensor, exact: Tensor) -> float:
    error = float((out.cpu().double() - exact).norm() / exact.double().norm().clamp(min=1e-30))
    return error if math.isfinite(error) else math.inf


def _times(rivals: dict[str, Rival], device: torch.device) -> dict[str, float]:
    """Each one's lower quartile: other work on the machine only ever adds time."""
    if not rivals:
        return {}
    times = {name: seconds(rival, device) for name, rival in rivals.items()}
    limit = max(HOPELESS * min(times.values()), TELLING_SECONDS)
    # One interruption must not put a back end out.
    doubtful = [name for name, taken in times.items() if limit < taken < PATIENCE]
    times |= {name: min(times[name], seconds(rivals[name], device)) for name in doubtful}
    close = {name: rival for name, rival in rivals.items() if times[name] <= limit}
    if len(close) > 1:
        rounds = min(math.ceil(PATIENCE / sum(times[name] for name in close)), ROUNDS)
        for name, samples in race(close, device, BUDGET, rounds).items():
            times[name] = sorted([times[name], *samples])[len(samples) // 4]
    return times
