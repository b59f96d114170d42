"""What happens to a checked call at run time: who serves it, and how exactly."""

import math

from lightx2v_xpu import backends
from lightx2v_xpu.attention import dispatch, exact
from lightx2v_xpu.attention.approx import control, limits
from lightx2v_xpu.attention.checks import unserved
from lightx2v_xpu.attention.layer_state import Budget, Outcome
from lightx2v_xpu.backends.contract import DTYPES, Call, Result, empty_result


def serve(call: Call, budget: Budget, backend: str | None) -> tuple[Result, Outcome]:
    reason = check_backend(call, backend)
    if not (call.q.numel() and call.k.numel()):
        return no_keys(call), Outcome(backend or "torch", "an empty call")
    declined = None
    if budget.tolerance and not reason and not (declined := limits.declined(call, budget)):
        name = backend or dispatch.block_list_backend(call) or "torch"
        if not (declined := limits.declined_on(name, call)):
            return control.attend_within(name, call, budget)
    if backend is None:
        backend, reason = ("torch", reason) if reason else dispatch.choose(call)
    return exact.run(backend, call), Outcome(backend, reason or declined)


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
