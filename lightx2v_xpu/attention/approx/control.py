"""Error control: plan from a forecast, run, audit, and tighten or give up."""

import math
from statistics import fmean
from typing import NamedTuple

import torch
from torch import Tensor

from lightx2v_xpu import backends
from lightx2v_xpu.attention import exact
from lightx2v_xpu.attention.approx.audit import audit
from lightx2v_xpu.attention.approx.forecast import Forecast, forecast
from lightx2v_xpu.attention.approx.packing import Packing, pack_call
from lightx2v_xpu.attention.approx.parts import lse_of, merge, select, without_idle_mask
from lightx2v_xpu.attention.approx.plan import cheapest, tighter
from lightx2v_xpu.attention.approx.replay import replayed
from lightx2v_xpu.attention.approx.sparse import Selection, complete, select_blocks
from lightx2v_xpu.attention.approx.survey import Survey, survey
from lightx2v_xpu.attention.site import Budget, Grid, Outcome
from lightx2v_xpu.backends.contract import Backend, Call, Result

MIN_TOLERANCE = 0.006
MIN_INT8_TOLERANCE = 0.01
MIN_TOKENS = 4096
# Below this much work in a sample, the launches for planning cost more than they can save.
MIN_FLOPS = {"cpu": 0, "xpu": 5e11, "cuda": 5e12}
# A plan aims this far inside the budget, so that its audit, margin included, nearly always passes.
AIM = 0.9
# The slowest plan worth starting on, relative to exact attention.
WORTH_TRYING = 0.92
ATTEMPTS = 3


class Sample(NamedTuple):
    out: Tensor | None
    """None if the sample has to run exact."""
    outcome: Outcome


class Prepared(NamedTuple):
    """All that precedes the kernel."""

    packing: Packing
    calls: dict[bool, Call]
    """On the packed tensors, by whether Q and K are int8."""
    text: Result | None
    """With the centre's scores taken off."""
    found: Survey
    expected: Forecast
    chosen: Selection


def declined(call: Call, budget: Budget) -> str | None:
    """Why `call` runs exact whatever its values are, or None."""
    _, queries, heads, dim = call.q.shape
    keys = call.k.shape[1]
    if budget.tolerance < MIN_TOLERANCE:
        return f"a tolerance below {MIN_TOLERANCE} runs exact"
    if min(queries, keys) < MIN_TOKENS or 4 * queries * keys * heads * dim < MIN_FLOPS.get(call.q.device.type, 0):
        return "too small to gain from a tolerance"
    if call.need_lse:
        return "calls that return the log-sum-exp run exact"
    if _has_text(call, budget) and (call.causal or queries != keys):
        return "text tokens that cannot be set apart keep the call exact"
    return None


def attend_within(name: str, call: Call, budget: Budget) -> tuple[Result, Outcome]:
    """Attention with each sample's relative error within the budget, as far as an audit can tell."""
    outs, outcomes = [], []
    with torch.autocast(call.q.device.type, enabled=False):
        for b in range(len(call.q)):
            sample = select(call, batch=slice(b, b + 1))
            out, outcome = _joint(name, sample, budget)
            outs.append(exact.run(name, sample).out if out is None else out)
            outcomes.append(outcome)
    worst = max(outcomes, key=lambda outcome: outcome.error)
    density = fmean(outcome.density for outcome in outcomes)
    return Result(outs[0] if len(outs) == 1 else torch.cat(outs), None), worst._replace(density=density)


def _has_text(call: Call, budget: Budget) -> bool:
    return budget.grid is not None and budget.grid[0] * budget.grid[1] * budget.grid[2] != call.q.shape[1]


def _joint(name: str, call: Call, budget: Budget) -> Sample:
    """Text rows and text keys go through exact calls of their own."""
    if budget.grid is None or not _has_text(call, budget):
        return _video(name, call, None, budget)
    frames, height, width = budget.grid
    video = slice(budget.start, budget.start + frames * height * width)
    tokens = torch.arange(call.q.shape[1], device=call.q.device)
    words = torch.cat((tokens[: video.start], tokens[video.stop :]))
    to_text = exact.run(name, select(call, rows=video, keys=words))
    middle, outcome = _video(name, select(call, rows=video, keys=video), to_text, budget)
    if middle is None:
        return Sample(None, outcome)
    from_text = exact.run(name, select(call, rows=words)).out
    return Sample(torch.cat((from_text[:, : video.start], middle, from_text[:, video.start :]), dim=1), outcome)


def _video(name: str, call: Call, text: Result | None, budget: Budget) -> Sample:
    backend, call = backends.get(name), without_idle_mask(call)
    int8 = backend.takes_int8(call.q.device) and budget.tolerance >= MIN_INT8_TOLERANCE
    # A mask is indexed by position, and reordering it would take L x L memory.
    grid = None if call.mask is not None or call.causal else budget.grid
    aim = call.q.new_full((), AIM * budget.tolerance, dtype=torch.float32)
    with replayed(_prepare, backend, call, text, grid, int8, aim) as prepared:
        return _carry_out(backend, call, text, prepared, budget.tolerance)


def _prepare(backend: Backend, call: Call, text: Result | None, grid: Grid | None, int8: bool, aim: Tensor) -> Prepared:
    packing = pack_call(call, grid, int8)
    if text is not None:
        centre_scores = [call.q[0, :, h].float() @ centre for h, centre in enumerate(packing.centre * call.scale)]
        text = Result(text.out, lse_of(text) - torch.stack(centre_scores, dim=1))
    calls = {precision: packing.as_call(precision) for precision in ((False, True) if int8 else (False,))}
    found = survey(packing)
    expected = forecast(backend, packing, calls, found, text)
    plan = cheapest(expected, aim, tuple(calls))
    return Prepared(packing, calls, text, found, expected, select_blocks(packing, found, plan))


def _carry_out(backend: Backend, call: Call, text: Result | None, prepared: Prepared, tolerance: float) -> Sample:
    """A failed audit adds blocks to what the kernel has done, so no block is computed twice."""
    packing, calls, centred_text, found, expected, chosen = prepared
    outline, kept = chosen.plan.outline(), None
    if outline.time > WORTH_TRYING:
        return Sample(None, Outcome(backend.name, "nothing to gain within the tolerance"))
    for _ in range(ATTEMPTS):
        kept = merge(backend.run(calls[outline.int8]._replace(blocks=chosen.blocks)), kept)
        estimate = complete(packing, chosen, kept, centred_text)
        error, bound = audit(backend, call, text, found, estimate, tolerance)
        if bound <= tolerance:
            precision = "int8" if outline.int8 else "16-bit"
            return Sample(estimate.out, Outcome(backend.name, None, outline.density, precision, error))
        del estimate
        plan = tighter(expected, outline.error * AIM * tolerance / bound, chosen.plan, outline.int8)
        earlier, outline = outline, plan.outline()
        if outline.time == math.inf or outline.density <= earlier.density:
            break
        chosen = select_blocks(packing, found, plan, chosen)
    return Sample(None, Outcome(backend.name, "the approximation failed its error check"))
