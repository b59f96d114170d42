"""A rehearsal on sampled rows: the error that each would have at each level of sparsity."""

from functools import partial
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from lightx2v_xpu.attention.approx.order import scattered
from lightx2v_xpu.attention.approx.packing import Packing
from lightx2v_xpu.attention.approx.replay import constant, together
from lightx2v_xpu.attention.approx.sums import Blocks, LevelSums, block_sums, level_sums
from lightx2v_xpu.attention.approx.survey import Survey, survey, value_variance
from lightx2v_xpu.attention.approx.tails import median, rare_key_error
from lightx2v_xpu.backends.contract import KEY_BLOCK, QUERY_BLOCK

# The shares of its blocks that a head may skip, roughly, after a first level that skips none.
SKIPPED = (
    0.1, 0.2, 0.28, 0.36, 0.43, 0.5, 0.56, 0.62, 0.68, 0.73, 0.78, 0.82, 0.86, 0.89, 0.92, 0.94, 0.96, 0.975, 0.99,
)  # fmt: skip
QUANTILE_SAMPLE = 1024
# Measured errors of peaked heads are up to this many times what normal scores would give.
TAIL_FACTOR = 3.5
# Limits on a guess, relative to its row's true mass, which keep it from overflowing.
LARGEST_LOG, SWAMPED = 30, 1e6


class Truth(NamedTuple):
    """Of the sampled rows. The first two are as in `Blocks`."""

    mass: Tensor
    values: Tensor
    typical: Tensor
    """[H, 1, blocks]: the geometric mean of the rows' masses, which ignores what only a few rows attend to."""
    overall: Tensor
    """[H, 1]: its median."""
    lse: Tensor
    """[H, R, 1]"""


class Guess(NamedTuple):
    """What the survey says of the same rows, as in `Blocks`."""

    log_mass: Tensor
    values: Tensor
    tilts: Tensor
    importance: Tensor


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


def rehearse(packing: Packing, rows: Tensor) -> Rehearsal:
    """Survey the blocks, and try every level on the packed `rows` [R]."""

    def look() -> tuple[Survey, Tensor, Guess]:
        found = survey(packing)
        quantiles, guess = together(partial(_quantiles, found), partial(_guess, packing, found, rows))
        return found, quantiles, guess

    truth, (found, quantiles, guess) = together(partial(_measure, packing, rows), look)
    # A sink key is lost in its group's mean, so each block's typical mass is added to its importance.
    guessed_mass, importance, threshold = together(
        lambda: (guess.log_mass - truth.lse).clamp_(max=LARGEST_LOG).exp_(),
        lambda: guess.importance + truth.typical,
        lambda: F.pad(quantiles + truth.overall, (1, 0)),
    )

    def count() -> Tensor:
        found.importance.add_(truth.typical)
        below = (_sample(found)[:, None] < threshold[..., None]).sum(-1)
        return below / (packing.blocks.visited.mean(dtype=torch.float32) * (len(below) * QUANTILE_SAMPLE))

    blocks = Blocks(truth.mass, truth.values, guessed_mass, guess.values, guess.tilts, importance)
    sums, skipped, variance = together(
        partial(level_sums, blocks, threshold), count, partial(value_variance, packing, found)
    )

    def model() -> Tensor:
        lost = sums.mass[0].mean(1)
        rates = rare_key_error(lost, found.score_variance[:, None], packing.keys)
        return rates * (lost * (TAIL_FACTOR * variance[:, None]))

    (gain, errors), rare = together(partial(_compare, sums), model)
    return Rehearsal(found, sums.exact[:, :, 0], threshold, skipped, gain, errors, rare, variance)


def _measure(packing: Packing, rows: Tensor) -> Truth:
    log_mass, values = block_sums(packing, rows)
    log_share = log_mass.log_softmax(-1)

    def usual() -> tuple[Tensor, Tensor]:
        typical = log_share.mean(1, keepdim=True).exp_()
        return typical, median(typical[:, 0], 1)

    (typical, overall), mass, lse = together(usual, log_share.exp, lambda: log_mass[..., :1] - log_share[..., :1])
    return Truth(mass, values, typical, overall, lse)


def _sample(found: Survey) -> Tensor:
    flat = found.importance.flatten(1)
    return flat.index_select(1, scattered(QUANTILE_SAMPLE, flat.shape[1], flat.device))


def _quantiles(found: Survey) -> Tensor:
    sample = _sample(found)
    ranked, places = together(
        lambda: sample.sort().values,
        lambda: ((sample < torch.inf).sum(1, keepdim=True) * _levels(sample.device)).long(),
    )
    return torch.gather(ranked, 1, places)


def _guess(packing: Packing, found: Survey, rows: Tensor) -> Guess:
    blocks, count = rows // QUERY_BLOCK, found.keys.shape[1]

    def scores() -> Tensor:
        pooled = found.queries.index_select(1, blocks)
        own = packing.q.rows.index_select(1, rows).float().mul_(packing.scale).sub_(pooled)
        return torch.cat((pooled, own), dim=1) @ found.keys.mT

    both, spread, values, importance = together(
        scores,
        lambda: found.spread.index_select(1, rows)[..., None],
        lambda: packing.sketch.unflatten(1, (-1, KEY_BLOCK))[:, :count].mean(2)[:, None],
        lambda: found.importance.index_select(1, blocks),
    )
    pooled, tilts = both.chunk(2, dim=1)
    return Guess(pooled + spread, values, tilts.contiguous(), importance)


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
