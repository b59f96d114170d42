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
from lightx2v_xpu.attention.approx.parts import head_numbers, merge, result_rows, rows_of
from lightx2v_xpu.attention.approx.probe import attend_rows
from lightx2v_xpu.attention.approx.replay import Graphs, constant, together
from lightx2v_xpu.attention.approx.tails import rare_key_error
from lightx2v_xpu.backends.contract import QUERY_BLOCK, Backend, Call, Result

# For each round: its size in first rounds, and the margin in standard errors. The first margin is wide, because errors
# have a heavy tail: a small sample that misses it also underrates its own spread.
ROUNDS = ((1, 3.0), (2, 2.5), (4, 2.0))
# Rounds go on while the limit is within the margin, unless the error is this many times the limit.
HOPELESS = 3
# The margin also allows for this many spoiled rows that no sample has seen, which counts in a small call.
UNSEEN_ROWS = 2
# Measured errors of peaked heads are typically this many times what normal scores would give.
TAIL_FACTOR = 2.0
# The first round checks one row in this many. What a sample can tell depends on its size alone, so that has a limit.
ONE_IN, ENOUGH_ROWS = 64, 12288
ROWS_STEP = 2 * QUERY_BLOCK
# Chances are whole numbers of this fraction of the mean, because sums of integers repeat exactly on a GPU.
TICKETS = 64
FINE = 2**24


class Audit(NamedTuple):
    error: float
    bound: float
    """The error with its safety margin."""


class Risks(NamedTuple):
    """All that the draw reads. `Estimate`, `Survey` and `Forecast` describe the tensors."""

    figures: Tensor
    weight: Tensor | None
    score_variance: Tensor
    value_variance: Tensor
    keys: int


class Draw(NamedTuple):
    rows: tuple[Tensor, ...]
    """[R, H] for each round."""
    weights: tuple[Tensor, ...]
    """[2, R, H]: a row's weight in the relative squared error of the rows left unchecked, and of those checked."""
    rare: Tensor
    """[1, H]: the part expected from rare keys."""


def audit(
    graphs: Graphs, backend: Backend, call: Call, text: Result | None, out: Tensor, risks: Risks, limit: float
) -> Audit:
    """The relative error of `out`, the attention of `call` merged with `text`. It mends the rows it checks."""
    call, drawn = call._replace(need_lse=text is not None), graphs.run(_draw, risks)
    checked, by_head, variance = 0, [0.0] * out.shape[2], 0.0
    for rows, weights, (_, standard_errors) in zip(drawn.rows, drawn.weights, ROUNDS, strict=True):
        exact = merge(attend_rows(backend, call, rows), result_rows(text, rows)).out
        errors = torch.linalg.vector_norm(rows_of(out, rows) - exact, dim=-1).square_() * weights
        out[0, rows, head_numbers(out.shape[2], out.device)] = exact[0].to(out.dtype)
        spread, _, left, mended, rare = torch.cat((*torch.var_mean(errors, 1, correction=0), drawn.rare)).tolist()
        # The rounds' estimates are averaged, each by its number of rows, and the earlier ones less what is now mended.
        count = rows.shape[0]
        checked += count
        new = count / checked
        by_head = [
            (1 - new) * max(earlier - count * gone, 0) + new * count * found
            for earlier, gone, found in zip(by_head, mended, left, strict=True)
        ]
        variance = (1 - new) ** 2 * variance + new**2 * count * sum(spread)
        total, margin = sum(by_head), standard_errors * math.sqrt(variance) + UNSEEN_ROWS / out.shape[1:3].numel()
        if not abs(total - limit**2) < min(margin, (HOPELESS * limit) ** 2):
            break
    with_tails = sum(max(seen, TAIL_FACTOR * tail) for seen, tail in zip(by_head, rare, strict=True))
    return Audit(math.sqrt(total), math.sqrt(max(total + margin, with_tails)))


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
    counts = tuple(ROWS_STEP * steps * multiple for multiple, _ in ROUNDS)
    (rows, stands_for), (size_of_all, rare) = together(partial(_pick, parts, totals, counts), model)
    itself = stands_for.clamp(max=1)  # A row that stands for less is drawn several times.
    weights = torch.stack((stands_for - itself, itself)).div_(size_of_all).mT
    return Draw(rows.T.split(counts), weights.split(counts, dim=1), rare[None])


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
