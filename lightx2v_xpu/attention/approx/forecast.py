"""A rehearsal on sampled rows: the error that each head would have at each level of sparsity, and in int8."""

from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from lightx2v_xpu.attention.approx.packing import Packing
from lightx2v_xpu.attention.approx.parts import lse_of, merge, result_rows, share
from lightx2v_xpu.attention.approx.probe import attend_rows, mask_rows, scattered
from lightx2v_xpu.attention.approx.replay import constant
from lightx2v_xpu.attention.approx.survey import Survey, estimating_dtype, head_chunks
from lightx2v_xpu.attention.approx.tails import rare_key_error
from lightx2v_xpu.backends.contract import KEY_BLOCK, QUERY_BLOCK, Backend, Call, Result

# The shares of its blocks that a head may skip, after a first level that skips none.
SKIPPED = (
    0.1, 0.2, 0.28, 0.36, 0.43, 0.5, 0.56, 0.62, 0.68, 0.73, 0.78, 0.82, 0.86, 0.89, 0.92, 0.94, 0.96, 0.975, 0.99,
)  # fmt: skip
QUANTILE_SAMPLE = 4096
# Values are projected on this many random directions, which keeps the size of an error on average.
SKETCH = 15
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


def forecast(
    backend: Backend, packing: Packing, calls: dict[bool, Call], found: Survey, text: Result | None
) -> Forecast:
    """`text` is the attention of the caller's rows to the text keys, with the centre's scores taken off."""
    _, queries, heads, dim = packing.call.q.shape
    rows = scattered(min(max(queries // 2048 * 16, 48), QUERY_BLOCK), queries, packing.order.device)
    blocks, each_head = rows // QUERY_BLOCK, rows[:, None].expand(-1, heads)
    dense = final = attend_rows(backend, calls[False], each_head)
    in_int8 = attend_rows(backend, calls[True], each_head) if True in calls else dense
    int8_errors = torch.linalg.vector_norm(in_int8.out - dense.out, dim=-1)
    if text is not None:
        final = merge(dense, result_rows(text, packing.order[each_head]))

    lse = lse_of(dense)[0].T
    chunks = head_chunks(lse, max(len(rows), dim) * packing.k.rows.shape[1])
    parts = [_rehearse(packing, found, rows, blocks, lse, part) for part in chunks]
    rehearsal = parts[0] if len(parts) == 1 else [torch.cat(x) for x in zip(*parts, strict=True)]
    threshold, gain, skipped, errors, mass = rehearsal
    visited = found.blocks.visited.expand_as(found.importance)[:, blocks].sum()

    sizes = final.out[0].square().sum((1, 2))
    weight = share(dense, final)[0].T.square() / sizes.clamp(max=WEIGHT_CAP * sizes.median(0).values).sum()
    seen = (errors.square() * weight[..., None]).sum(1)
    rare = mass * rare_key_error(mass, found.score_variance[:, None], packing.call.k.shape[1])
    error = seen.maximum(rare * (TAIL_FACTOR * weight.sum(1) * found.value_variance)[:, None]).cummax(1).values
    threshold, gain, skipped, error = F.pad(torch.stack((threshold, gain.log(), skipped / visited, error)), (1, 0))
    return Forecast(threshold, gain, skipped, error, (weight * int8_errors[0].T.square()).sum())


def _rehearse(packing: Packing, found: Survey, rows: Tensor, blocks: Tensor, lse: Tensor, heads: slice) -> list[Tensor]:
    """For some heads and each level: threshold, gain, blocks skipped, each row's error, and mean mass skipped."""
    importance = found.importance[heads, blocks]
    true, means = _block_sums(packing, rows, heads, importance.shape[-1])
    threshold = _thresholds(importance)
    skip = true.new_empty(*importance.shape[:2], len(SKIPPED), importance.shape[2])
    torch.lt(importance[:, :, None], threshold[:, None, :, None], out=skip)

    # Sums over the skipped blocks, [H, R, levels, 1 + SKETCH], true and estimated: the mass, then the values.
    lost = (skip @ true).float()
    skipped = skip.sum((1, 3), dtype=torch.float32)
    offset = (found.spread[heads, rows] - lse[heads])[..., None]
    masses = torch.baddbmm(offset, found.queries[heads, blocks], found.keys[heads].mT).clamp_(max=30).exp_()
    guess = (skip.mul_(masses[:, :, None].to(skip.dtype)).flatten(1, 2) @ means).view_as(lost)

    # A row that skips nothing gives 0 / 0, and so has no say.
    gain = (lost[..., 0] / guess[..., 0]).nanmedian(1).values.nan_to_num_(KEY_BLOCK, KEY_BLOCK)
    exact = true.sum(2, keepdim=True, dtype=torch.float32)
    result = torch.addcmul(exact - lost, guess, gain[:, None, :, None])
    errors = torch.linalg.vector_norm(result / result[..., :1].clamp(min=1e-9) - exact / exact[..., :1], dim=-1)
    return [threshold, gain, skipped, errors, lost[..., 0].mean(1)]


def _block_sums(packing: Packing, rows: Tensor, heads: slice, count: int) -> tuple[Tensor, Tensor]:
    """Each key block's part in each row's mass and sketched output, [H, R, blocks, 1 + SKETCH], and its mean."""
    call, dtype = packing.call, estimating_dtype(rows)
    k, v = (x.rows[heads, : count * KEY_BLOCK].to(dtype) for x in (packing.k, packing.v))
    sketch = v @ _directions(*call.q.shape[2:], dtype, v.device)[heads]
    sketch[..., 0] = 1
    sketch = sketch.view(-1, KEY_BLOCK, 1 + SKETCH)

    # With rows outermost, the blocks of all heads form one batch for the second product, with no copy.
    s = k.new_empty(len(rows), *k.shape[:2])
    torch.bmm(packing.q.rows[heads, rows].to(dtype) * call.scale, k.mT, out=s.transpose(0, 1))
    keys, lowest = call.k.shape[1], torch.finfo(dtype).min
    s[..., keys:] = lowest
    mask = mask_rows(call, rows[:, None].expand(-1, call.q.shape[2]))
    if mask is not None:
        mask = mask[0, heads].transpose(0, 1)
        s[..., :keys] = (
            s[..., :keys].where(mask, lowest) if mask.dtype == torch.bool else (s[..., :keys] + mask).clamp(min=lowest)
        )
    by_block = s.softmax(-1).view(len(rows), -1, KEY_BLOCK).transpose(0, 1) @ sketch
    return by_block.unflatten(0, (-1, count)).transpose(1, 2).contiguous(), sketch.mean(1).unflatten(0, (-1, count))


def _thresholds(importance: Tensor) -> Tensor:
    flat = importance.flatten(1)
    ranked = flat[:, scattered(QUANTILE_SAMPLE, flat.shape[1], flat.device)].sort().values
    return ranked.gather(1, ((ranked < torch.inf).sum(1, keepdim=True) * _levels(flat.device)).long())


@constant
def _levels(device: torch.device) -> Tensor:
    return torch.tensor(SKIPPED, dtype=torch.float32, device=device)


@constant
def _directions(heads: int, dim: int, dtype: torch.dtype, device: torch.device) -> Tensor:
    """[H, D, 1 + SKETCH]: each channel goes, with a random sign, to one column after the first."""
    signs = torch.from_numpy(np.random.default_rng(0).choice([-1, 1], (heads, dim, 1)))
    return (signs * F.one_hot(torch.arange(dim, device="cpu") % SKETCH + 1, SKETCH + 1)).to(device, dtype)
