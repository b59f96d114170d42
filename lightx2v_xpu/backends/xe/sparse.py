"""Launches the three sparse passes whose PyTorch forms move the most bytes: pack.cl, score_blocks.cl and unpack.cl."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from lightx2v_xpu.backends.contract import KEY_BLOCK, QUERY_BLOCK, Call, Result, count_blocks, readable
from lightx2v_xpu.backends.sparse import Passes, rotation
from lightx2v_xpu.backends.sparse_contract import INT8_MAX, TINY, Curves, Moments, Packed, Scores, Selection, Unpacked
from lightx2v_xpu.backends.xe.engine import FLOP_PER_ELEMENT
from lightx2v_xpu.backends.xe.kernel import XeKernel
from lightx2v_xpu.backends.xe.modules import SIMD8, SIMD16, VECTOR, Family, Pack, ScoreBlocks, Unpack

CHUNK_BYTES = 16
TILE_ROWS, TILE_WORDS = 8, 8
# The key blocks that one work-group scores.
RUN = 8


class XePasses(XeKernel, Passes):
    def pack(self, packed: Packed, call: Call, moments: Moments, q_order: Tensor, k_order: Tensor) -> None:
        (_, queries, heads, dim), (_, keys, kv_heads, _) = call.q.shape, call.k.shape
        tokens = [readable(x, CHUNK_BYTES) for x in call[:3]]
        q_blocks, k_blocks = len(q_order) // KEY_BLOCK, len(k_order) // KEY_BLOCK
        arguments = (
            *(*packed, *tokens, *(x.float() for x in moments), q_order, k_order, rotation(dim, q_order.device)),
            *(stride * x.element_size() for x in tokens for stride in x.stride()[1:3]),
            *(queries, q_blocks, k_blocks, heads, kv_heads, dim, packed.q_means.dtype == torch.bfloat16),
            *(call.scale, math.sqrt(2 * math.log(keys))),
        )
        module, groups = Pack(VECTOR, call.v.dtype, 128 if dim <= 128 else 256), (q_blocks + 2 * k_blocks) * heads
        self.engine(q_order.device).run(module, groups, KEY_BLOCK * dim * FLOP_PER_ELEMENT, arguments)

    def score_blocks(self, scores: Scores, packed: Packed, k_mean: Tensor, scale: float) -> None:
        (heads, rows, count), dim = scores.blocks.shape, packed.k.shape[2]
        q = packed.q_means.float().unflatten(1, (rows, -1)).mean(2)
        if packed.k_scales is None:
            q, factors = q.to(packed.k.dtype), torch.full_like(scores.lse, scale)
            shifts = (q * k_mean.float().repeat_interleave(heads // len(k_mean), 0)[:, None]).sum(2) * scale
        else:
            steps = q.abs().amax(2).clamp_(min=TINY) / INT8_MAX
            q, factors, shifts = (q / steps[..., None]).round_().to(torch.int8), steps * scale, torch.zeros_like(steps)
        arguments = scores.blocks, q, _tiles(packed.k), packed.k_scales, factors, shifts, rows, count, RUN, dim
        groups = heads * count_blocks(rows, QUERY_BLOCK) * count_blocks(count, RUN)
        module = ScoreBlocks(self._unpaired(q.device), packed.v.dtype)
        self.engine(q.device).run(module, groups, 2 * QUERY_BLOCK * RUN * KEY_BLOCK * dim, arguments)

    def unpack(
        self, unpacked: Unpacked, kept: Result, packed: Packed, scores: Scores, selection: Selection, curves: Curves,
        plan: Tensor, order: Tensor, scale: float,
    ) -> None:  # fmt: skip
        assert kept.lse is not None
        (_, queries, heads, dim), (_, blocks, count) = kept.out.shape, scores.blocks.shape
        family = self._unpaired(order.device)
        far = _tiles(F.pad(packed.far_keys, (0, 0, 0, -count % family.lanes)))
        thresholds = curves.table[:, :, 0].gather(1, plan[0, :, None])
        arguments = (
            *(*unpacked, kept.out.contiguous(), kept.lse.contiguous(), packed.q, packed.q_scales, far, packed.k_scales),
            *(packed.offsets, packed.distances, scores.blocks, scores.lse, selection.fill, selection.fill_mass),
            *(thresholds, order, far[0].nbytes, queries, count, heads, dim, scale),
        )
        flop = QUERY_BLOCK * dim * (2 * count + FLOP_PER_ELEMENT)
        self.engine(order.device).run(Unpack(family, unpacked.out.dtype), blocks * heads, flop, arguments)

    def _unpaired(self, device: torch.device) -> Family:
        return SIMD16 if self.family(device) == SIMD16 else SIMD8


def _tiles(keys: Tensor) -> Tensor:
    """[H, keys, D] as tiles.h takes it. It moves as words, which is the faster way."""
    words = keys.view(torch.int32)
    if spare := -words.shape[2] % TILE_WORDS:
        words = F.pad(words, (0, spare))
    return words.unflatten(2, (-1, TILE_WORDS)).unflatten(1, (-1, TILE_ROWS)).transpose(2, 3).contiguous()
