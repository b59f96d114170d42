"""A rehearsal on sampled rows: the error that each head would have at each level of sparsity, and in int8."""

import math
from functools import lru_cache
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from lightx2v_xpu.attention.approx.packing import Packing
from lightx2v_xpu.attention.approx.parts import lse_of, merge, result_rows, share
from lightx2v_xpu.attention.approx.probe import attend_rows, mask_rows, scattered
from lightx2v_xpu.attention.approx.survey import Survey, estimating_dtype, head_chunks
from lightx2v_xpu.attention.approx.tails import rare_key_error
from lightx2v_xpu.backends.contract import KEY_BLOCK, QUERY_BLOCK, Backend, Result

# The shares of its blocks that a head may skip, after a first level that skips none.
SKIPPED = (
    0.1,
    0.2,
    0.28,
    0.36,
    0.43,
    0.5,
    0.56,
    0.62,
    0.68,
    0.73,
    0.78,
    0.82,
    0.86,
    0.89,
    0.92,
    0.94,
    0.96,
    0.975,
    0.99,
)
QUANTILE_SAMPLE = 4096
# Values are projected on this many random directions, which keeps the size of an error on average.
SKETCH = 15
# One row of a sample may count as at most this many ordinary ones in the size of the output.
WEIGHT_CAP = 8
# Measured errors of peaked heads are up to this many times what normal scores would give.
TAIL_FACTOR = 3.5


class Forecast(NamedTuple):
    """On the host. Errors are squared and relative to the whole output, so they add up."""

    threshold: np.ndarray
    """[H, levels]: blocks of lower importance are skipped."""
    gain: np.ndarray
    """[H, levels]: the log of true over estimated mass of the skipped blocks."""
    skipped: np.ndarray
    """[H, levels]: as a share of all heads' visited blocks."""
    error: np.ndarray
    """[H, levels]"""
    int8_error: float


def forecast(backend: Backend, packing: Packing, found: Survey, text: Result | None) -> Forecast:
    """`text` is the attention of the caller's rows to the text keys, with the centre's scores taken off."""
    _, queries, heads, _ = packing.call.q.shape
    rows = scattered(min(max(queries // 2048 * 16, 48), QUERY_BLOCK), queries, packing.order.device)[:, None].expand(
        -1, heads
    )
    dense = attend_rows(backend, packing.as_call(int8=False), rows)
    int8_error = 0
    if packing.q.int8 is not None:
        int8_error = (attend_rows(backend, packing.as_call(int8=True), rows).out - dense.out).square().sum(-1)
    final = merge(dense, result_rows(text, packing.order[rows]))
    size = final.out.square().sum((0, 2, 3))
    size = size.clamp(max=WEIGHT_CAP * size.median()).sum()
    weight = share(dense, final).square_() / size

    lse = lse_of(dense)[0].T.clamp(min=-1e30)
    chunks = head_chunks(lse, len(rows) * packing.k.rows.shape[1])
    parts = [_rehearse(packing, found, rows[:, 0], lse, part) for part in chunks]
    threshold, gain, skipped, errors, mass = (torch.cat(x) for x in zip(*parts, strict=True))
    weights = weight[0].T[..., None]
    skipped /= found.blocks.visited.expand_as(found.importance)[:, rows[:, 0] // QUERY_BLOCK].sum()
    columns = (
        *(threshold, gain, skipped, (errors * weights).sum(1), mass.mean(1)),
        *(weights.sum(1) * found.value_variance[:, None], found.score_variance[:, None], (weight * int8_error).sum()),
    )
    threshold, gain, skipped, seen, mass, unit, variance, int8 = (
        torch.stack(torch.broadcast_tensors(*columns)).cpu().numpy()
    )
    error = np.maximum(seen, TAIL_FACTOR * unit * mass * rare_key_error(mass, variance, packing.call.k.shape[1]))
    tables = np.zeros((4, heads, 1 + len(SKIPPED)), dtype=np.float32)
    tables[..., 1:] = threshold, gain, skipped, np.maximum.accumulate(error, axis=1)
    return Forecast(tables[0], tables[1], tables[2], tables[3], float(int8[0, 0]))


def _rehearse(packing: Packing, found: Survey, rows: Tensor, lse: Tensor, heads: slice) -> tuple[Tensor, ...]:
    """For some heads: the threshold, gain and skipped blocks [H, levels], then error and lost mass [H, R, levels]."""
    lse, blocks = lse[heads], rows // QUERY_BLOCK
    true, means = _block_sums(packing, rows, lse, heads, found.importance.shape[-1])
    importance = found.importance[heads, blocks]
    threshold = _thresholds(importance)
    skip = (importance[:, :, None] < threshold[:, None, :, None]).float()

    # Sums over the skipped blocks, true and estimated: the mass, then the weighted values.
    lost = skip @ true
    skipped = skip.sum((1, 3))
    scores = found.queries[heads, blocks] @ found.keys[heads].mT + (found.spread[heads, rows] - lse)[..., None]
    guess = (skip.mul_(scores.clamp_(max=30).exp_()[:, :, None]).flatten(1, 2) @ means).view_as(lost)
    gain = ((lost[..., 0] + 1e-30) / (guess[..., 0] + 1e-30)).median(1).values
    exact = true.sum(2, keepdim=True)
    result = guess.mul_(gain[:, None, :, None]).sub_(lost).add_(exact)
    difference = result / result[..., :1].clamp(min=1e-9) - exact / exact[..., :1].clamp(min=1e-9)
    return threshold, gain.log(), skipped, difference[..., 1:].square().sum(-1), lost[..., 0]


def _block_sums(packing: Packing, rows: Tensor, lse: Tensor, heads: slice, count: int) -> tuple[Tensor, Tensor]:
    """Each key block's part in each row's mass and sketched output, [H, R, blocks, 1 + SKETCH], and its mean."""
    call, dtype = packing.call, estimating_dtype(rows)
    k, v = (x.rows[heads, : count * KEY_BLOCK].to(dtype) for x in (packing.k, packing.v))
    sketch = v @ _directions(*call.q.shape[2:], dtype, v.device)[heads]
    sketch[..., 0] = 1
    s = k @ (packing.q.rows[heads, rows].to(dtype) * call.scale).mT
    keys = call.k.shape[1]
    s[:, keys:] = -math.inf
    mask = mask_rows(call, rows[:, None].expand(-1, call.q.shape[2]))
    if mask is not None and mask.dtype == torch.bool:
        s[:, :keys].masked_fill_(~mask[0, heads].mT, -math.inf)
    elif mask is not None:
        s[:, :keys] += mask[0, heads].mT
    p = s.sub_(lse[:, None].to(dtype)).exp_().unflatten(1, (count, KEY_BLOCK))
    sketch = sketch.unflatten(1, (count, KEY_BLOCK))
    sums = (p.mT @ sketch).transpose(1, 2)
    return sums.to(torch.float32, memory_format=torch.contiguous_format), sketch.mean(2, dtype=torch.float32)


def _thresholds(importance: Tensor) -> Tensor:
    flat = importance.flatten(1)
    ranked = flat[:, scattered(QUANTILE_SAMPLE, flat.shape[1], flat.device)].sort().values
    return ranked.gather(1, (ranked.isfinite().sum(1, keepdim=True) * _levels(flat.device)).long())


@lru_cache(maxsize=8)
def _levels(device: torch.device) -> Tensor:
    return torch.tensor(SKIPPED, dtype=torch.float32, device=device)


@lru_cache(maxsize=8)
def _directions(heads: int, dim: int, dtype: torch.dtype, device: torch.device) -> Tensor:
    """[H, D, 1 + SKETCH]: each channel goes, with a random sign, to one column after the first."""
    signs = torch.from_numpy(np.random.default_rng(0).choice([-1, 1], (heads, dim, 1)))
    return (signs * F.one_hot(torch.arange(dim, device="cpu") % SKETCH + 1, SKETCH + 1)).to(device, dtype)
