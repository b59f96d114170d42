"""What happens to a checked call at run time: who serves it, and how exactly."""

import math
from collections.abc import Iterator
from contextlib import nullcontext

import torch

from lightx2v_xpu import backends
from lightx2v_xpu.attention import dispatch, exact, sparse
from lightx2v_xpu.attention.checks import unserved
from lightx2v_xpu.attention.layer_state import Budget, Outcome
from lightx2v_xpu.backends.contract import DTYPES, Call, Result, empty_result


def serve(call: Call, budget: Budget, backend: str | None) -> tuple[Result, Outcome]:
    reason = check_backend(call, backend)
    if not (call.q.numel() and call.k.numel()):
        return no_keys(call), Outcome(backend or "torch", "an empty call")
    declined = None
    if budget.tolerance and not reason and not (declined := sparse.declined(call, budget)):
        return _within(call, budget, backend)
    return _exactly(call, backend, reason, declined)


def _exactly(call: Call, backend: str | None, unserved: str | None, declined: str | None) -> tuple[Result, Outcome]:
    if backend is None:
        backend, unserved = ("torch", unserved) if unserved else dispatch.choose(call)
    return exact.run(backend, call), Outcome(backend, unserved or declined)


def _within(call: Call, budget: Budget, backend: str | None) -> tuple[Result, Outcome]:
    """Each sample has a budget of its own."""
    outs, outcomes, kind = [], [], call.q.device.type
    with torch.autocast(kind, enabled=False) if torch.is_autocast_enabled(kind) else nullcontext():
        for sample in [call] if len(call.q) == 1 else _samples(call):
            found = sparse.approximate(sample, budget, backend)
            if isinstance(found, str):
                result, outcome = _exactly(sample, backend, None, found)
                found = result.out, outcome
            outs.append(found[0])
            outcomes.append(found[1])
    worst = max(outcomes, key=lambda outcome: outcome.error)
    density = sum(outcome.density for outcome in outcomes) / len(outcomes)
    return Result(outs[0] if len(outs) == 1 else torch.cat(outs), None), worst._replace(density=density)


def _samples(call: Call) -> Iterator[Call]:
    for b in range(len(call.q)):
        q, k, v = (x[b : b + 1] for x in call[:3])
        yield call._replace(q=q, k=k, v=v, mask=None if call.mask is None else call.mask[b : b + 1])


def check_backend(call: Call, backend: str | None) -> str | None:
    """Raise if a named back end cannot serve `call`. Return why no kernel can, if that is so."""
    reason = unserved(call.q, call.k, call.v)
    if backend is not None and backend != "torch":
        if reason:
            raise (ValueError if call.q.dtype in DTYPES else TypeError)(f"backend {backend!r}: {reason}")
        if missing := backends.get(backend).missing(call.q.device):
            raise RuntimeError(f"backend {backend!r} cannot run on {call.q.device}: {missing}")
    return reason


def no_keys(call: Call) -> Result:
    out, lse = empty_result(call)
    return Result(out.zero_(), lse.fill_(-math.inf))
