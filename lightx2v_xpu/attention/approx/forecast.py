"""A rehearsal on sampled rows: the error that each head would have at each level of sparsity, and in int8."""

from functools import partial
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from lightx2v_xpu.attention.approx.packing import Packing
from lightx2v_xpu.attention.approx.parts import lse_of, merge, result_rows, share
from lightx2v_xpu.attention.approx.probe import attend_rows, scattered
from lightx2v_xpu.attention.approx.rehearsal import BlockSums, block_sums, level_sums
from lightx2v_xpu.attention.approx.replay import constant, together
from lightx2v_xpu.attention.approx.survey import Survey
from lightx2v_xpu.attention.approx.tails import rare_key_error
from lightx2v_xpu.backends.contract import KEY_BLOCK, QUERY_BLOCK, Backend, Call, Result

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


class Measured(NamedTuple):
    """Of the sampled rows, with no block skipped."""

    rows: Tensor
    """[R, H]: packed rows, the same in every head."""
    dense: Result
    in_int8: Result
    sums: BlockSums


def measure(backend: Backend, packing: Packing, calls: dict[bool, Call]) -> Measured:
    """The part of a forecast that needs no survey."""
    rows = scattered(min(max(packing.queries // 2048 * 16, 48), QUERY_BLOCK), packing.queries, packing.centre.device)
    each_head = rows[:, None].expand(-1, len(packing.centre))

    def in_16_bits() -> tuple[Result, BlockSums]:
        dense = attend_rows(backend, calls[False], each_head)
        return dense, block_sums(packing, rows, lse_of(dense)[0].T)

    exact, in_int8 = together(
        in_16_bits, lambda: attend_rows(backend, calls[True], each_head) if True in calls else None
    )
    dense, sums = exact
    return Measured(each_head, dense, in_int8 or dense, sums)


def forecast(packing: Packing, found: Survey, measured: Measured, text: Result | None) -> Forecast:
    """`text` is the attention of the caller's rows to the text keys, with the centre's scores taken off."""
    rehearsed, weights = together(
        partial(_rehearse, packing, found, measured), partial(_weigh, packing, found, measured, text)
    )
    (threshold, skipped, gain, errors, rare), (weight, rare_weight, int8_error) = rehearsed, weights
    seen = (errors.square() * weight[..., None]).sum(1)
    error = seen.maximum(rare * rare_weight[:, None]).cummax(1).values
    threshold, gain, skipped, error = F.pad(torch.stack((threshold, gain.log(), skipped, error)), (1, 0))
    return Forecast(threshold, gain, skipped, error, int8_error)


def _weigh(packing: Packing, found: Survey, measured: Measured, text: Result | None) -> tuple[Tensor, Tensor, Tensor]:
    """Each row's weight in the whole error, each head's in the error of rare keys, and the error of int8."""
    rows, dense, in_int8, _ = measured
    int8_errors = torch.linalg.vector_norm(in_int8.out - dense.out, dim=-1)[0].T
    final = dense if text is None else merge(dense, result_rows(text, packing.order[rows]))
    sizes = final.out[0].square().sum((1, 2))
    weight = share(dense, final)[0].T.square() / sizes.clamp(max=WEIGHT_CAP * sizes.median(0).values).sum()
    return weight, TAIL_FACTOR * weight.sum(1) * found.value_variance, (weight * int8_errors.square()).sum()


def _rehearse(packing: Packing, found: Survey, measured: Measured) -> tuple[Tensor, ...]:
    """For each head and level: threshold, share of all blocks skipped, gain, the rows' errors, and rare keys' error."""
    rows = measured.rows[:, 0]
    blocks = rows // QUERY_BLOCK
    importance = found.importance[:, blocks]

    def estimate() -> tuple[Tensor, Tensor]:
        offset = (found.spread[:, rows] - lse_of(measured.dense)[0].T)[..., None]
        masses = torch.baddbmm(offset, found.queries[:, blocks], found.keys.mT).clamp_(max=30).exp_()
        return masses, found.blocks.visited.expand_as(found.importance)[:, blocks].sum()

    estimated, levels = together(estimate, partial(_thresholds, importance))
    (masses, visited), (threshold, skipped) = estimated, levels
    exact, lost, guess = level_sums(measured.sums, masses, importance, threshold)

    def compare() -> tuple[Tensor, Tensor]:
        # A row that skips nothing gives 0 / 0, and so has no say.
        gain = (lost[..., 0] / guess[..., 0]).nanmedian(1).values.nan_to_num_(KEY_BLOCK, KEY_BLOCK)
        result = torch.addcmul(exact - lost, guess, gain[:, None, :, None])
        return gain, torch.linalg.vector_norm(result / result[..., :1].clamp(min=1e-9) - exact / exact[..., :1], dim=-1)

    def model() -> Tensor:
        mass = lost[..., 0].mean(1)
        return mass * rare_key_error(mass, found.score_variance[:, None], packing.keys)

    compared, rare = together(compare, model)
    return threshold, skipped / visited, *compared, rare


def _thresholds(importance: Tensor) -> tuple[Tensor, Tensor]:
    """[H, levels]: each level's threshold, and how many of the sampled rows' blocks lie below it."""
    flat = importance.flatten(1)
    ranked = flat[:, scattered(QUANTILE_SAMPLE, flat.shape[1], flat.device)].sort().values
    threshold = ranked.gather(1, ((ranked < torch.inf).sum(1, keepdim=True) * _levels(flat.device)).long())
    return threshold, torch.searchsorted(ranked, threshold) * (flat.shape[1] / QUANTILE_SAMPLE)


@constant
def _levels(device: torch.device) -> Tensor:
    return torch.tensor(SKIPPED, dtype=torch.float32, device=device)
