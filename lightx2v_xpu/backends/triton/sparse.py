"""The launches of the sparse passes' Triton kernels."""

import math
from functools import cache, lru_cache
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from lightx2v_xpu.backends.contract import KEY_BLOCK, Call, Result, count_blocks, power_of_two
from lightx2v_xpu.backends.sparse import Passes, luck, rotation
from lightx2v_xpu.backends.sparse_contract import (
    Compared,
    Curves,
    Draw,
    Limits,
    Moments,
    Packed,
    Plan,
    Sample,
    Scores,
    Selection,
    Sums,
    Unpacked,
)
from lightx2v_xpu.backends.triton.gpu import missing
from lightx2v_xpu.backends.triton.launch import launch

ROWS = 16


@cache
def _kernels() -> ModuleType:
    from lightx2v_xpu.backends.triton.kernels import sparse

    return sparse


def _launch(name: str, grid: tuple[int, ...], *arguments: Any, dim: int = 0, **options: int) -> None:
    if dim:
        # Pipelining the loads of wider tiles would not fit the shared memory of a desktop GPU.
        options.update(D=dim, BLOCK_D=max(power_of_two(dim), 32), num_stages=3 if dim <= 128 else 1)
    launch(getattr(_kernels(), name), grid, *arguments, **options)


def _all(blocks: int) -> int:
    """A tile that holds them. One size serves all short videos."""
    return max(power_of_two(blocks), 512)


@lru_cache(maxsize=8)
def _signs(dim: int, device: torch.device) -> Tensor:
    """What `rotation` multiplies each channel by before the sums and differences."""
    return rotation(dim, device)[:, :: dim & -dim].sum(1)


class TritonPasses(Passes):
    def missing(self, device: torch.device) -> str | None:
        return missing(device)

    def pack(self, packed: Packed, call: Call, moments: Moments, q_order: Tensor, k_order: Tensor) -> None:
        (_, queries, heads, dim), (_, keys, kv_heads, _) = call.q.shape, call.k.shape
        q_blocks, count = q_order.shape[0] // KEY_BLOCK, k_order.shape[0] // KEY_BLOCK
        _launch(
            "pack", ((q_blocks + 2 * count) * heads,), *packed, *call[:3], *moments, q_order, k_order,
            _signs(dim, q_order.device), call.q.stride(), call.k.stride(), call.v.stride(),
            queries, q_blocks, count, heads, heads // kv_heads, call.scale, math.sqrt(2 * math.log(keys)),
            dim=dim,
        )  # fmt: skip

    def score_blocks(self, scores: Scores, packed: Packed, k_mean: Tensor, scale: float) -> None:
        (heads, rows, count), tile = scores.blocks.shape, {"ROWS": 64, "BLOCKS": 16}
        _launch(
            "score_blocks", (count_blocks(rows, tile["ROWS"]), count_blocks(count, tile["BLOCKS"]), heads),
            scores.blocks, packed.q_means, packed.k, packed.k_scales, k_mean, rows, count, heads // len(k_mean), scale,
            dim=packed.q.shape[2], **tile,
        )  # fmt: skip

    def rank_blocks(self, scores: Scores, peaks: Tensor, kinds: Tensor) -> None:
        heads, rows, count = kinds.shape
        _launch(
            "rank_blocks", (rows, heads), *scores, peaks, kinds, kinds.stride(), count,
            BLOCKS=_all(count), num_warps=min(_all(count) // 512, 16),
        )  # fmt: skip

    def sum_levels(
        self, sums: Sums, packed: Packed, scores: Scores, totals: Tensor, sample: Sample, scale: float
    ) -> None:
        heads, rows, count = scores.blocks.shape
        queries = 0 if packed.q_scales is None else packed.q_scales.shape[1]
        _launch(
            "sum_levels", (len(sample.rows), heads), *sums, *sample, packed.q_scales, packed.k_scales, packed.v_means,
            packed.offsets, scores.blocks, scores.lse, totals, queries, rows, count, scale,
            dim=packed.q.shape[2], BLOCKS=32, ALL_BLOCKS=_all(count),
        )  # fmt: skip

    def error_curves(self, curves: Curves, sums: Sums, totals: Tensor, query_blocks: int) -> None:
        _launch("error_curves", (len(totals),), *curves, *sums, totals, query_blocks, SAMPLED=sums.rows.shape[2])

    def choose_levels(self, plan: Plan, curves: Curves, limits: Limits, earlier: Tensor | None) -> None:
        heads = len(curves.table)
        _launch(
            "choose_levels",
            (1,),
            *plan,
            *curves,
            earlier,
            heads,
            *map(float, limits),
            HEADS=max(power_of_two(heads), 16),
        )

    def list_blocks(
        self, selection: Selection, packed: Packed, scores: Scores, kinds: Tensor, curves: Curves, plan: Tensor
    ) -> None:
        heads, rows, count = kinds.shape
        _launch(
            "list_blocks", (count_blocks(rows, ROWS), heads), *selection, packed.v_means, scores.blocks, kinds, *curves,
            plan, kinds.stride(), rows, count, dim=packed.q.shape[2], ROWS=ROWS, BLOCKS=64, num_warps=8,
        )  # fmt: skip

    def unpack(
        self, unpacked: Unpacked, kept: Result, packed: Packed, scores: Scores, selection: Selection, curves: Curves,
        plan: Tensor, order: Tensor, scale: float,
    ) -> None:  # fmt: skip
        (heads, rows, count), (_, queries, _, dim), p = scores.blocks.shape, kept.out.shape, packed
        best, tile = p.offsets.new_empty(p.offsets.shape), 2 * ROWS
        _launch(
            "score_far_keys", (rows, heads), best, p.q, p.far_keys, p.k_scales, scores.blocks, *curves, plan, count,
            scale, dim=dim, BLOCKS=64,
        )  # fmt: skip
        _launch(
            "unpack", (count_blocks(queries, tile) * heads,), *unpacked, *kept, best, p.q_scales, p.offsets,
            p.distances, scores.lse, selection.fill, selection.fill_mass, order, queries, heads, dim=dim, ROWS=tile,
        )  # fmt: skip

    def draw_rows(self, draw: Draw, risks: Tensor, video: slice, turn: int) -> None:
        heads, strata = draw.sizes.shape
        _launch(
            "draw_rows", (strata, heads), *draw, risks, luck(risks.device), risks.shape[2], video.start, video.stop,
            draw.rows.shape[1] // strata, turn, num_warps=8,
        )  # fmt: skip

    def compare(self, compared: Compared, parts: Result, rows: Tensor) -> None:
        ranges, drawn, heads, dim = parts.out.shape
        _launch(
            "compare", (count_blocks(drawn, ROWS), heads), *compared, *parts, rows, drawn, ranges,
            dim=dim, ROWS=ROWS,
        )  # fmt: skip
