"""One pass over each of Q, K and V: reorder, centre, quantise, and take the statistics that selection needs."""

from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from lightx2v_xpu.attention.approx.fused import MAX_PRODUCT_DIM, fuses
from lightx2v_xpu.attention.approx.mixing import SKETCH_COLUMNS, mixed_channels, projection, rotation, signs, tile_width
from lightx2v_xpu.attention.approx.order import SMALLEST_BOX, compact_order, compact_places, scattered
from lightx2v_xpu.attention.approx.replay import together
from lightx2v_xpu.attention.approx.slots import InPlace
from lightx2v_xpu.attention.layer_state import Grid
from lightx2v_xpu.attention.masks import BlockMap, block_map
from lightx2v_xpu.backends.contract import KEY_BLOCK, QUERY_BLOCK, Call, Scales, count_blocks, unexpanded

INT8_MAX = 127
MOMENT_KEYS = 512


class Unread(NamedTuple):
    """A call of one sample, whose Q, K and V only `fill` may read."""

    q: InPlace
    k: InPlace
    v: InPlace
    scale: float
    mask: Tensor | None
    causal: bool

    @staticmethod
    def of(call: Call) -> "Unread":
        return Unread(InPlace(call.q), InPlace(call.k), InPlace(call.v), call.scale, call.mask, call.causal)


class Packed(NamedTuple):
    """A tensor in the new order, heads first, padded to whole query blocks by repeating its last token."""

    rows: Tensor
    """[H, L, D]. bf16 whatever the input: its range lets a kernel keep one shift for a whole row."""
    means: Tensor
    """[H, L / SMALLEST_BOX, D]"""
    energy: Tensor
    """[H, L], fp32: each row's weighted sum of squares."""
    int8: Tensor | None
    """[H, L, D], after `rotation`, which changes no product of Q and K."""
    scales: Tensor | None
    """[H, L / rows that share a scale]"""
    sketch: Tensor | None
    """[H, L, SKETCH_COLUMNS], after `projection`."""

    def block_means(self, block: int) -> Tensor:
        return self.means.unflatten(1, (-1, block // SMALLEST_BOX)).mean(2, dtype=torch.float32)


class Packing(NamedTuple):
    """One sample, packed. Scores on these keys are lower than on the caller's by `Q . centre`."""

    q: Packed
    k: Packed
    v: Packed
    centre: Tensor
    """[H, D]"""
    grid: Grid
    queries: int
    keys: int
    scale: float
    mask: Tensor | None
    causal: bool
    blocks: BlockMap

    @property
    def order(self) -> Tensor:
        """The caller's row for each packed query."""
        return compact_order(self.grid, self.centre.device)

    @property
    def sketch(self) -> Tensor:
        assert self.v.sketch is not None
        return self.v.sketch

    @property
    def masked(self) -> bool:
        return self.mask is not None or self.causal

    @property
    def plain(self) -> bool:
        """Whether the fused passes that multiply Q and K can serve it."""
        return not self.masked and self.q.rows.shape[2] <= MAX_PRODUCT_DIM

    def centre_scores(self) -> Tensor:
        """[Lq, H], in the caller's order."""
        heads = zip(self.q.rows[:, : self.queries], self.centre * self.scale, strict=True)
        scores = torch.stack([q.float() @ centre for q, centre in heads], dim=1)
        return scores[compact_places(self.grid, scores.device)]

    def as_call(self, int8: bool = False) -> Call:
        q, k, scales = self.q.rows, self.k.rows, None
        if int8:
            assert self.q.int8 is not None
            assert self.k.int8 is not None
            assert self.q.scales is not None
            assert self.k.scales is not None
            q, k, key_blocks = self.q.int8, self.k.int8, count_blocks(self.keys, KEY_BLOCK)
            scales = Scales(
                self.q.scales[None, :, : self.queries].contiguous(), self.k.scales[None, :, :key_blocks].contiguous()
            )
        lengths = ((q, self.queries), (k, self.keys), (self.v.rows, self.keys))
        q, k, v = (x[None, :, :n].transpose(1, 2) for x, n in lengths)
        return Call(q, k, v, self.scale, self.mask, self.causal, scales=scales)


def estimating_dtype(x: Tensor) -> torch.dtype:
    """Many processors are slow in bf16, and GPUs in fp32."""
    return torch.float32 if x.is_cpu else torch.bfloat16


def pack_call(call: Unread, grid: Grid | None, int8: bool) -> Packing:
    """`grid` reorders the queries, and the keys if they are as many."""
    q, k, v, scale, mask, causal = call
    (_, queries, heads, _), keys, device = q.tensor.shape, k.tensor.shape[1], q.tensor.device
    grid = grid or (1, 1, queries)
    order = compact_order(grid, device)
    key_order = order if keys == queries else compact_order((1, 1, keys), device)

    def pack(x: InPlace, order: Tensor, scale_rows: int = 0, sketched: bool = False, **moments: Tensor) -> Packed:
        packed = blank(x.tensor, heads, len(order), scale_rows, sketched)
        (fill_fused if fuses(x.tensor) else fill)(packed, x, order, **moments)
        return packed

    def pack_scores() -> tuple[Packed, Packed, Tensor]:
        sample = pack(k, scattered(MOMENT_KEYS, keys, device))
        # Softmax ignores any vector taken from all keys alike, so a sample's mean serves as well as the true one.
        centre = sample.means.mean(1, dtype=torch.float32)
        packed_k, packed_q = together(
            lambda: pack(k, key_order, KEY_BLOCK if int8 else 0, centre=centre),
            # Weighted so, a query's energy is the variance of its products with the keys.
            lambda: pack(q, order, 1 if int8 else 0, weights=_variance(sample.rows)),
        )
        return packed_q, packed_k, centre

    packed_v, (packed_q, packed_k, centre), blocks = together(
        partial(pack, v, key_order, sketched=True),
        pack_scores,
        lambda: BlockMap(*(x[0] for x in block_map(Call(q.tensor, k.tensor, v.tensor, scale, mask, causal)))),
    )
    if mask is not None and mask.dtype == torch.float16:
        mask = unexpanded(mask).float().expand(mask.shape)
    return Packing(packed_q, packed_k, packed_v, centre, grid, queries, keys, scale, mask, causal, blocks)


def _variance(rows: Tensor) -> Tensor:
    """Over the tokens of [H, L, D], in two steps, because a GPU is slow to reduce a few long columns."""
    return rows.float().unflatten(1, (SMALLEST_BOX, -1)).var(1).mean(1)


def blank(x: Tensor, heads: int, tokens: int, scale_rows: int, sketched: bool) -> Packed:
    """Room for tokens of `x`, with one int8 scale for every `scale_rows` rows, or no int8 copy if that is 0."""
    dim, length = x.shape[-1], count_blocks(tokens, QUERY_BLOCK) * QUERY_BLOCK
    return Packed(
        x.new_empty(heads, length, dim, dtype=torch.bfloat16),
        x.new_empty(heads, length // SMALLEST_BOX, dim, dtype=estimating_dtype(x)),
        x.new_empty(heads, length, dtype=torch.float32),
        x.new_empty(heads, length, dim, dtype=torch.int8) if scale_rows else None,
        x.new_empty(heads, length // scale_rows, dtype=torch.float32) if scale_rows else None,
        x.new_empty(heads, length, SKETCH_COLUMNS, dtype=estimating_dtype(x)) if sketched else None,
    )


def fill(
    packed: Packed, source: InPlace, order: Tensor, centre: Tensor | None = None, weights: Tensor | None = None
) -> None:
    """A head at a time, so that the intermediate values stay in cache."""
    order = torch.cat((order, order[-1].expand(packed.rows.shape[1] - len(order))))
    x, heads = source.tensor[0], len(packed.rows)
    for h in range(heads):
        ordered = x[:, h * x.shape[1] // heads].index_select(0, order)
        rows = ordered.float()
        packed.rows[h] = ordered if centre is None else rows.sub_(centre[h])
        packed.means[h] = rows.unflatten(0, (-1, SMALLEST_BOX)).mean(1)
        packed.energy[h] = rows.norm(dim=1).square_() if weights is None else rows.square() @ weights[h]
        if packed.sketch is not None:
            packed.sketch[h] = rows @ projection(x.shape[2], x.device)
        if packed.int8 is not None and packed.scales is not None:
            groups = (packed.rows[h] @ rotation(x.shape[2], x.device)).float().view(packed.scales.shape[1], -1)
            steps = groups.abs().amax(1).clamp(min=1e-30) / INT8_MAX
            packed.int8[h] = groups.div_(steps[:, None]).round_().view_as(rows)
            packed.scales[h] = steps * mixed_channels(x.shape[2]) ** -0.5


def fill_fused(
    packed: Packed, source: InPlace, order: Tensor, centre: Tensor | None = None, weights: Tensor | None = None
) -> None:
    from lightx2v_xpu.attention.approx.fused.tokens import pack_block

    x, (heads, length, dim) = source.tensor, packed.rows.shape
    with torch.accelerator.device_index(x.device.index):
        pack_block[(length // KEY_BLOCK * heads,)](
            x, source.shift, order, centre, weights, signs(dim, x.device), *packed, x.stride()[1:], len(order), length,
            heads, heads // x.shape[2],
            D=dim, BLOCK_D=tile_width(dim), ROWS=KEY_BLOCK, BOX=SMALLEST_BOX, INT8_MAX=INT8_MAX, COLUMNS=SKETCH_COLUMNS,
            MIXED=mixed_channels(dim), SCALE_EACH_ROW=packed.scales is not None and packed.scales.shape[1] == length,
        )  # fmt: skip
