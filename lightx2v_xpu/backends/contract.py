"""What every kernel is given, and what it owes.

Padding, causal and block-causal masks, sparsity and paged keys all reach a kernel as one thing: for
each block of queries, a list of the key blocks to visit. `reference.attend` states the result in
plain PyTorch.

Index names, in every kernel: b batch, h query head, m query row, n key row, d channel. Whatever is
multiplied by a stride is 64 bits wide.
"""

import math
from abc import ABC, abstractmethod
from typing import ClassVar, NamedTuple

import torch
from torch import Tensor

QUERY_BLOCK = 128
KEY_BLOCK = 64

DTYPES = (torch.float16, torch.bfloat16)
HEAD_DIM_STEP = 8
MAX_HEAD_DIM = 256


class BlockList(NamedTuple):
    """The key blocks that each query block visits.

    A list holds its *whole* blocks first: all their `KEY_BLOCK` keys exist and are allowed, so a
    kernel need read no mask for them. Its *edge* blocks follow, where the mask, the causal rule and `key_end`
    apply. Blocks come in any order and may repeat; entries past the total are never used.

    The tensors are int32, on the device of `q`. The last stride is 1 and the others may be 0.
    """

    index: Tensor  # type: ignore[assignment]  # It hides tuple.index.
    """[B, Hq, query blocks, longest list]. Block i is keys `i * KEY_BLOCK` onwards."""
    counts: Tensor
    """[B, Hq, query blocks, 2]: the number of whole blocks, then the total, which may be 0."""
    key_end: Tensor | None = None
    """[B]. In edge blocks, keys from here on do not exist and may hold NaN. None means Lk."""
    head_order: Tensor | None = None
    """[Hq], int64: the heads, those with the longest lists first. A kernel that starts them so ends on short ones."""


class Scales(NamedTuple):
    """Multipliers that turn int8 Q and K back into real values; fp32 and contiguous."""

    q: Tensor
    """[B, Hq, Lq]: one for each row."""
    k: Tensor
    """[B, Hkv, key blocks]: one for each block."""


class Call(NamedTuple):
    """One checked attention problem, with no empty dimension.

    Q, K and V may have any strides, 0 included, and any storage offset. A launcher copies what its
    kernel cannot read in place. Paged keys arrive as one long sequence with a batch stride of 0.
    """

    q: Tensor
    """[B, Lq, Hq, D], in V's dtype, or int8 with `scales`."""
    k: Tensor
    """[B, Lk, Hkv, D], in Q's dtype. Query head h reads head `h // (Hq // Hkv)`."""
    v: Tensor
    """[B, Lk, Hkv, D], one of `DTYPES`."""
    scale: float
    """Any finite number, so possibly zero or negative."""
    mask: Tensor | None = None
    """[B, Hq, Lq, Lk], any strides. Bool, or additive in V's dtype or fp32.

    Only -inf forbids a key: a row that holds its dtype's lowest finite value still attends.
    """
    causal: bool = False
    """Row m sees keys n <= m. It combines with `mask`."""
    blocks: BlockList | None = None
    """None visits every block, as an edge block wherever the mask, the causal rule or Lk needs it."""
    scales: Scales | None = None
    need_lse: bool = True
    """When False, a back end may leave the log-sum-exp out."""


class Result(NamedTuple):
    """Fresh tensors. A row with no allowed key has zeros and a log-sum-exp of -inf."""

    out: Tensor
    """[B, Lq, Hq, D], in V's dtype."""
    lse: Tensor | None
    """[B, Lq, Hq], fp32, natural log."""


class Backend(ABC):
    """A launcher for one kernel. Scores, softmax and sums are fp32, and results are deterministic."""

    name: ClassVar[str]

    @abstractmethod
    def missing(self, device: torch.device) -> str | None:
        """Why this back end cannot run on `device` and what to install, or None if it can. Cheap."""

    @abstractmethod
    def run(self, call: Call) -> Result:
        """Compute `call`, on the device's current stream. Safe to call from several threads."""

    def takes_int8(self, device: torch.device) -> bool:
        """Whether `run` accepts `Call.scales` here. True only where int8 is the faster way."""
        return False

    def describe(self, device: torch.device) -> str:
        """The variant that runs on `device`, such as an instruction set."""
        return self.name


def count_blocks(length: int, block: int) -> int:
    return -(-length // block)


def power_of_two(least: int) -> int:
    return 1 << (least - 1).bit_length()


def empty_result(call: Call) -> tuple[Tensor, Tensor]:
    """The output and log-sum-exp for a kernel to fill."""
    return call.v.new_empty(call.q.shape), call.v.new_empty(call.q.shape[:3], dtype=torch.float32)


def unexpanded(x: Tensor) -> Tensor:
    """A view of `x` in which every broadcast dimension has size 1."""
    strides = x.stride()
    return x.as_strided(
        [size if stride else min(size, 1) for size, stride in zip(x.shape, strides, strict=True)], strides
    )


def readable(x: Tensor, alignment: int = 1) -> Tensor:
    """`x`, copied unless its channels are adjacent and every row starts on `alignment` bytes.

    Broadcast dimensions stay broadcast, and the rows of a copy are padded to the alignment.
    """
    *outer, last = x.stride()
    step = max(alignment // x.element_size(), 1)
    if last == 1 and x.data_ptr() % alignment == 0 and math.gcd(*outer) % step == 0:
        return x
    distinct = unexpanded(x)
    width = x.shape[-1]
    rows = x.new_empty(*distinct.shape[:-1], count_blocks(width, step) * step)
    return rows[..., :width].copy_(distinct).expand(x.shape)
