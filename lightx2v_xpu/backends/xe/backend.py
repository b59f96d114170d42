"""Turns a `Call` into the arguments of csrc/xe/attention.cl."""

import threading
from functools import cache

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
from lightx2v_xpu.backends.xe import gpu, twin
from lightx2v_xpu.backends.xe.engine import Engine
from lightx2v_xpu.backends.xe.launcher import Arguments
from lightx2v_xpu.backends.xe.variants import SIMD16, Family, variant_for

# The most rows, and bytes from row to row, that a 2D block operation takes.
MAX_EXTENT = 2**24
# The values of the enum in attention.cl.
MASK_KINDS = {None: 0, torch.bool: 1, torch.float16: 2, torch.bfloat16: 2, torch.float32: 3}

_starting = threading.Lock()


class XeBackend(Backend):
    """A GPU runs the kernel of its own family, and CPU tensors run the twin of `twin_family`."""

    name = "xe"

    def __init__(self, twin_family: Family = SIMD16) -> None:
        self._twin_family = twin_family

    def missing(self, device: torch.device) -> str | None:
        if device.type == "xpu":
            return gpu.missing(device)
        return twin.missing() if device.type == "cpu" else f"xe runs on Intel GPUs, not on {device.type}"

    def takes_int8(self, device: torch.device) -> bool:
        return True

    def describe(self, device: torch.device) -> str:
        return self._family_on(device).name + " twin" * (device.type == "cpu")

    def run(self, call: Call) -> Result:
        device, family = call.q.device, self._family_on(call.q.device)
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

        variant = variant_for(family, v.dtype, call.scales is not None, head_dim)
        groups = batch * heads * count_blocks(queries, QUERY_BLOCK) * count_blocks(v.shape[3], variant.out_dim)
        key_blocks = count_blocks(keys, KEY_BLOCK) if call.blocks is None else max(call.blocks.index.shape[3], 1)
        flop_per_group = 2 * QUERY_BLOCK * KEY_BLOCK * key_blocks * (variant.head_dim + variant.out_dim)
        self.engine(device).run(variant, groups, flop_per_group, arguments(call, out, lse))
        return Result(out[..., :head_dim].contiguous(), lse)

    def engine(self, device: torch.device) -> Engine:
        with _starting:
            return _engine(device)

    def _family_on(self, device: torch.device) -> Family:
        family = gpu.family_of(device) if device.type == "xpu" else self._twin_family
        assert family is not None, "`missing` comes first"
        return family


@cache
def _engine(device: torch.device) -> Engine:
    return gpu.Gpu(device) if device.type == "xpu" else twin.Twin()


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


def arguments(call: Call, out: Tensor, lse: Tensor) -> Arguments:
    q, k, v, mask = call.q, call.k, call.v, call.mask
    index, counts, key_end, _ = call.blocks or (None,) * 4
    q_scale, k_scale = call.scales or (None, None)
    tensors = (q, k, v, out, lse, mask, index, counts, key_end, q_scale, k_scale)
    (q_b, q_m, q_h, _), (k_b, k_n, k_h, _), (v_b, v_n, v_h, _) = map(_byte_strides, (q, k, v))
    return Arguments(
        pointers=[(out if x is None else x).data_ptr() for x in tensors],
        longs=[
            *(q_b, q_h, q_m, k_b, k_h, v_b, v_h),
            *_byte_strides(mask),
            *_byte_strides(index)[:3],
            *_byte_strides(counts)[:3],
        ],
        ints=[
            *(k_n, v_n, k.shape[3] * k.element_size(), v.shape[3] * v.element_size()),
            *(q.shape[1], k.shape[1], q.shape[2], k.shape[2]),
            MASK_KINDS[None if mask is None else mask.dtype],
            *(call.causal, index is not None, key_end is not None),
        ],
        scale=call.scale,
    )


def _byte_strides(x: Tensor | None) -> list[int]:
    return [0] * 4 if x is None else [stride * x.element_size() for stride in x.stride()]
