"""One pass over each of Q, K and V: reorder, centre, quantise, and take the statistics that selection needs."""

import functools
from importlib.util import find_spec
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from lightx2v_xpu.attention.approx.order import SMALLEST_BOX, compact_order
from lightx2v_xpu.attention.approx.replay import constant
from lightx2v_xpu.attention.site import Grid
from lightx2v_xpu.backends.contract import KEY_BLOCK, QUERY_BLOCK, Call, Scales, count_blocks, power_of_two, unexpanded

INT8_MAX = 127
MOMENT_KEYS = 512
HAS_TRITON = find_spec("triton") is not None


class Packed(NamedTuple):
    """A tensor in the new order, heads first, padded to whole query blocks by repeating its last token."""

    rows: Tensor
    """[H, L, D]. bf16 whatever the input: its range lets a kernel keep one shift for a whole row."""
    means: Tensor
    """[H, L / SMALLEST_BOX, D], fp32."""
    energy: Tensor
    """[H, L], fp32: each row's weighted sum of squares."""
    int8: Tensor | None
    """[H, L, D], after `rotation`, which changes no product of Q and K."""
    scales: Tensor | None
    """[H, L / rows that share a scale]"""

    def block_means(self, block: int) -> Tensor:
        return self.means.unflatten(1, (-1, block // SMALLEST_BOX)).mean(2)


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

    @property
    def order(self) -> Tensor:
        """The caller's row for each packed query."""
        return compact_order(self.grid, self.centre.device)

    @property
    def masked(self) -> bool:
        return self.mask is not None or self.causal

    def centre_scores(self) -> Tensor:
        """[Lq, H], in the caller's order."""
        heads = zip(self.q.rows[:, : self.queries], self.centre * self.scale, strict=True)
        scores = torch.stack([q.float() @ centre for q, centre in heads], dim=1)
        return torch.empty_like(scores).index_copy_(0, self.order, scores)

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


def fuses(x: Tensor) -> bool:
    return HAS_TRITON and x.device.type in ("xpu", "cuda")


def pack_call(call: Call, grid: Grid | None, int8: bool, reused: Packing | None = None) -> Packing:
    """Pack a call of one sample, into the tensors of `reused` if that is given.

    `grid` reorders the queries, and the keys if they are as many.
    """
    q, k, v, mask = call.q[0], call.k[0], call.v[0], call.mask
    if (group := q.shape[1] // k.shape[1]) > 1:
        k, v = (x.repeat_interleave(group, dim=1) for x in (k, v))
    grid = grid or (1, 1, len(q))
    order = compact_order(grid, q.device)
    key_order = order if len(k) == len(q) else compact_order((1, 1, len(k)), q.device)
    packed_q, packed_k, packed_v = (
        reused[:3] if reused else (blank(q, 1 if int8 else 0), blank(k, KEY_BLOCK if int8 else 0), blank(v, 0))
    )
    pack = fill_fused if fuses(q) else fill
    pack(packed_v, v, key_order, None, None)
    # Softmax ignores any vector taken from all keys alike, so a sample's mean serves as well as the true one.
    variance, centre = torch.var_mean(k[:: count_blocks(len(k), MOMENT_KEYS) | 1].float(), dim=0)
    pack(packed_k, k, key_order, centre, None)
    # Weighted so, a query's energy is the variance of its products with the keys.
    pack(packed_q, q, order, None, variance)
    if mask is not None and mask.dtype == torch.float16:
        mask = unexpanded(mask).float().expand(mask.shape)
    return Packing(packed_q, packed_k, packed_v, centre, grid, len(q), len(k), call.scale, mask, call.causal)


def blank(x: Tensor, scale_rows: int) -> Packed:
    """Room for `x`, [L, H, D], with one int8 scale for every `scale_rows` rows, or no int8 copy if that is 0."""
    tokens, heads, dim = x.shape
    length = count_blocks(tokens, QUERY_BLOCK) * QUERY_BLOCK
    return Packed(
        x.new_empty(heads, length, dim, dtype=torch.bfloat16),
        x.new_empty(heads, length // SMALLEST_BOX, dim, dtype=torch.float32),
        x.new_empty(heads, length, dtype=torch.float32),
        x.new_empty(heads, length, dim, dtype=torch.int8) if scale_rows else None,
        x.new_empty(heads, length // scale_rows, dtype=torch.float32) if scale_rows else None,
    )


@constant
def rotation(dim: int, device: torch.device) -> Tensor:
    """[D, D]: random signs, then a Hadamard transform of each group of channels, with entries of 1 and -1.

    It spreads a large channel over the rest, which would otherwise share a few of int8's steps.
    """
    mixed = _mixed_channels(dim)
    hadamard = functools.reduce(np.kron, [np.array([[1, 1], [1, -1]])] * (mixed.bit_length() - 1))
    groups = torch.from_numpy(np.kron(np.eye(dim // mixed, dtype=np.int8), hadamard)).to(device)
    return (_signs(dim, device)[:, None] * groups).bfloat16()


@constant
def _signs(dim: int, device: torch.device) -> Tensor:
    return torch.from_numpy(np.random.default_rng(0).choice([-1, 1], dim)).to(device, torch.float32)


def _mixed_channels(dim: int) -> int:
    """The largest power of two that divides `dim`."""
    return dim & -dim


def fill(packed: Packed, x: Tensor, order: Tensor, centre: Tensor | None, weights: Tensor | None) -> None:
    """A head at a time, so that the intermediate values stay in cache."""
    order = torch.cat((order, order[-1].expand(packed.rows.shape[1] - len(order))))
    for h in range(x.shape[1]):
        ordered = x[:, h].index_select(0, order)
        rows = ordered.float()
        packed.rows[h] = ordered if centre is None else rows.sub_(centre[h])
        torch.mean(rows.unflatten(0, (-1, SMALLEST_BOX)), 1, out=packed.means[h])
        packed.energy[h] = rows.norm(dim=1).square_() if weights is None else rows.square() @ weights[h]
        if packed.int8 is not None and packed.scales is not None:
            groups = (packed.rows[h] @ rotation(x.shape[2], x.device)).float().view(packed.scales.shape[1], -1)
            steps = groups.abs().amax(1).clamp(min=1e-30) / INT8_MAX
            packed.int8[h] = groups.div_(steps[:, None]).round_().view_as(rows)
            packed.scales[h] = steps * _mixed_channels(x.shape[2]) ** -0.5


def fill_fused(packed: Packed, x: Tensor, order: Tensor, centre: Tensor | None, weights: Tensor | None) -> None:
    from lightx2v_xpu.attention.approx.fused import pack_block

    heads, length, dim = packed.rows.shape
    with torch.accelerator.device_index(x.device.index):
        pack_block[(length // KEY_BLOCK * heads,)](
            x, order, centre, weights, _signs(dim, x.device), *packed, x.stride(), len(order), length, heads,
            D=dim, BLOCK_D=power_of_two(dim), ROWS=KEY_BLOCK, BOX=SMALLEST_BOX, INT8_MAX=INT8_MAX,
            MIXED=_mixed_channels(dim), SCALE_EACH_ROW=packed.scales is not None and packed.scales.shape[1] == length,
        )  # fmt: skip
