"""The check on every approximate result.

Fresh rows are computed exactly from the caller's own tensors. The error that a sample can miss is estimated
beside them, from the mass that was guessed in every row.
"""

import math
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from lightx2v_xpu.attention.approx.parts import merge, result_rows, rows_of
from lightx2v_xpu.attention.approx.probe import attend_rows, scattered
from lightx2v_xpu.attention.approx.sparse import Estimate
from lightx2v_xpu.attention.approx.survey import Survey
from lightx2v_xpu.attention.approx.tails import rare_key_error
from lightx2v_xpu.backends.contract import QUERY_BLOCK, Backend, Call, Result

# Wide, because errors have a heavy tail: a sample that misses it also underrates its own spread.
STANDARD_ERRORS = 3.5
# Measured errors of peaked heads are typically this many times what normal scores would give.
TAIL_FACTOR = 2.0
# Each head has one row in this many checked, and if that does not settle it, one in the second number as well.
ONE_IN = (64, 32)
MIN_ROWS = (2 * QUERY_BLOCK, 4 * QUERY_BLOCK)
# Chances are whole numbers of this fraction of the mean, because sums of integers repeat exactly on a GPU.
TICKETS = 64
FINE = 2**24


class Audit(NamedTuple):
    error: float
    bound: float
    """The error with its safety margin."""


def audit(backend: Backend, call: Call, text: Result | None, found: Survey, estimate: Estimate, limit: float) -> Audit:
    """The relative error of `estimate`, the attention of `call` merged with `text`. It mends the rows it checks."""
    out, size, guessed, exposure = estimate
    risks = torch.stack((size, size * exposure, exposure, exposure * guessed))
    totals = risks.sum(1)
    tickets = _tickets(risks[:3], totals[:3])
    size_of_all, (mass, squares) = totals[0].sum(), totals[2:]
    rates = rare_key_error(squares / mass.clamp(min=1e-30), found.score_variance, call.k.shape[1])
    rare = (mass * found.value_variance * rates).sum() / size_of_all
    checked, weighted_total, weighted_variance = 0, 0.0, 0.0
    for one_in, least in zip(ONE_IN, MIN_ROWS, strict=True):
        rows, stands_for = _draw(tickets, max(round(len(size) / one_in / QUERY_BLOCK) * QUERY_BLOCK, least))
        exact = merge(attend_rows(backend, call, rows), result_rows(text, rows)).out
        differences = torch.linalg.vector_norm(rows_of(out, rows) - exact, dim=-1)[0]
        out.scatter_(1, rows[None, :, :, None].expand_as(exact), exact.to(out.dtype))
        errors = differences.square_() * (stands_for - 1).clamp_(min=0) / size_of_all
        total, variance, rare_total = torch.stack((errors.sum(), errors.var(0, correction=0).sum(), rare)).tolist()
        # The rounds' estimates are averaged, each by its number of rows.
        checked += len(errors)
        weighted_total += len(errors) * total
        weighted_variance += len(errors) ** 3 * variance
        total, margin = weighted_total / checked, STANDARD_ERRORS * math.sqrt(weighted_variance) / checked
        if not limit**2 - margin < total < limit**2:
            break
    return Audit(math.sqrt(total), math.sqrt(np.maximum(total + margin, TAIL_FACTOR * rare_total)))


def _tickets(risks: Tensor, totals: Tensor) -> Tensor:
    """Each row's chance [H, L]. A quarter of it is even, and a quarter follows each of the risks, [3, L, H]."""
    shares = (risks / totals[:, None]).nan_to_num_(0, 0, 0).sum(0)
    return shares.mul_(TICKETS * len(shares)).add_(TICKETS).T.to(torch.int64, memory_format=torch.contiguous_format)


def _draw(tickets: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """Rows [count, H], one from each equal share of the tickets, and how many rows each stands for."""
    ends = tickets.view(-1).cumsum(0).view_as(tickets)  # A GPU is slow to scan a few long rows.
    total = tickets.sum(1, keepdim=True)
    rows = torch.searchsorted(ends, ends[:, -1:] - scattered(count, FINE, ends.device) * total // FINE)
    return rows.T, (total / (count * tickets.gather(1, rows))).T
