"""The check on every approximate result.

Fresh rows are computed exactly from the caller's own tensors. The error that a sample can miss is estimated
beside them, from the mass that was guessed in every row.
"""

import math
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from lightx2v_xpu.attention.approx.order import scattered
from lightx2v_xpu.attention.approx.parts import merge, result_rows, rows_of
from lightx2v_xpu.attention.approx.probe import attend_rows
from lightx2v_xpu.attention.approx.replay import Graphs, constant, together
from lightx2v_xpu.attention.approx.sparse import Estimate
from lightx2v_xpu.attention.approx.survey import Survey
from lightx2v_xpu.attention.approx.tails import rare_key_error
from lightx2v_xpu.backends.contract import QUERY_BLOCK, Backend, Call, Result

# Wide, because errors have a heavy tail: a sample that misses it also underrates its own spread.
STANDARD_ERRORS = 3.0
# Measured errors of peaked heads are typically this many times what normal scores would give.
TAIL_FACTOR = 2.0
# The first round checks one row in this many. What a sample can tell depends on its size alone, so that has a limit.
ONE_IN, ENOUGH_ROWS = 64, 12288
ROWS_STEP = 2 * QUERY_BLOCK
# Each round's size, in first rounds. They go on while the limit is within the margin, unless the error is hopeless.
ROUNDS, HOPELESS = (1, 2, 4), 3
# Chances are whole numbers of this fraction of the mean, because sums of integers repeat exactly on a GPU.
TICKETS = 64
FINE = 2**24


class Audit(NamedTuple):
    error: float
    bound: float
    """The error with its safety margin."""


class Risks(NamedTuple):
    """All that the draw reads: the fields of `Estimate` and `Survey` with these names, and the number of keys."""

    figures: Tensor
    weight: Tensor | None
    score_variance: Tensor
    value_variance: Tensor
    keys: int


class Draw(NamedTuple):
    rows: tuple[Tensor, ...]
    """[R, H] for each round."""
    weights: tuple[Tensor, ...]
    """What turns a row's squared error into its part of the relative error of the rows that are not checked."""
    rare: Tensor


def audit(
    graphs: Graphs, backend: Backend, call: Call, text: Result | None, found: Survey, estimate: Estimate, limit: float
) -> Audit:
    """The relative error of `estimate`, the attention of `call` merged with `text`. It mends the rows it checks."""
    out, call = estimate.out, call._replace(need_lse=text is not None)
    risks = Risks(*estimate[1:], found.score_variance, found.value_variance, call.k.shape[1])
    drawn = graphs.run(_draw, risks)
    checked, weighted_total, weighted_variance = 0, 0.0, 0.0
    for rows, weights in zip(drawn.rows, drawn.weights, strict=True):
        exact = merge(attend_rows(backend, call, rows), result_rows(text, rows)).out
        errors = torch.linalg.vector_norm(rows_of(out, rows) - exact, dim=-1)[0].square_().mul_(weights)
        out.scatter_(1, rows[None, :, :, None].expand_as(exact), exact.to(out.dtype))
        variance, mean, rare = map(sum, torch.stack((*torch.var_mean(errors, 0, correction=0), drawn.rare)).tolist())
        # The rounds' estimates are averaged, each by its number of rows.
        checked += len(errors)
        weighted_total += len(errors) ** 2 * mean
        weighted_variance += len(errors) ** 3 * variance
        total, margin = weighted_total / checked, STANDARD_ERRORS * math.sqrt(weighted_variance) / checked
        if not abs(total - limit**2) < min(margin, (HOPELESS * limit) ** 2):
            break
    return Audit(math.sqrt(total), math.sqrt(max(total + margin, TAIL_FACTOR * rare)))


def _draw(risks: Risks) -> Draw:
    size, guessed = risks.figures
    exposure = guessed if risks.weight is None else guessed * risks.weight
    parts = torch.stack((size, size * exposure, exposure))
    totals = parts.sum(2, keepdim=True)

    def model() -> tuple[Tensor, Tensor]:
        size_of_all, mass = totals[0].sum(), totals[2, :, 0]
        typical = (exposure * guessed).sum(1) / mass.clamp(min=1e-30)
        rates = rare_key_error(typical, risks.score_variance, risks.keys)
        return size_of_all, mass * risks.value_variance * rates / size_of_all

    steps = max(round(min(size.numel() / ONE_IN, ENOUGH_ROWS) / len(size) / ROWS_STEP), 1)
    counts = tuple(ROWS_STEP * steps * multiple for multiple in ROUNDS)
    (rows, stands_for), (size_of_all, rare) = together(partial(_pick, parts, totals, counts), model)
    return Draw(rows.T.split(counts), (stands_for.sub_(1).clamp_(min=0) / size_of_all).T.split(counts), rare)


def _pick(parts: Tensor, totals: Tensor, counts: tuple[int, ...]) -> tuple[Tensor, Tensor]:
    """Rows [H, sum of counts], one from each equal share of the tickets, and how many rows each stands for.

    A quarter of a row's chance is even, and a quarter follows each of its `parts`, [3, H, L].
    """
    shares = (parts / totals).nan_to_num_(0, 0, 0).sum(0)
    tickets = shares.mul_(TICKETS * shares.shape[1]).add_(TICKETS).long()
    places, sizes = _strata(counts, tickets.device)

    def marks() -> tuple[Tensor, Tensor]:
        total = tickets.sum(1, keepdim=True)
        return total / sizes, places * total // FINE

    # A GPU is slow to scan a few long rows.
    ends, (stratum, before_end) = together(lambda: tickets.view(-1).cumsum(0).view_as(tickets), marks)
    rows = torch.searchsorted(ends, ends[:, -1:] - before_end)
    return rows, stratum / tickets.gather(1, rows)


@constant
def _strata(counts: tuple[int, ...], device: torch.device) -> tuple[Tensor, Tensor]:
    """For the draws of all rounds: where each falls, out of FINE, and how many its round has."""
    places = torch.cat([scattered(count, FINE, device) for count in counts])
    return places, torch.from_numpy(np.repeat(counts, counts)).to(device, torch.float32)
