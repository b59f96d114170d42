"""Error control: plan, run, verify, and retry with more blocks or give up."""

import math
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from lightx2v_xpu import backends
from lightx2v_xpu.attention import dispatch
from lightx2v_xpu.attention.layer_state import Budget, Outcome
from lightx2v_xpu.attention.sparse import check, stages
from lightx2v_xpu.attention.sparse.costs import timed
from lightx2v_xpu.attention.sparse.layout import lay_out
from lightx2v_xpu.attention.sparse.stages import Attended, Job, Prepared
from lightx2v_xpu.backends.contract import Call
from lightx2v_xpu.backends.sparse_contract import TINY, Limits, Unpacked
from lightx2v_xpu.choice import TORCH
from lightx2v_xpu.choice.chooser import is_capturing
from lightx2v_xpu.errors import is_out_of_memory

MIN_TOLERANCE, MIN_INT8_TOLERANCE = 0.006, 0.01
# With fewer tokens, most blocks touch one another.
MIN_TOKENS = 2048
# A tolerance is tried if it would pay with the share of blocks that video tokens typically need at it.
TYPICAL_TOLERANCES, TYPICAL_DENSITIES = (0.02, 0.05, 0.1), (0.7, 0.4, 0.2)
# A plan aims at this share of the squared tolerance, less this many spoiled rows. A retry aims lower.
AIM, RETRY_AIM, SPARE_ROWS = 0.64, 0.55, 5
# A check computes enough rows to expect so many spoiled ones, if they used up the budget.
SURE_ROWS = 6
# Its rounds, and how many times larger each is than the last.
ROUNDS, GROWTH = 2, 3
# Its margin is the sum of so many standard errors, this share of the error that it has mended, since more of that
# kind may be left, and so many spoiled rows.
STANDARD_ERRORS, MENDED_SHARE, UNSEEN_ROWS = 2.5, 0.12, 4
# A sample seldom holds the worst rows, so the reported error leans towards the plan's, by at most so many standard
# errors.
MOST_RAISED = 1.5
# There is a second round unless the squared error is this many times too large.
HOPELESS = 2.0
RETRIES = 2
# Q and K stay in 16 bits if int8 would take more than this share of the aim.
ROUNDING_SHARE = 0.7

TOO_SMALL = "too small to gain from a tolerance"
NO_GAIN = "nothing to gain within the tolerance"
FAILED = "the approximation failed its error check"


class Figures(NamedTuple):
    """`Plan.figures`, on the host."""

    errors: np.ndarray
    skipped: np.ndarray
    rounding: float
    good: bool
    row: float

    @staticmethod
    def of(figures: Tensor) -> "Figures":
        errors, skipped = figures.numpy().T
        return Figures(errors[:-2], skipped[:-2], float(errors[-2]), bool(skipped[-2]), float(errors[-1]))

    @property
    def density(self) -> float:
        return 1 - float(self.skipped.sum())


class Checked(NamedTuple):
    errors: np.ndarray
    """[H]: squared, and relative to the whole output."""
    error: float
    """The whole of it, to report."""
    bound: float
    """The same, with a safety margin."""


def declined(call: Call, budget: Budget) -> str | None:
    """Why `call` runs exact whatever its values are and whichever kernel serves it, or None."""
    queries, keys = call.q.shape[1], call.k.shape[1]
    if budget.tolerance < MIN_TOLERANCE:
        return f"a tolerance below {MIN_TOLERANCE} runs exact"
    if min(queries, keys) < MIN_TOKENS:
        return TOO_SMALL
    if call.need_lse:
        return "calls that return the log-sum-exp run exact"
    if budget.grid is not None and math.prod(budget.grid) != queries and (call.causal or queries != keys):
        return "text tokens that cannot be set apart keep the call exact"
    if is_capturing(call.q.device):
        return "an error cannot be checked during graph capture"
    return None


def approximate(call: Call, budget: Budget, name: str | None) -> tuple[Tensor, Outcome] | str:
    """One sample's attention within the budget, on the back end `name` or the fastest; or why it has to be exact."""
    try:
        return _approximate(call, budget, name)
    except (RuntimeError, MemoryError) as error:
        if is_out_of_memory(error):
            return "there was too little memory for the reordered copies of Q, K and V"
        raise


def _approximate(call: Call, budget: Budget, name: str | None) -> tuple[Tensor, Outcome] | str:
    kernel, tolerance = name or dispatch.block_list_backend(call) or TORCH, budget.tolerance
    if kernel == TORCH:
        return "PyTorch's attention is always exact"
    backend = backends.get(kernel)
    int8 = backend.takes_int8(call.q.device) and tolerance >= MIN_INT8_TOLERANCE
    job = Job(call, lay_out(call, budget), backend, check.passes_for(call, int8))
    extra_rows = first_share(call, tolerance) - stages.CHECKED_SHARE
    costs = timed(job, int8, name).plus(extra_rows)
    if costs.prepare + costs.after_preparing(float(np.interp(tolerance, TYPICAL_TOLERANCES, TYPICAL_DENSITIES))) > 1:
        return TOO_SMALL

    prepared = stages.prepare(job, int8)
    limits = Limits(AIM * tolerance**2, SPARE_ROWS / call.q.shape[1], costs.highest_density, ROUNDING_SHARE)
    attended, figures = _attend(job, prepared, limits)
    if int8 and figures.rounding > limits.rounding * limits.error:
        job, int8 = job._replace(passes=check.passes_for(call, False)), False
        costs = timed(job, int8, name).plus(extra_rows)
        prepared.curves.table[:, -1, 2] = 0
        hoped = stages.choose(job, prepared.curves, limits)
        if costs.prepare + costs.after_preparing(Figures.of(hoped.figures.cpu()).density) < 1:
            del prepared, attended
            prepared = stages.prepare(job, int8)
            attended, figures = _attend(job, prepared, limits._replace(density=costs.highest_density))
    if not figures.good:
        return NO_GAIN

    for retries_left in range(RETRIES, -1, -1):
        unpacked = stages.unpack(job, prepared, attended)
        checked = _verify(job, unpacked, figures, tolerance)
        if checked.bound <= tolerance**2:
            error = math.sqrt(checked.error)
            return unpacked.out, Outcome(kernel, None, figures.density, "int8" if int8 else "16-bit", error)
        if not (retries_left and figures.skipped.any() and math.isfinite(checked.bound)):
            break
        del unpacked
        # Each head's curve is raised to what was measured. The last retry, or one with no curve, skips nothing.
        seen = checked.errors * (checked.bound / checked.errors.sum()) - figures.rounding / len(checked.errors)
        factors = np.maximum(seen / (figures.errors + TINY), 1).astype(np.float32)
        prepared.curves.table[:, :-1, 3] *= torch.from_numpy(factors).to(call.q.device)[:, None]
        aim = RETRY_AIM if retries_left > 1 and figures.errors.any() else 0
        attended, figures = _attend(
            job, prepared, Limits(aim * tolerance**2 + TINY, limits.spare_rows, 2, math.inf), attended
        )
    return FAILED


def _attend(job: Job, prepared: Prepared, limits: Limits, earlier: Attended | None = None) -> tuple[Attended, Figures]:
    """The kernel is launched before the host reads the plan, so that a GPU never waits for it."""
    plan, device = stages.choose(job, prepared.curves, limits, earlier and earlier.levels[0]), job.call.q.device
    figures, copied = plan.figures.to("cpu", non_blocking=True), None
    if device.type != "cpu":
        copied = torch.accelerator.current_stream(device).record_event()
    attended = stages.attend(job, prepared, plan.levels, earlier)
    if copied is not None:
        copied.synchronize()
    return attended, Figures.of(figures)


def _verify(job: Job, unpacked: Unpacked, figures: Figures, tolerance: float) -> Checked:
    """The rows that a round computes are exact from then on, so the next round starts afresh with less error."""
    queries = job.call.q.shape[1]
    planned, share = figures.errors.sum() + figures.rounding, first_share(job.call, tolerance)
    row = figures.row / queries if figures.skipped.any() else 0
    for turn in range(ROUNDS):
        errors, chances, sizes = stages.verify(job, unpacked, share * GROWTH**turn, turn * 1009)
        errors = errors / (sizes.sum() + TINY)
        others = errors / chances - errors
        by_head = others.sum(1)
        seen = float(by_head.sum())
        deviation = math.sqrt(max(np.square(others).sum() - np.square(by_head).sum() / others.shape[1], 0))
        margin = STANDARD_ERRORS * deviation + MENDED_SHARE * float(errors.sum()) + UNSEEN_ROWS * row
        checked = Checked(by_head, min(max(seen, (seen + planned) / 2), seen + MOST_RAISED * deviation), seen + margin)
        if not tolerance**2 < checked.bound or seen - deviation > HOPELESS * tolerance**2:
            break
    return checked


def first_share(call: Call, tolerance: float) -> float:
    """Of the rows, in a check's first round. Where a few spoiled rows would use up the budget, it takes more."""
    return min(max(stages.CHECKED_SHARE, SURE_ROWS / (tolerance**2 * call.q.shape[1] * call.q.shape[2])), 1 / 2)
