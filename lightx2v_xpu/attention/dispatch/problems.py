"""Small calls that expose what a kernel may get wrong on hardware that it has never met.

All have two query heads for each key head and lengths that fit no tile, and lie inside buffers full
of NaN. They are alike in every property on which Triton specialises, so that they share compilations.
"""

import math
from collections.abc import Iterator

import torch
from torch import Tensor

from lightx2v_xpu.attention.dispatch.kinds import Variant
from lightx2v_xpu.attention.masks import BlockMap, block_list, block_map
from lightx2v_xpu.backends.contract import KEY_BLOCK, QUERY_BLOCK, BlockList, Call, Scales, count_blocks, unexpanded

HEADS, KV_HEADS = 4, 2
MARGIN = 16
LOUD = 1e4
PENALTY = -9984.0
"""What diffusers' additive masks hold in bf16."""


def problems(variant: Variant, device: torch.device) -> Iterator[tuple[str, Call]]:
    """Named calls on `device`, the same every time."""
    maker = _Maker(variant, device)
    for name, (q, k, v) in maker.inputs():
        call = maker.call(q, k, v)
        if not variant.listed:
            yield name, call
        if variant.listed or variant.mask or variant.causal:
            yield f"{name}, with a block list", call._replace(blocks=maker.blocks(call))
    if variant.listed and not (variant.mask or variant.causal or variant.int8):
        yield "shuffled pages", maker.paged()


class _Maker:
    def __init__(self, variant: Variant, device: torch.device) -> None:
        self.variant, self.device = variant, device
        self.rng = torch.Generator("cpu").manual_seed(0)

    def normal(self, *shape: int) -> Tensor:
        return torch.randn(shape, generator=self.rng, dtype=torch.float32, device="cpu")

    def qkv(self, batch: int, queries: int, keys: int) -> tuple[Tensor, Tensor, Tensor]:
        sizes = ((queries, HEADS), (keys, KV_HEADS), (keys, KV_HEADS))
        q, k, v = (self.normal(batch, *size, self.variant.head_dim) for size in sizes)
        return q, k, v

    def inputs(self) -> Iterator[tuple[str, tuple[Tensor, Tensor, Tensor]]]:
        yield "ragged lengths", self.qkv(2, 301, 333)
        yield "less than a tile", self.qkv(3, 9, 13)
        q, k, v = self.qkv(1, 45, 2101)
        yield "many keys and large values", (q / 8, k, (v + 4) * (1e6 if self.variant.dtype == torch.bfloat16 else 50))
        q, k, v = self.qkv(1, 141, 333)
        # Scores rise to hundreds along even rows, and fall as far along odd ones.
        k[..., 0] = torch.linspace(10, 30, 333, device="cpu")[:, None]
        q[:, 0::2, :, 0], q[:, 1::2, :, 0] = (sign * 12 * self.variant.head_dim**0.5 for sign in (1, -1))
        yield "steep scores", (q, k, v)

    def call(self, q: Tensor, k: Tensor, v: Tensor) -> Call:
        variant, mask, scales = self.variant, None, None
        if variant.mask:
            mask = self.mask(q, v).to(self.device).expand(len(q), HEADS, q.shape[1], k.shape[1])
        if variant.int8:
            q, k, scales = self.quantised(q, k)
        q, k, v = (self.padded(x.to(variant.dtype) if x.is_floating_point() else x) for x in (q, k, v))
        return Call(q, k, v, variant.head_dim**-0.5, mask, variant.causal, scales=scales)

    def padded(self, x: Tensor) -> Tensor:
        batch, tokens, heads, dim = x.shape
        buffer = x.new_full((batch, tokens + 2 * MARGIN, heads + 1, dim), math.nan if x.is_floating_point() else 127)
        buffer[:, MARGIN:-MARGIN, :heads] = x
        return buffer.to(self.device)[:, MARGIN:-MARGIN, :heads]

    def mask(self, q: Tensor, v: Tensor) -> Tensor:
        """A whole block, an absent one, and scattered keys. The values of keys that no row sees are made loud."""
        allowed = self.normal(len(q), 1, q.shape[1] if self.variant.dense else 1, v.shape[1]) > 0
        allowed[..., 2 * KEY_BLOCK : 3 * KEY_BLOCK] = True
        allowed[..., KEY_BLOCK : 2 * KEY_BLOCK] = False
        v[~allowed.any(2)[:, 0]] = LOUD
        if self.variant.dense:
            allowed[:, :, 5] = False
        if self.variant.mask == torch.bool:
            return allowed
        bias = self.normal(*allowed.shape).where(allowed, -math.inf)
        bias[..., 2 * KEY_BLOCK : 3 * KEY_BLOCK] = 0
        bias[..., 3] = PENALTY
        bias[..., 0] = 0  # Under PENALTY alone, fp32 scores would keep too few digits to check.
        v[:, 0] = v[:, 0].clamp(max=1)
        return bias.to(self.variant.mask)

    def quantised(self, q: Tensor, k: Tensor) -> tuple[Tensor, Tensor, Scales]:
        q_scale = q.abs().amax(3) / 127
        k_scale = torch.stack([block.abs().amax((1, 3)) for block in k.split(KEY_BLOCK, dim=1)], dim=1) / 127
        per_key = k_scale.repeat_interleave(KEY_BLOCK, dim=1)[:, : k.shape[1]]
        q, k = ((x / scale[..., None]).round().to(torch.int8) for x, scale in ((q, q_scale), (k, per_key)))
        return q, k, Scales(*(scale.mT.contiguous().to(self.device) for scale in (q_scale, k_scale)))

    def blocks(self, call: Call) -> BlockList:
        """The call's own list; for a caller's lists, thinned differently for each head and query block."""
        found = block_map(call)
        if self.variant.listed:
            shape = (len(call.q), HEADS, count_blocks(call.q.shape[1], QUERY_BLOCK), found.visited.shape[-1])
            kept = (self.normal(*shape) > -0.5).to(self.device)
            found = BlockMap(found.visited & kept, found.whole.expand(shape))
        return block_list(found, call)

    def paged(self) -> Call:
        """Blocks out of order, one of them twice, and a last one cut short, with NaN in all the rest."""
        q, k, v = self.qkv(1, 141, 5 * KEY_BLOCK)
        key_end = KEY_BLOCK + 21
        for x in (k, v):
            x[:, key_end : 3 * KEY_BLOCK] = math.nan
        index, counts, end = (
            torch.tensor(x, dtype=torch.int32, device=self.device) for x in ([4, 0, 3, 0, 1, 2], [4, 5], [key_end])
        )
        shape = (1, HEADS, count_blocks(q.shape[1], QUERY_BLOCK), -1)
        return self.call(q, k, v)._replace(blocks=BlockList(index.expand(shape), counts.expand(shape), end))


def on_cpu(call: Call) -> Call:
    def moved(x: Tensor | None) -> Tensor | None:
        return None if x is None else unexpanded(x).cpu().expand(x.shape)

    return call._replace(
        q=call.q.cpu(),
        k=call.k.cpu(),
        v=call.v.cpu(),
        mask=moved(call.mask),
        blocks=call.blocks and BlockList(call.blocks.index.cpu(), call.blocks.counts.cpu(), moved(call.blocks.key_end)),
        scales=call.scales and Scales(call.scales.q.cpu(), call.scales.k.cpu()),
    )
