"""A rehearsal on sampled rows: the error that each head would have at each level of sparsity, and in int8."""

from functools import partial
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from lightx2v_xpu.attention.approx.packing import Packing
from lightx2v_xpu.attention.approx.parts import lse_of, merge, result_rows, share
from lightx2v_xpu.attention.approx.probe import scattered
from lightx2v_xpu.attention.approx.rehearsal import block_sums, level_sums
from lightx2v_xpu.attention.approx.replay import constant, together
from lightx2v_xpu.attention.approx.survey import Survey, head_chunks
from lightx2v_xpu.attention.approx.tails import rare_key_error
from lightx2v_xpu.backends.contract import KEY_BLOCK, QUERY_BLOCK, Result

# The shares of its blocks that a head may skip, after a first level that skips none.
SKIPPED = (
    0.1, 0.2, 0.28, 0.36, 0.43, 0.5, 0.56, 0.62, 0.68, 0.73, 0.78, 0.82, 0.86, 0.89, 0.92, 0.94, 0.96, 0.975, 0.99,
)  # fmt: skip
QUANTILE_SAMPLE = 4096
# One row of a sample may count as at most this many ordinary ones in the size of the output.
WEIGHT_CAP = 8
# Measured errors of peaked heads are up to this many times what normal scores would give.
TAIL_FACTOR = 3.5


class Forecast(NamedTuple):
    """Errors are squared and relative to the whole output, so they add up."""

    threshold: Tensor
    """[H, levels]: blocks of lower importance are skipped."""
    gain: Tensor
    """[H, levels]: the log of true over estimated mass of the skipped blocks."""
    skipped: Tensor
    """[H, levels]: as a share of all heads' visited blocks."""
    error: Tensor
    """[H, levels]"""
    int8_error: Tensor


def sampled_rows(packing: Packing) -> Tensor:
    """[R, H]: the packed rows to rehearse on, which are the same in every head."""
    _, queries, heads, _ = packing.call.q.shape
    rows = scattered(min(max(queries // 2048 * 16, 48), QUERY_BLOCK), queries, packing.order.device)
    return rows[:, None].expand(-1, heads)


def forecast(packing: Packing, found: Survey, dense: Result, in_int8: Result, text: Result | None) -> Forecast:
    """`dense` and `in_int8` are the attention of the sampled rows, with no block skipped.

    `text` is the attention of the caller's rows to the text keys, with the centre's scores taken off.
    """
    each_head, lse = sampled_rows(packing), lse_of(dense)[0].T
    final = (
        dense
        if text is None
        else merge(dense._replace(out=dense.out.clone()), result_rows(text, packing.order[each_head]))
    )

    def rehearse() -> list[Tensor]:
        chunks = head_chunks(lse, max(len(each_head), packing.call.q.shape[3]) * packing.k.rows.shape[1])
        parts = [_rehearse(packing, found, each_head[:, 0], lse[part], part) for part in chunks]
        return parts[0] if len(parts) == 1 else [torch.cat(x) for x in zip(*parts, strict=True)]

    def weigh() -> tuple[Tensor, Tensor, Tensor]:
        """Each row's weight in the whole error, each head's in its rare keys' error, and the error of int8."""
        sizes = final.out[0].square().sum((1, 2))
        weight = share(dense, final)[0].T.square() / sizes.clamp(max=WEIGHT_CAP * sizes.median(0).values).sum()
        int8_errors = torch.linalg.vector_norm(in_int8.out - dense.out, dim=-1)[0].T
        return weight, TAIL_FACTOR * weight.sum(1) * found.value_variance, (weight * int8_errors.square()).sum()

    (threshold, skipped, gain, errors, rare), (weight, rare_weight, int8_error) = together(rehearse, weigh)
    seen = (errors.square() * weight[..., None]).sum(1)
    error = seen.maximum(rare * rare_weight[:, None]).cummax(1).values
    threshold, gain, skipped, error = F.pad(torch.stack((threshold, gain.log(), skipped, error)), (1, 0))
    return Forecast(threshold, gain, skipped, error, int8_error)


def _rehearse(packing: Packing, found: Survey, rows: Tensor, lse: Tensor, heads: slice) -> list[Tensor]:
    """For some heads and each level: threshold, share of blocks skipped, gain, the rows' and rare keys' errors."""

    def estimate() -> tuple[Tensor, Tensor, Tensor, Tensor]:
        blocks = rows // QUERY_BLOCK
        offset = (found.spread[heads, rows] - lse)[..., None]
        masses = torch.baddbmm(offset, found.queries[heads, blocks], found.keys[heads].mT).clamp_(max=30).exp_()
        importance = found.importance[heads, blocks]
        threshold, skipped = _thresholds(importance)
        visited = found.blocks.visited.expand_as(found.importance)[:, blocks].sum()
        return masses, importance, threshold, skipped / visited

    estimates, sums = together(estimate, partial(block_sums, packing, rows, heads, lse))
    masses, importance, threshold, skipped = estimates
    exact, lost, guess = level_sums(sums, masses, importance, threshold)

    def measure() -> tuple[Tensor, Tensor]:
        # A row that skips nothing gives 0 / 0, and so has no say.
        gain = (lost[..., 0] / guess[..., 0]).nanmedian(1).values.nan_to_num_(KEY_BLOCK, KEY_BLOCK)
        result = torch.addcmul(exact - lost, guess, gain[:, None, :, None])
        return gain, torch.linalg.vector_norm(result / result[..., :1].clamp(min=1e-9) - exact / exact[..., :1], dim=-1)

    def model() -> Tensor:
        mass = lost[..., 0].mean(1)
        return mass * rare_key_error(mass, found.score_variance[heads, None], packing.call.k.shape[1])

    measured, rare = together(measure, model)
    return [threshold, skipped, *measured, rare]


def _thresholds(importance: Tensor) -> tuple[Tensor, Tensor]:
    """[H, levels]: each level's threshold, and how many of the sampled rows' blocks lie below it."""
    flat = importance.flatten(1)
    ranked = flat[:, scattered(QUANTILE_SAMPLE, flat.shape[1], flat.device)].sort().values
    threshold = ranked.gather(1, ((ranked < torch.inf).sum(1, keepdim=True) * _levels(flat.device)).long())
    return threshold, torch.searchsorted(ranked, threshold) * (flat.shape[1] / QUANTILE_SAMPLE)


@constant
def _levels(device: torch.device) -> Tensor:
    return torch.tensor(SKIPPED, dtype=torch.float32, device=device)
