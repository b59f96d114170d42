"""The device's share of a sparse call: each stage makes room for some passes' results, and runs them."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from lightx2v_xpu.attention.sparse import rows
from lightx2v_xpu.attention.sparse.layout import Layout
from lightx2v_xpu.backends.contract import KEY_BLOCK, Backend, BlockList, Call, Result, Scales, count_blocks
from lightx2v_xpu.backends.sparse import Passes
from lightx2v_xpu.backends.sparse_contract import (
    COLUMNS,
    LEVELS,
    STRATUM,
    Compared,
    Curves,
    Draw,
    Limits,
    Moments,
    Packed,
    Plan,
    Scores,
    Selection,
    Sums,
    Unpacked,
)

MOMENT_TOKENS = 256
# The share of the rows that a check computes, as a rule.
CHECKED_SHARE = 1 / 32
ROWS_STEP = 256


class Job(NamedTuple):
    """One sample of a call, and what computes it."""

    call: Call
    layout: Layout
    backend: Backend
    passes: Passes

    def empty(self, *shape: int, dtype: torch.dtype = torch.float32) -> Tensor:
        return self.call.q.new_empty(shape, dtype=dtype)


class Prepared(NamedTuple):
    packed: Packed
    scores: Scores
    curves: Curves


class Attended(NamedTuple):
    kept: Result
    """The kernel's result for all blocks so far, in the new order."""
    selection: Selection
    levels: Tensor


def prepare(job: Job, int8: bool) -> Prepared:
    """Pack the tokens, score the blocks, and measure each head's error at each level on sampled rows."""
    call, layout, backend, passes = job
    (heads, query_blocks, count), sampled = layout.kinds.shape, len(layout.sampled)
    moments = moments_of(call)
    packed = pack(job, moments, int8)
    scores = Scores(
        job.empty(heads, query_blocks, count), job.empty(heads, query_blocks), job.empty(heads, query_blocks, 4)
    )
    passes.score_blocks(scores, packed, moments.k_mean, call.scale)
    passes.rank_blocks(scores, packed.peaks, layout.kinds)
    totals, sample = scores.sums.sum(1), rows.by_block(backend, call, packed, layout.sampled)
    sums = Sums(job.empty(7, heads, sampled, LEVELS), job.empty(3, heads, sampled))
    passes.sum_levels(sums, packed, scores, totals, sample, call.scale)
    curves = Curves(job.empty(heads, LEVELS + 1, COLUMNS))
    passes.error_curves(curves, sums, totals, query_blocks)
    return Prepared(packed, scores, curves)


def pack(job: Job, moments: Moments, int8: bool) -> Packed:
    call, layout, empty = job.call, job.layout, job.empty
    _, queries, heads, dim = call.q.shape
    padded, keys = len(layout.q_order), len(layout.k_order)
    count = keys // KEY_BLOCK
    # bf16's range lets a kernel keep one shift for a whole row.
    scored, values = (torch.int8, torch.bfloat16) if int8 else (call.q.dtype, call.v.dtype)
    pooled = pooled_dtype(call.q)
    packed = Packed(
        q=empty(heads, padded, dim, dtype=scored),
        k=empty(heads, keys, dim, dtype=scored),
        v=empty(heads, keys, dim, dtype=values),
        q_scales=empty(heads, queries) if int8 else None,
        k_scales=empty(heads, count) if int8 else None,
        q_means=empty(heads, padded // KEY_BLOCK, dim, dtype=pooled),
        v_means=empty(heads, count, dim, dtype=pooled),
        far_keys=empty(heads, count, dim, dtype=scored),
        peaks=empty(2, heads, count),
        offsets=empty(heads, padded),
        distances=empty(heads, padded),
    )
    job.passes.pack(packed, call, moments, layout.q_order, layout.k_order)
    return packed


def pooled_dtype(x: Tensor) -> torch.dtype:
    """Many processors are slow in bf16, and GPUs in fp32."""
    return torch.float32 if x.is_cpu else torch.bfloat16


def moments_of(call: Call) -> Moments:
    """Softmax ignores any vector taken from all keys alike, so a sample's mean serves as well as the true one."""
    found: list[Tensor] = []
    for x in call[:2]:
        (_, tokens, heads, dim), (_, *strides) = x.shape, x.stride()
        step = tokens // MOMENT_TOKENS | 1
        sample = x.as_strided((tokens // step, heads, dim), (step * strides[0], *strides[1:]))
        found += torch.var_mean(sample.float() if x.dtype == torch.float16 else sample, 0)
    return Moments(*map(Tensor.contiguous, found))


def choose(job: Job, curves: Curves, limits: Limits, earlier: Tensor | None = None) -> Plan:
    heads = len(curves.table)
    plan = Plan(job.empty(3, heads, dtype=torch.int64), job.empty(heads + 2, 2))
    job.passes.choose_levels(plan, curves, limits, earlier)
    return plan


def attend(job: Job, prepared: Prepared, levels: Tensor, earlier: Attended | None = None) -> Attended:
    """Add the blocks that `Plan.levels` keeps to those of an `earlier` pass."""
    (call, layout, backend, passes), (packed, scores, curves) = job, prepared
    (heads, query_blocks, count), dim = layout.kinds.shape, call.q.shape[3]
    selection = Selection(
        job.empty(1, heads, query_blocks, count, dtype=torch.int32),
        job.empty(1, heads, query_blocks, 2, dtype=torch.int32),
        job.empty(heads, query_blocks, dim),
        job.empty(heads, query_blocks),
    )
    passes.list_blocks(selection, packed, scores, layout.kinds, curves, levels)
    q, k, v = (
        x.as_strided((1, given.shape[1], heads, dim), (x.numel(), dim, x.stride(0), 1))
        for x, given in zip(packed[:3], call[:3], strict=True)
    )
    scales = (
        None
        if packed.q_scales is None or packed.k_scales is None
        else Scales(packed.q_scales[None], packed.k_scales[None])
    )
    blocks = BlockList(selection.index, selection.counts, head_order=levels[2])
    kept = backend.run(Call(q, k, v, call.scale, rows.mask_for(v, call.mask), call.causal, blocks, scales))
    return Attended(kept if earlier is None else _merge(kept, earlier.kept), selection, levels)


def unpack(job: Job, prepared: Prepared, attended: Attended) -> Unpacked:
    (packed, scores, curves), (kept, selection, levels), (_, queries, heads, _) = prepared, attended, job.call.q.shape
    unpacked = Unpacked(job.empty(*job.call.q.shape, dtype=job.call.v.dtype), job.empty(3, heads, queries))
    job.passes.unpack(unpacked, kept, packed, scores, selection, curves, levels, job.layout.q_order, job.call.scale)
    return unpacked


def verify(job: Job, unpacked: Unpacked, share: float, turn: int) -> list[np.ndarray]:
    """Compute the text rows and this `share` of the rest from the caller's own tensors, and write them into the output.

    Returns `Compared.errors`, `Draw.chances` and `Draw.sizes`, on the host.
    """
    call, layout, backend, passes = job
    _, queries, heads, _ = call.q.shape
    strata, text = count_blocks(queries, STRATUM), queries - (layout.video.stop - layout.video.start)
    # The kernel computes whole tiles of rows.
    tiles = count_blocks(round(share * queries) + text + strata * 2 * bool(text), ROWS_STEP)
    drawn = min(tiles * ROWS_STEP, queries) // strata * strata
    draw = Draw(job.empty(heads, drawn, dtype=torch.int64), job.empty(heads, drawn), job.empty(heads, strata))
    passes.draw_rows(draw, unpacked.risks, layout.video, turn)
    compared = Compared(unpacked.out, job.empty(heads, drawn))
    passes.compare(compared, rows.exact(backend, call, draw.rows, layout.kinds), draw.rows)
    if text:  # Their errors, which are large and now gone, say nothing of the video's.
        compared.errors.masked_fill_((draw.rows < layout.video.start) | (draw.rows >= layout.video.stop), 0)
    found = torch.cat((compared.errors, draw.chances, draw.sizes), dim=1).cpu().numpy()
    return [found[:, :drawn], found[:, drawn:-strata], found[:, -strata:]]


def _merge(result: Result, other: Result) -> Result:
    """Attention over two disjoint sets of keys, from the attention over each. It reuses `result.out`."""
    assert result.lse is not None and other.lse is not None  # noqa: PT018
    weight = (other.lse - result.lse).sigmoid().nan_to_num(0)
    return Result(result.out.lerp_(other.out, weight[..., None].to(other.out.dtype)), result.lse.logaddexp(other.lse))
