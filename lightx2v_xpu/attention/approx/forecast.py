"""A rehearsal on sampled rows: the error that each head would have at each level of sparsity, and in int8."""

from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from lightx2v_xpu.attention.approx.order import scattered
from lightx2v_xpu.attention.approx.packing import Packing, projection
from lightx2v_xpu.attention.approx.parts import merge, result_rows, share
from lightx2v_xpu.attention.approx.probe import attend_rows
from lightx2v_xpu.attention.approx.rehearsal import Blocks, LevelSums, block_sums, level_sums
from lightx2v_xpu.attention.approx.replay import constant, together
from lightx2v_xpu.attention.approx.survey import Survey, favour_sinks, survey, value_variance
from lightx2v_xpu.attention.approx.tails import median, rare_key_error
from lightx2v_xpu.backends.contract import KEY_BLOCK, QUERY_BLOCK, Backend, Call, Result

# The shares of its blocks that a head may skip.
SKIPPED = (
    0, 0.1, 0.2, 0.28, 0.36, 0.43, 0.5, 0.56, 0.62, 0.68, 0.73, 0.78, 0.82, 0.86, 0.89, 0.92, 0.94, 0.96, 0.975, 0.99,
)  # fmt: skip
QUANTILE_SAMPLE = 1024
# One row of a sample may count as at most this many ordinary ones in the size of the output.
WEIGHT_CAP = 8
# Measured errors of peaked heads are up to this many times what normal scores would give.
TAIL_FACTOR = 3.5
# Limits on a guess, relative to its row's true mass, which keep it from overflowing.
LARGEST_LOG, SWAMPED = 30, 1e6
# The probe runs beside the rehearsal, and leaves it the rest of the GPU.
PROBE_SHARE = 0.5


class Forecast(NamedTuple):
    """Errors are squared and relative to the whole output, so they add up."""

    threshold: Tensor
    """[H, levels]: blocks of lower importance are skipped."""
    gain: Tensor
    """[H, levels]: true over estimated mass of the skipped blocks."""
    skipped: Tensor
    """[H, levels]: as a share of all heads' visited blocks."""
    error: Tensor
    """[H, levels]"""
    int8_error: Tensor
    value_variance: Tensor
    """[H]"""


class Probe(NamedTuple):
    """The sampled rows as the kernel computes them, with no block skipped."""

    values: Tensor
    """[H, R, columns]: the output, projected as V's sketch is."""
    weight: Tensor
    """[H, R]: each row's weight in the whole error."""


class Rehearsal(NamedTuple):
    found: Survey
    exact: Tensor
    """[H, R, columns]"""
    threshold: Tensor
    skipped: Tensor
    gain: Tensor
    errors: Tensor
    """[H, R, levels], squared."""
    rare: Tensor
    """[H, levels]: a row's expected error from rare keys, squared."""
    value_variance: Tensor


def forecast(backend: Backend, packing: Packing, call: Call, text: Result | None) -> tuple[Survey, Forecast]:
    """`call` is on the packed tensors, in int8 if they have it.

    `text` is the attention of the caller's rows to the text keys, with the centre's scores taken off.
    """
    rows = scattered(min(max(packing.queries // 2048 * 16, 48), QUERY_BLOCK), packing.queries, packing.centre.device)
    (values, weight), rehearsed = together(
        partial(_probe, backend, packing, call, text, rows), partial(_rehearse, packing, rows)
    )
    seen, rare, int8_error = together(
        lambda: (rehearsed.errors * weight[..., None]).sum(1),
        lambda: rehearsed.rare * weight.sum(1, keepdim=True),
        lambda: ((values - rehearsed.exact).square_() * weight[..., None]).sum(),
    )
    error = seen.maximum(rare).cummax(1).values
    tables = (rehearsed.threshold, rehearsed.gain, rehearsed.skipped, error)
    return rehearsed.found, Forecast(*tables, int8_error, rehearsed.value_variance)


def _probe(backend: Backend, packing: Packing, call: Call, text: Result | None, rows: Tensor) -> Probe:
    each_head = rows[:, None].expand(-1, len(packing.centre))
    dense = attend_rows(backend, call._replace(need_lse=True), each_head, PROBE_SHARE)
    values = dense.out[0] @ projection(call.v.shape[3], rows.device)
    final = merge(dense, None if text is None else result_rows(text, packing.order[each_head]))
    sizes = final.out[0].square().sum((1, 2))
    weight = share(dense, final)[0].square_() / sizes.clamp(max=WEIGHT_CAP * median(sizes, 0)).sum()
    return Probe(values.transpose(0, 1), weight.T)


def _rehearse(packing: Packing, rows: Tensor) -> Rehearsal:
    def measure() -> tuple[Tensor, Tensor, Tensor]:
        log_mass, values = block_sums(packing, rows)
        return log_mass, log_mass.log_softmax(-1), values

    (log_mass, log_share, values), found = together(measure, partial(survey, packing))

    def by_level() -> tuple[Tensor, Tensor, LevelSums]:
        favour_sinks(found, log_share)
        (threshold, skipped), mass, guesses = together(
            partial(_thresholds, packing, found),
            log_share.exp,
            partial(_guess, packing, found, rows, log_mass, log_share),
        )
        return threshold, skipped, level_sums(Blocks(mass, values, *guesses), threshold)

    (threshold, skipped, sums), variance = together(by_level, partial(value_variance, packing, found))

    def model() -> Tensor:
        lost = sums.mass[0].mean(1)
        rates = rare_key_error(lost, found.score_variance[:, None], packing.keys)
        return rates * (lost * (TAIL_FACTOR * variance[:, None]))

    (gain, errors), rare = together(partial(_compare, sums), model)
    return Rehearsal(found, sums.exact[:, :, 0], threshold, skipped, gain, errors, rare, variance)


def _thresholds(packing: Packing, found: Survey) -> tuple[Tensor, Tensor]:
    """[H, levels]: each level's threshold, and the share of all heads' visited blocks that lie below it."""
    flat = found.importance.flatten(1)
    sample = flat.index_select(1, scattered(QUANTILE_SAMPLE, flat.shape[1], flat.device))
    ranked, places, visited = together(
        lambda: sample.sort().values,
        lambda: ((sample < torch.inf).sum(1, keepdim=True) * _levels(flat.device)).long(),
        lambda: packing.blocks.visited.mean(dtype=torch.float32) * sample.numel(),
    )
    threshold = ranked.gather(1, places)
    threshold[:, 0].zero_()
    return threshold, torch.searchsorted(ranked, threshold) / visited


def _guess(packing: Packing, found: Survey, rows: Tensor, log_mass: Tensor, log_share: Tensor) -> tuple[Tensor, ...]:
    """The fields of `Blocks` after the true ones."""
    blocks = rows // QUERY_BLOCK

    def scores() -> tuple[Tensor, Tensor]:
        pooled = found.queries.index_select(1, blocks)
        own = packing.q.rows.index_select(1, rows).float().mul_(packing.scale).sub_(pooled)
        both = torch.cat((pooled, own), dim=1) @ found.keys.mT
        return both[:, : len(rows)], both[:, len(rows) :].contiguous()

    (pooled, tilts), offset, values, importance = together(
        scores,
        lambda: found.spread.index_select(1, rows)[..., None] + (log_share[..., :1] - log_mass[..., :1]),
        lambda: packing.sketch.unflatten(1, (-1, KEY_BLOCK))[:, : log_mass.shape[2]].mean(2)[:, None],
        lambda: found.importance.index_select(1, blocks),
    )
    return (pooled + offset).clamp_(max=LARGEST_LOG).exp_(), values, tilts, importance


def _compare(sums: LevelSums) -> tuple[Tensor, Tensor]:
    """Each level's gain, and each row's squared error at that level."""
    lost, guessed = sums.mass

    def calibrate() -> tuple[Tensor, Tensor]:
        lean = (sums.tilt / guessed).clamp_(max=LARGEST_LOG).exp_()
        # A row that skips nothing gives 0 / 0. A guess is of one key's mass, so a block's is the neutral vote.
        gain = median((lost / (guessed * lean)).nan_to_num_(KEY_BLOCK, KEY_BLOCK), 1)
        return gain[:, 0], lean.mul_(gain)

    (gain, factor), pull, ceiling = together(
        calibrate,
        partial(torch.addcmul, sums.values, sums.mass[..., None], sums.exact, value=-1),
        lambda: SWAMPED / guessed.clamp(min=1e-30),
    )
    factor = factor.fmin(ceiling)
    miss, total = together(
        lambda: torch.linalg.vector_norm(torch.addcmul(pull[0], pull[1], factor[..., None], value=-1), dim=-1),
        lambda: (1 - lost).addcmul_(guessed, factor).clamp_(min=1e-9),
    )
    return gain, miss.div_(total).square_()


@constant
def _levels(device: torch.device) -> Tensor:
    return torch.tensor(SKIPPED, dtype=torch.float32, device=device)
