"""Which calls share a check, and which share a choice."""

from bisect import bisect_left
from typing import NamedTuple

import torch
from torch.backends.cuda import cudnn_sdp_enabled, flash_sdp_enabled, mem_efficient_sdp_enabled

from lightx2v_xpu.backends.contract import Call
from lightx2v_xpu.backends.pytorch import fits_sdpa

# Upper ends of the ranges. They are closest where partly filled tiles decide who wins.
QUERY_RANGES = (32, 64, 128, 256, 512, 1024, 4096)
KEY_RANGES = (32, 64, 128, 192, 256, 384, 512, 1024, 2048, 4096, 8192)


class Variant(NamedTuple):
    """The features of a call that lead a kernel down other code. Each variant is checked by itself."""

    dtype: torch.dtype
    head_dim: int
    mask: torch.dtype | None = None
    dense: bool = False
    """The mask differs from row to row."""
    causal: bool = False
    listed: bool = False
    """The caller brings its own block lists."""
    int8: bool = False

    @staticmethod
    def of(call: Call) -> "Variant":
        v, mask = call.v, call.mask
        if mask is None:
            return Variant(v.dtype, v.shape[3], None, False, call.causal)
        return Variant(v.dtype, v.shape[3], mask.dtype, mask.shape[2] > 1 and mask.stride(2) != 0, call.causal)

    def __str__(self) -> str:
        features = {
            f"{'dense' if self.dense else 'key'} mask in {self.mask}": self.mask is not None,
            "causal": self.causal,
            "block lists": self.listed,
            "int8": self.int8,
        }
        return _words(f"{self.dtype}, head dim {self.head_dim}", features)


class Kind(NamedTuple):
    """A class of calls, in which the same back end can be expected to win."""

    variant: Variant
    queries: int
    """An index into `QUERY_RANGES`, or one past its end."""
    keys: int
    work: int
    """The bit length of the FLOP count: launching takes a fixed time, so small calls have another winner."""
    grouped: bool
    heads_first: bool
    """K is a transposed view of [B, H, L, D]."""
    sdpa: tuple[bool, bool, bool] | None
    """Which of PyTorch's fused kernels are switched on. None if its SDPA cannot express the call."""
    threads: int
    """0 on a GPU."""

    def __str__(self) -> str:
        sizes = f"{_range(self.queries, QUERY_RANGES)} queries, {_range(self.keys, KEY_RANGES)} keys"
        off = "/".join(name for name, on in zip(_SDPA_KERNELS, self.sdpa or (), strict=False) if not on)
        features = {
            "grouped heads": self.grouped,
            "heads first": self.heads_first,
            "beyond SDPA": self.sdpa is None,
            f"{off} off": bool(off),
            f"threads: {self.threads}": self.threads > 0,
        }
        return _words(f"{self.variant}, {sizes}, 2^{self.work} FLOP", features)


_SDPA_KERNELS = ("flash", "efficient", "cudnn")


def classify(call: Call) -> Kind:
    """This runs on every call, so it reads shapes and flags only."""
    k = call.k
    batch, queries, heads, dim = call.q.shape
    _, keys, kv_heads, _ = k.shape
    _, token_stride, head_stride, _ = k.stride()
    work = (4 * batch * queries * keys * heads * dim).bit_length()
    on_cpu = k.is_cpu
    return Kind(
        Variant.of(call),
        bisect_left(QUERY_RANGES, queries),
        bisect_left(KEY_RANGES, keys),
        min(work, 33 if on_cpu else 43),  # From here on, a call's fixed costs no longer count.
        heads != kv_heads,
        token_stride < head_stride,
        (flash_sdp_enabled(), mem_efficient_sdp_enabled(), cudnn_sdp_enabled()) if fits_sdpa(call) else None,
        torch.get_num_threads() if on_cpu else 0,
    )


def _range(index: int, ends: tuple[int, ...]) -> str:
    start = ends[index - 1] + 1 if index else 1
    return f"{start}-{ends[index]}" if index < len(ends) else f"{start}+"


def _words(head: str, features: dict[str, bool]) -> str:
    return ", ".join([head, *(name for name, present in features.items() if present)]).replace("torch.", "")
