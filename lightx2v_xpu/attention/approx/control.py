"""Error control: plan from a forecast, run, audit, and tighten or give up."""

import math
from contextlib import nullcontext
from functools import partial
from statistics import fmean
from typing import NamedTuple

import torch
from torch import Tensor

from lightx2v_xpu import backends
from lightx2v_xpu.attention import exact
from lightx2v_xpu.attention.approx.audit import Audit, Risks, audit
from lightx2v_xpu.attention.approx.forecast import Forecast, forecast
from lightx2v_xpu.attention.approx.limits import has_text, is_brief, rows_worth
from lightx2v_xpu.attention.approx.packing import Packing, Unread, pack_call
from lightx2v_xpu.attention.approx.parts import lse_of, select, without_idle_mask
from lightx2v_xpu.attention.approx.plan import Plan, cheapest, tighter
from lightx2v_xpu.attention.approx.replay import Graphs, graphs_for, together
from lightx2v_xpu.attention.approx.slots import Number
from lightx2v_xpu.attention.approx.sparse import Pass, carry_out, complete, select_blocks
from lightx2v_xpu.attention.approx.survey import Survey
from lightx2v_xpu.attention.layer_state import Budget, Grid, Outcome
from lightx2v_xpu.backends.contract import Backend, Call, Result

MIN_INT8_TOLERANCE = 0.01
# A plan aims this far inside the budget, so that its audit, margin included, nearly always passes.
AIM = 0.93
# A rare key spoils a whole row, and an audit seldom sees it. Where the budget is worth N spoiled rows, a plan leaves
# room for the first number times sqrt(N) of them, and the second number besides.
SPARE_DEVIATIONS, SPARE_ROWS = 1.5, 6
# The slowest plan worth starting on, relative to exact attention.
WORTH_TRYING = 0.92
ATTEMPTS = 3


class Sample(NamedTuple):
    out: Tensor | None
    """None if the sample has to run exact."""
    outcome: Outcome


class Staged(NamedTuple):
    """All that `_prepare` reads."""

    backend: Backend
    call: Unread
    text: Result | None
    grid: Grid | None
    int8: bool
    aim: Number
    wagers: bool
    """Whether the usual attempt is issued before the plan is read, so that the GPU never waits for the host."""


class Prepared(NamedTuple):
    packing: Packing
    calls: dict[bool, Call]
    """On the packed tensors, by whether Q and K are int8."""
    text: Result | None
    """With the centre's scores taken off."""
    found: Survey
    expected: Forecast
    plan: Plan
    wager: Pass | None
    """The plan carried out if it is to run in int8, as it nearly always is, and otherwise a pass over no blocks."""


class Attempt(NamedTuple):
    done: Pass
    out: Tensor | None
    """None if it failed its audit."""
    audit: Audit


def attend_within(name: str, call: Call, budget: Budget) -> tuple[Result, Outcome]:
    """Attention with each sample's relative error within the budget, as far as an audit can tell."""
    outs, outcomes, kind, batch = [], [], call.q.device.type, call.q.shape[0]
    with torch.autocast(kind, enabled=False) if torch.is_autocast_enabled(kind) else nullcontext():
        for b in range(batch):
            sample = call if batch == 1 else select(call, batch=slice(b, b + 1))
            out, outcome = _joint(name, sample, budget)
            outs.append(exact.run(name, sample).out if out is None else out)
            outcomes.append(outcome)
    worst = max(outcomes, key=lambda outcome: outcome.error)
    density = fmean(outcome.density for outcome in outcomes)
    return Result(outs[0] if len(outs) == 1 else torch.cat(outs), None), worst._replace(density=density)


def _aim(call: Call, tolerance: float) -> float:
    rows = rows_worth(call, tolerance)
    return AIM * tolerance * math.sqrt(rows / (rows + SPARE_DEVIATIONS * math.sqrt(rows) + SPARE_ROWS))


def _joint(name: str, call: Call, budget: Budget) -> Sample:
    """Text rows and text keys go through exact calls of their own."""
    if budget.grid is None or not has_text(call, budget):
        return _video(name, call, None, budget)
    frames, height, width = budget.grid
    video = slice(budget.start, budget.start + frames * height * width)
    tokens = torch.arange(call.q.shape[1], device=call.q.device)
    words = torch.cat((tokens[: video.start], tokens[video.stop :]))
    to_text = exact.run(name, select(call, rows=video, keys=words))
    from_text = exact.run(name, select(call, rows=words)).out  # After the audit, the GPU would wait for its launch.
    middle, outcome = _video(name, select(call, rows=video, keys=video), to_text, budget)
    if middle is None:
        return Sample(None, outcome)
    return Sample(torch.cat((from_text[:, : video.start], middle, from_text[:, video.start :]), dim=1), outcome)


def _video(name: str, call: Call, text: Result | None, budget: Budget) -> Sample:
    backend, call = backends.get(name), without_idle_mask(call)
    int8 = backend.takes_int8(call.q.device) and budget.tolerance >= MIN_INT8_TOLERANCE
    # A mask is indexed by position, and reordering it would take L x L memory.
    grid = None if call.mask is not None or call.causal else budget.grid
    aim = Number(_aim(call, budget.tolerance))  # One graph serves every tolerance.
    staged = Staged(backend, Unread.of(call), text, grid, int8, aim, int8 and is_brief(call))
    with graphs_for(staged, call.q.device) as graphs:
        return _attempts(graphs, backend, call, text, graphs.run(_prepare, staged), budget.tolerance)


def _prepare(staged: Staged) -> Prepared:
    backend, call, text, grid, with_int8, aim, wagers = staged
    packing = pack_call(call, grid, with_int8)
    if text is not None:
        text = Result(text.out, lse_of(text) - packing.centre_scores())
    calls = {int8: packing.as_call(int8) for int8 in sorted({False, with_int8})}
    found, expected = forecast(backend, packing, calls[with_int8], text)
    plan = cheapest(expected, aim.value, tuple(calls))
    wager = None
    if wagers:
        chosen, usual = together(
            partial(select_blocks, calls[True], packing, found, plan), partial(plan.runs_int8_within, WORTH_TRYING)
        )
        chosen.blocks.counts.mul_(usual)
        wager = carry_out(backend, calls[True], found, chosen)
    return Prepared(packing, calls, text, found, expected, plan, wager)


def _attempts(
    graphs: Graphs, backend: Backend, call: Call, text: Result | None, prepared: Prepared, tolerance: float
) -> Sample:
    """A failed audit adds blocks to what the kernel has done, so no block is computed twice."""
    packing, calls, centred_text, found, expected, plan, wager = prepared

    def check(done: Pass) -> Attempt:
        out, figures, weight = complete(packing, done, centred_text, call.v.dtype)
        risks = Risks(figures, weight, found.score_variance, expected.value_variance, packing.keys)
        checked = audit(graphs, backend, call, text, out, risks, tolerance)
        return Attempt(done, out if checked.bound <= tolerance else None, checked)

    latest = None
    if wager is not None:
        plan = plan._replace(figures=plan.figures.to("cpu", non_blocking=True))  # The audit waits for this copy too.
        latest = check(wager)
    outline = plan.outline()
    if outline.time > WORTH_TRYING:
        return Sample(None, Outcome(backend.name, "nothing to gain within the tolerance"))
    packed = calls[outline.int8]

    def attempt(plan: Plan, earlier: Pass | None) -> Attempt:
        chosen = select_blocks(packed, packing, found, plan, earlier)
        return check(carry_out(backend, packed, found, chosen, earlier))

    if latest is None or not outline.int8:
        latest = attempt(plan, None)
    for _ in range(ATTEMPTS - 1):
        if latest.out is not None:
            break
        plan = tighter(expected, outline.lowered(latest.audit.bound, _aim(call, tolerance)), plan, outline.int8)
        earlier, outline = outline, plan.outline()
        if outline.density <= earlier.density:
            break
        latest = attempt(plan, latest.done)
    if latest.out is None:
        return Sample(None, Outcome(backend.name, "the approximation failed its error check"))
    precision = "int8" if outline.int8 else "16-bit"
    return Sample(latest.out, Outcome(backend.name, None, outline.density, precision, latest.audit.error))
