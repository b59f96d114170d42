"""The passes around a sparse attention call, stated in plain PyTorch. A back end overrides those that it can fuse.

Each fills the tensors of its first argument, which `sparse_contract.py` describes.
lightx2v_xpu/attention/sparse/README.md says how the passes fit together.
"""

import math
from collections.abc import Iterator
from functools import lru_cache, reduce

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from lightx2v_xpu.backends.contract import KEY_BLOCK, QUERY_BLOCK, Call, Result
from lightx2v_xpu.backends.sparse_contract import (
    ABSENT,
    EDGE,
    FAR_KEY_SUSPICION,
    FILL_TICKETS,
    INT8_MAX,
    INT8_VARIANCE,
    LEVEL_STEP,
    LEVELS,
    LOUD,
    LOWEST_LEVEL,
    LOWEST_PRICE,
    LOWEST_SCORE,
    MOST_SUSPICION,
    OPTIONAL,
    PRICE_RANGE,
    PRICE_STEPS,
    QUIET,
    RARE_LIMIT,
    RARE_SPREAD,
    RARE_WEIGHT,
    ROUNDING,
    SEEN_WEIGHT,
    STRATUM,
    SUSPECT_TICKETS,
    TINY,
    Compared,
    Curves,
    Draw,
    Limits,
    Mixed,
    Moments,
    Packed,
    Plan,
    Pulls,
    Sample,
    Scores,
    Selection,
    Side,
    Sums,
    Unpacked,
)

ELEMENTS_AT_ONCE = {"cpu": 2**21, "gpu": 2**25}


class Passes:
    def missing(self, device: torch.device) -> str | None:
        return None

    def describe(self, device: torch.device) -> str:
        return type(self).__name__

    def pack(self, packed: Packed, call: Call, moments: Moments, q_order: Tensor, k_order: Tensor) -> None:
        """The orders give the caller's token for each padded place."""
        p, (queries, heads, dim) = packed, call.q.shape[1:]
        q_power = moments.q_variance.float() + moments.q_mean.float().square()
        k_variance, k_mean = (x.float().repeat_interleave(heads // len(x), 0) for x in moments[2:])
        empty, padded = p.offsets.new_empty, p.offsets.shape

        def side(tokens: Tensor, x: Tensor, order: Tensor, weights: Tensor, *rest: Tensor | None) -> Side:
            found = Side(tokens, empty(heads, len(order) // KEY_BLOCK, dim), empty(heads, len(order)), *rest)
            self.pack_tokens(found, x[0], order, weights, k_mean)
            return found._replace(distances=found.distances.unflatten(1, (-1, KEY_BLOCK)))

        squares, shifts = sums = empty(2, *padded)
        q = side(p.q, call.q, q_order, k_variance, sums, None if p.q_scales is None else empty(padded))
        logs = q.distances.add_(TINY).log_()
        p.distances.copy_((logs - logs.mean(2, keepdim=True)).exp_().flatten(1))
        # The log mean exponential of normal scores grows with their variance, until the largest one dominates.
        p.offsets.copy_(_huber(squares.sqrt_().mul_(abs(call.scale)), math.sqrt(2 * math.log(call.k.shape[1]))))
        if p.q_scales is None or q.scales is None:
            p.q_means.copy_(q.means)
            p.offsets.add_(shifts * call.scale)
        else:
            p.q_means.copy_(q.means @ rotation(dim, q_order.device))
            p.q_scales.copy_(q.scales[:, :queries])

        peak, place = side(p.k, call.k, k_order, q_power, None, p.k_scales).distances.max(2)
        p.far_keys.copy_(p.k.unflatten(1, (-1, KEY_BLOCK)).take_along_dim(place[..., None, None], 2)[:, :, 0])
        v = side(p.v, call.v, k_order, torch.ones_like(q_power), None, None)
        p.v_means.copy_(v.means)
        p.peaks.copy_(torch.stack((peak, v.distances.amax(2))).add_(TINY).log_())

    def pack_tokens(self, side: Side, given: Tensor, order: Tensor, weights: Tensor, k_mean: Tensor) -> None:
        """The part of `pack` that reads the tokens `given`, [L, heads, D]. The last two are [H, D]."""
        heads, _, dim = side.tokens.shape
        for h in range(heads):
            tokens = given[:, h // (heads // given.shape[1])].index_select(0, order)
            x = tokens.float()
            blocks = x.unflatten(0, (-1, KEY_BLOCK))
            side.means[h] = means = blocks.mean(1)
            side.distances[h] = ((blocks - means[:, None]).square_() @ weights[h]).flatten()
            if side.moments is not None:
                side.moments[:, h] = torch.stack((x.square() @ weights[h], x @ k_mean[h]))
            if side.scales is None:
                side.tokens[h] = tokens
            else:
                x, rows = (x.sub_(k_mean[h]), KEY_BLOCK) if side.moments is None else (x, 1)
                side.tokens[h], side.scales[h] = _to_int8(x @ rotation(dim, order.device), rows)

    def score_blocks(self, scores: Scores, packed: Packed, k_mean: Tensor, scale: float) -> None:
        """For now, `scores.blocks` gets the log mass of each query block's mean for the keys, less their mean."""
        heads, rows, _ = scores.blocks.shape
        for h in range(heads):
            q = packed.q_means[h].float().unflatten(0, (rows, -1)).mean(1)
            if packed.k_scales is None:
                q = q.to(packed.k.dtype).float()
                factor, shift = q.new_full((), scale), q @ k_mean[h // (heads // len(k_mean))].float()[:, None] * scale
            else:
                q, steps = _to_int8(q, 1)
                factor, shift = (packed.k_scales[h, :, None] * steps * scale)[:, None], q.new_zeros(())
            s = (packed.k[h].float() @ q.T).unflatten(0, (-1, KEY_BLOCK)).mul_(factor)
            scores.blocks[h] = s.logsumexp(1).T - shift

    def rank_blocks(self, scores: Scores, peaks: Tensor, kinds: Tensor) -> None:
        """Turn those masses into `Scores`. Shares are among the whole blocks, since a mask may hide any key."""
        heads, rows, count = kinds.shape
        usual = peaks.where(peaks > peaks.mean(2, keepdim=True) - QUIET, math.nan).nanmean(2, keepdim=True)
        loud = (peaks > usual + math.log(LOUD)).any(0)[:, None]
        for h in _chunks(kinds, heads, 4 * rows * count):
            kind, present = kinds[h], kinds[h] != ABSENT
            scores.lse[h] = scores.blocks[h].where(present & (kind != EDGE), -1 / TINY).logsumexp(2)
            optional = (kind == OPTIONAL) & ~loud[h]
            share = (scores.blocks[h] - scores.lse[h, :, None]).clamp_(min=LOWEST_SCORE).where(optional, 0)
            scores.blocks[h] = share.where(optional, math.inf).where(present, -math.inf)
            scores.sums[h] = torch.stack([x.sum(2) for x in (optional, share, share.square(), present)], dim=2)

    def sum_levels(
        self, sums: Sums, packed: Packed, scores: Scores, totals: Tensor, sample: Sample, scale: float
    ) -> None:
        """`totals` is the scores' sums over the query blocks."""
        rows, log_mass = sample.rows, sample.lse.permute(2, 1, 0).contiguous()
        lse = log_mass.logsumexp(2, keepdim=True).clamp_(min=-1 / TINY)
        mass, score = (log_mass - lse).exp_(), scores.blocks.index_select(1, rows // QUERY_BLOCK)
        optional = score.isfinite()
        among = optional.float() / optional.sum(2, keepdim=True).clamp(min=1)
        miss = ((log_mass - lse).clamp_(min=LOWEST_SCORE) - score).where(optional, 0)
        bias = (miss * among).sum(2, keepdim=True)
        spread = RARE_SPREAD * ((miss - bias).square_() * among).sum(2, keepdim=True).clamp_(min=1e-4).sqrt_()
        reach = (-(score + bias) / spread).where(optional, 0).clamp_(min=0)
        rate = _huber(reach, 2 * spread).neg_().exp_()
        terms = torch.stack((mass, score.exp().where(optional, 0), torch.ones_like(mass), rate))
        pulls = Pulls(mass.new_empty(*terms.shape[:3], LEVELS), sums.skipped[3:6], torch.empty_like(mass), sums.rows[0])
        self.sum_pulls(pulls, sample.out, packed.v_means, terms, score.where(optional, math.inf), _thresholds(totals))

        true, guessed, count, rates = pulls.totals
        base = (packed.offsets[:, rows] + scores.lse[:, rows // QUERY_BLOCK])[..., None] - lse
        sums.skipped[:3] = torch.stack((count, true, guessed.clamp(min=TINY).log() + base))
        sums.rows[2] = pull = (pulls.blocks.where(optional, 0) * among).sum(2)
        sums.skipped[6] = (RARE_WEIGHT * rates).clamp_(max=RARE_LIMIT) * pull[..., None]
        if packed.q_scales is None or packed.k_scales is None:
            sums.rows[1].zero_()
        else:
            steps = packed.q_scales[:, rows, None] * packed.k_scales[:, None] * scale
            noise = steps.square_() * (INT8_VARIANCE * sample.out.shape[3]) * mass
            # Noise near 1 changes which key of a block wins, which the blocks' pulls do not show.
            sums.rows[1] = (noise * mass * pulls.blocks).sum(2) + noise.sum(2).clamp_(max=1).square_() * pull / 4

    def sum_pulls(
        self, pulls: Pulls, outputs: Tensor, v_means: Tensor, terms: Tensor, score: Tensor, thresholds: Tensor
    ) -> None:
        """The part of `sum_levels` that reads `Sample.out`. A level skips the blocks that score below its threshold.

        The `terms` are each [H, R, N], as the `score` is. The first two are the true shares and the guessed ones.
        """
        for h in _chunks(score, len(score), outputs[:, :, 0].numel()):
            mass, guess = terms[:2, h, :, None]
            values = outputs[:, :, h].permute(2, 1, 0, 3).to(torch.float32, memory_format=torch.contiguous_format)
            out = mass @ values
            pulls.sizes[h] = out.square().sum((2, 3))
            pulls.blocks[h] = torch.linalg.vector_norm(values.sub_(out), dim=3).square_()
            skip = (score[h, :, None] < thresholds[h, None, :, None]).float()
            pulls.totals[:, h] = totals = (skip @ terms[:, h].permute(1, 2, 3, 0)).permute(3, 0, 1, 2)
            a = (skip * mass) @ values
            b = ((skip * guess).flatten(1, 2) @ v_means[h].float()).view_as(a)
            b = b / totals[1, ..., None].clamp(min=TINY) - out
            pulls.products[:, h] = torch.stack(((a * a).sum(3), (a * b).sum(3), (b * b).sum(3)))

    def error_curves(self, curves: Curves, sums: Sums, totals: Tensor, query_blocks: int) -> None:
        count, true, log_guess, aa, ab, bb, rare = sums.skipped
        skips = true > TINY
        gain = (true.log() - log_guess).where(skips, 0).sum(1) / skips.sum(1).clamp(min=1)
        guess = (log_guess + gain[:, None]).clamp_(max=-LOWEST_SCORE / 2).exp_().where(count > 0, 0)
        error = (aa - 2 * guess * ab + guess * guess * bb).clamp_(min=0).sqrt_() / (1 - true + guess).clamp_(min=1e-6)
        expected = SEEN_WEIGHT * error.mean(1).square_() + rare.mean(1)
        table = (_thresholds(totals), gain, count.mean(1), expected.cummax(1).values)
        curves.table[:, :-1] = torch.stack(table, dim=2)
        curves.table[:, -1] = torch.cat((totals[:, 3:] / query_blocks, sums.rows.mean(2).T), dim=1)

    def choose_levels(self, plan: Plan, curves: Curves, limits: Limits, earlier: Tensor | None) -> None:
        """Skip as many blocks as the limits allow, and none that the `earlier` levels kept.

        At one price for all heads, no head can save a block more cheaply than another. What the highest price within
        the limit leaves over goes to the one head that can do most with it.
        """
        blocks, size, rounding, pull = curves.table[:, -1].T
        size = size.sum() + TINY
        skipped, errors = curves.table[:, :-1, 2] / blocks.sum(), curves.table[:, :-1, 3] / size
        heads, ladder = (torch.arange(n, device=size.device) for n in errors.shape)
        covered = torch.full_like(heads, LEVELS) if earlier is None else earlier
        errors = errors.where(ladder <= covered[:, None], math.inf)
        floor = rounding.sum() / size + ROUNDING
        room = limits.error - limits.spare_rows * pull.max() / size - floor
        price, levels = torch.full_like(size, LOWEST_PRICE), torch.zeros_like(heads)
        for step in range(1, PRICE_STEPS + 1):
            higher = price + PRICE_RANGE / 2**step
            offered = (errors - higher.exp() * skipped).argmin(1)
            fits = errors[heads, offered].sum() <= room
            price, levels = higher.where(fits, price), offered.where(fits, levels)
        spent = errors[heads, levels]
        further = skipped.where(errors <= (spent + room - spent.sum())[:, None], -1) - skipped[heads, levels, None]
        gain, level = further.max(1)
        levels = level.where((heads == gain.argmax()) & (gain > 0), levels)
        spent, saved = errors[heads, levels], skipped[heads, levels]
        good = (1 - saved.sum() <= limits.density) & (floor <= limits.rounding * limits.error) & spent.sum().isfinite()
        plan.levels.copy_(torch.stack((levels * good, covered * good, saved.argsort(stable=True))))
        overall = torch.stack((floor, good.float(), pull.max() / size, good.float())).view(2, 2)
        plan.figures.copy_(torch.cat((torch.stack((spent, saved), dim=1), overall)))

    def list_blocks(
        self, selection: Selection, packed: Packed, scores: Scores, kinds: Tensor, curves: Curves, plan: Tensor
    ) -> None:
        """The blocks that `plan`, which is `Plan.levels`, adds to those covered; and the fill for all that it skips."""
        heads, rows, count = scores.blocks.shape
        threshold, gain, *_ = _at_level(curves, plan[0])
        covered = _at_level(curves, plan[1])[0]
        for h in _chunks(kinds, heads, 4 * rows * count):
            score = scores.blocks[h]
            present = score > -math.inf
            skip = present & (score < threshold[h])
            wanted = present & ~skip & ((score < covered[h]) | (plan[1, h, None, None] == LEVELS))
            ranks = (kinds[h] == EDGE).byte().where(wanted, 2)
            ranked, index = ranks.sort(stable=True)
            selection.index[0, h] = index.where(ranked < 2, 0)
            selection.counts[0, h] = torch.stack(((ranks == 0).sum(2), wanted.sum(2)), dim=2)
            weights = score.exp().where(skip, 0)
            total = weights.sum(2, keepdim=True)
            selection.fill[h] = weights @ packed.v_means[h].float() / total.clamp(min=TINY)
            selection.fill_mass[h] = (total.log() + gain[h])[..., 0]

    def unpack(
        self, unpacked: Unpacked, kept: Result, packed: Packed, scores: Scores, selection: Selection, curves: Curves,
        plan: Tensor, order: Tensor, scale: float,
    ) -> None:  # fmt: skip
        """Mix the fill into the kernel's result for the kept blocks, and restore the caller's order."""
        assert kept.lse is not None
        queries = kept.out.shape[1]
        fill = ((selection.fill_mass + scores.lse).repeat_interleave(QUERY_BLOCK, 1) + packed.offsets)[:, :queries]
        lse = fill.logaddexp(kept.lse[0].T.contiguous()).clamp_(min=-1 / TINY)
        share = (fill - lse).exp_()
        far = packed.far_keys.float() * scale
        far = (far if packed.k_scales is None else far * packed.k_scales[..., None]).to(packed.v_means.dtype)
        skipped = (scores.blocks > -math.inf) & (scores.blocks < _at_level(curves, plan[0])[0])
        mixed = Mixed(unpacked.out[0], share.new_empty(2, *packed.offsets.shape))
        self.mix_rows(mixed, kept.out[0], selection.fill, share, order, packed.q, far, skipped)

        size, best = mixed.found[..., :queries]
        best = best if packed.q_scales is None else best * packed.q_scales
        suspicion = packed.distances[:, :queries] ** 8 + FAR_KEY_SUSPICION * (best - lse).sigmoid_().square_()
        risks = torch.stack((size, share, suspicion.clamp_(max=MOST_SUSPICION)))
        unpacked.risks.scatter_(2, order[:queries].expand_as(risks), risks)

    def mix_rows(
        self, mixed: Mixed, kept: Tensor, fill: Tensor, share: Tensor, order: Tensor, q: Tensor, far: Tensor,
        skipped: Tensor,
    ) -> None:  # fmt: skip
        """The part of `unpack` that reads whole rows. The fill's `share` is [H, Lq], and `skipped` is [H, M, N]."""
        queries, heads, dim = kept.shape
        for blocks in _chunks(order, skipped.shape[1], heads * QUERY_BLOCK * max(dim, far.shape[1])):
            padded = slice(blocks.start * QUERY_BLOCK, blocks.stop * QUERY_BLOCK)
            rows = slice(padded.start, min(padded.stop, queries))
            block = torch.arange(rows.start, rows.stop, device=order.device) // QUERY_BLOCK
            out = kept[rows].float().lerp_(fill.transpose(0, 1)[block], share[:, rows].T[..., None])
            mixed.out.index_copy_(0, order[rows], out.to(mixed.out.dtype))
            mixed.found[0, :, rows] = torch.linalg.vector_norm(out, dim=2).square_().T
            s = (q[:, padded].to(far.dtype) @ far.mT).unflatten(1, (-1, QUERY_BLOCK))
            mixed.found[1, :, padded] = s.add_(skipped[:, blocks, None].to(s.dtype).log_()).amax(3).flatten(1)

    def draw_rows(self, draw: Draw, risks: Tensor, video: slice, turn: int) -> None:
        """Priority sampling (Duffield, Lund and Thorup, 2007): the rows with the most tickets for their luck. Rows
        outside the `video` are always drawn. Each `turn` has other luck."""
        (heads, strata), queries, device = draw.sizes.shape, risks.shape[2], risks.device
        size, fill, suspicion = F.pad(risks, (0, strata * STRATUM - queries)).unflatten(2, (STRATUM, strata)).mT
        rows = torch.arange(strata * STRATUM, device=device).view(STRATUM, strata).T
        suspects = (suspicion >= MOST_SUSPICION).float()
        shares = [x / (x.sum(2, keepdim=True) + TINY) for x in (size, suspicion, fill * fill.sqrt(), suspects)]
        tickets = (
            (shares[0] + shares[1] + FILL_TICKETS * shares[2] + SUSPECT_TICKETS * shares[3])
            .nan_to_num_(0)
            .clamp_(min=TINY)
        )
        tickets.masked_fill_((rows < video.start) | (rows >= video.stop), math.inf)
        shifts = torch.arange(turn, turn + heads * strata, device=device).view(heads, strata, 1)
        priorities = tickets / luck(device)[(torch.arange(STRATUM, device=device) + shifts) % STRATUM]
        top, drawn = priorities.masked_fill_(rows >= queries, 0).topk(draw.rows.shape[1] // strata)
        drawn = drawn.sort().values
        draw.rows.copy_(rows[None].take_along_dim(drawn, 2).flatten(1))
        draw.chances.copy_((tickets.gather(2, drawn) / top[..., -1:]).clamp_(max=1).flatten(1))
        draw.sizes.copy_(size.sum(2))

    def compare(self, compared: Compared, parts: Result, rows: Tensor) -> None:
        """`parts` is the exact attention of `rows` [H, R], each batch entry over some of the keys."""
        assert parts.lse is not None
        exact = (parts.out * parts.lse.softmax(0).nan_to_num_(0)[..., None]).sum(0)
        places = rows.T, torch.arange(len(rows), device=rows.device)
        errors = torch.linalg.vector_norm(compared.out[0][places] - exact, dim=2).square_().T
        compared.errors.copy_(errors)
        compared.out[0][places] = exact.to(compared.out.dtype)


@lru_cache(maxsize=8)
def rotation(dim: int, device: torch.device) -> Tensor:
    """[D, D], orthogonal: random signs, then a Hadamard transform of each group of `dim & -dim` channels.

    It changes no score, and spreads a large channel over the rest, which would otherwise share a few of int8's steps.
    """
    group = dim & -dim
    hadamard = reduce(np.kron, [np.array([[1, 1], [1, -1]])] * (group.bit_length() - 1)) / math.sqrt(group)
    signs = np.random.default_rng(0).choice([-1, 1], (dim, 1))
    return torch.from_numpy((signs * np.kron(np.eye(dim // group), hadamard)).astype(np.float32)).to(device)


@lru_cache(maxsize=8)
def luck(device: torch.device) -> Tensor:
    """[STRATUM]: evenly spaced numbers between 0 and 1, shuffled the same way every time."""
    return (
        torch.from_numpy((np.random.default_rng(0).permutation(STRATUM) + 0.5) / STRATUM).to(torch.float32).to(device)
    )


def _chunks(x: Tensor, count: int, elements_each: int) -> Iterator[slice]:
    """Few enough at a time that a processor keeps them in cache, and a GPU has room."""
    step = max(ELEMENTS_AT_ONCE["cpu" if x.is_cpu else "gpu"] // elements_each, 1)
    return (slice(first, first + step) for first in range(0, count, step))


def _to_int8(x: Tensor, rows: int) -> tuple[Tensor, Tensor]:
    """In place, with one scale for each `rows` tokens."""
    groups = x.view(len(x) // rows, -1)
    scales = groups.abs().amax(1).clamp_(min=TINY) / INT8_MAX
    return groups.div_(scales[:, None]).round_().view_as(x), scales


def _huber(x: Tensor, knee: Tensor | float) -> Tensor:
    """x^2 / 2, turning linear at the knee."""
    bent = x.clamp(max=knee)
    return bent * (x - bent / 2)


def _thresholds(totals: Tensor) -> Tensor:
    mean, square = (totals[:, 1:3] / totals[:, :1].clamp(min=1)).T[..., None]
    levels = torch.arange(LEVELS, dtype=torch.float32, device=totals.device)
    ladder = mean + (square - mean * mean).clamp_(min=1e-4).sqrt_() * (LOWEST_LEVEL + LEVEL_STEP * levels)
    return ladder.where(levels > 0, -math.inf)


def _at_level(curves: Curves, levels: Tensor) -> Tensor:
    """[COLUMNS, H, 1, 1]"""
    return curves.table.take_along_dim(levels[:, None, None], 1).permute(2, 0, 1)[..., None]
