"""Turns a `Call` into the arguments of csrc/xe/attention.cl."""

import torch
from torch import Tensor

from lightx2v_xpu.backends.contract import (
    KEY_BLOCK,
    QUERY_BLOCK,
    Backend,
    Call,
    Result,
    count_blocks,
    readable,
    unexpanded,
)
from lightx2v_xpu.backends.xe.kernel import XeKernel
from lightx2v_xpu.backends.xe.modules import HEAD_DIMS, Attention
from lightx2v_xpu.backends.xe.signature import Argument

# The most rows, and bytes from row to row, that a 2D block operation takes.
MAX_EXTENT = 2**24
# The values of the enum in attention.cl.
MASK_KINDS = {None: 0, torch.bool: 1, torch.float16: 2, torch.bfloat16: 2, torch.float32: 3}


class XeBackend(XeKernel, Backend):
    name = "xe"

    def takes_int8(self, device: torch.device) -> bool:
        return True

    def run(self, call: Call) -> Result:
        device, family = call.q.device, self.family(call.q.device)
        batch, queries, heads, head_dim = call.q.shape
        keys = call.k.shape[1]
        if max(queries, keys, heads * head_dim * 8) > MAX_EXTENT:
            raise ValueError(
                f"xe takes at most {MAX_EXTENT} tokens and {MAX_EXTENT // 8} channels over all heads; "
                f"got q {tuple(call.q.shape)} and k {tuple(call.k.shape)}"
            )
        q, k, v = (in_rows(x, family.alignment) for x in (call.q, call.k, call.v))
        call = call._replace(q=q, k=k, v=v)
        out = v.new_empty(batch, queries, heads, v.shape[3])
        lse = v.new_empty(batch, queries, heads, dtype=torch.float32)

        module = Attention(family, v.dtype, call.scales is not None, min(n for n in HEAD_DIMS if n >= head_dim))
        groups = batch * heads * count_blocks(queries, QUERY_BLOCK) * count_blocks(v.shape[3], module.out_dim)
        key_blocks = count_blocks(keys, KEY_BLOCK) if call.blocks is None else max(call.blocks.index.shape[3], 1)
        flop_per_group = 2 * QUERY_BLOCK * KEY_BLOCK * key_blocks * (module.head_dim + module.out_dim)
        self.engine(device).run(module, groups, flop_per_group, arguments(call, out, lse))
        return Result(out[..., :head_dim].contiguous(), lse)


def in_rows(x: Tensor, alignment: int) -> Tensor:
    """`x`, copied unless the kernel can read it in place. Zeros pad a copy's channels to the alignment."""
    channels, size = x.shape[3], x.element_size()
    padded = count_blocks(channels * size, alignment) * alignment // size
    if padded == channels and channels <= x.stride(1) <= MAX_EXTENT // size:
        return readable(x, alignment)
    batch, _, heads, _ = unexpanded(x).shape
    copy = x.new_zeros(batch, x.shape[1], heads, padded)
    copy[..., :channels] = x[:batch, :, :heads]
    return copy.expand(*x.shape[:3], padded)


def arguments(call: Call, out: Tensor, lse: Tensor) -> list[Argument]:
    q, k, v, mask = call.q, call.k, call.v, call.mask
    index, counts, key_end = call.blocks[:3] if call.blocks else (None,) * 3
    (q_b, q_m, q_h, _), (k_b, k_n, k_h, _), (v_b, v_n, v_h, _) = map(_byte_strides, (q, k, v))
    return [
        *(q, k, v, out, lse, mask, index, counts, key_end, *(call.scales or (None, None))),
        *(q_b, q_h, q_m, k_b, k_h, v_b, v_h),
        *_byte_strides(mask),
        *_byte_strides(index)[:3],
        *_byte_strides(counts)[:3],
        *(k_n, v_n, k.shape[3] * k.element_size(), v.shape[3] * v.element_size()),
        *(q.shape[1], k.shape[1], q.shape[2], k.shape[2]),
        MASK_KINDS[None if mask is None else mask.dtype],
        *(call.causal, index is not None, key_end is not None, call.scale),
    ]


def _byte_strides(x: Tensor | None) -> list[int]:
    return [0] * 4 if x is None else [stride * x.element_size() for stride in x.stride()]
