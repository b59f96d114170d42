"""One pass over a kernel's output: mix in the stand-ins for skipped blocks, and restore the caller's order."""

from typing import NamedTuple

import torch
from torch import Tensor

from lightx2v_xpu.attention.approx.fused import fuses
from lightx2v_xpu.attention.approx.parts import lse_of, merge, share
from lightx2v_xpu.backends.contract import QUERY_BLOCK, Result, count_blocks, power_of_two

FUSED_ROWS = 32


class Unpacked(NamedTuple):
    out: Tensor
    """[1, Lq, H, D]"""
    figures: Tensor
    """[3, H, Lq]: each row's sum of squares, the share of it that stand-ins took, and its log-sum-exp."""


def unpack(kept: Result, values: Tensor, log_mass: Tensor, order: Tensor, dtype: torch.dtype) -> Unpacked:
    """The stand-ins are `values` [H, query blocks, D], with each row's `log_mass` [H, padded Lq]."""
    unpacked = Unpacked(torch.empty_like(kept.out, dtype=dtype), values.new_empty(3, len(values), len(order)))
    (fill_fused if fuses(values) else fill)(unpacked, kept, values, log_mass, order)
    return unpacked


def fill(unpacked: Unpacked, kept: Result, values: Tensor, log_mass: Tensor, order: Tensor) -> None:
    """A few query blocks at a time, so that the intermediate values stay in cache."""
    step = 4 * QUERY_BLOCK
    for m in range(0, len(order), step):
        rows = torch.arange(m, min(m + step, len(order)), device=order.device)
        rest = Result(values.transpose(0, 1)[rows // QUERY_BLOCK], log_mass.T[rows])
        whole = merge(Result(kept.out[0, m : m + step].float(), lse_of(kept)[0, m : m + step]), rest)
        size = torch.linalg.vector_norm(whole.out, dim=-1).square_()
        unpacked.out[0].index_copy_(0, order[m : m + step], whole.out.to(unpacked.out.dtype))
        unpacked.figures.index_copy_(2, order[m : m + step], torch.stack((size, share(rest, whole), lse_of(whole))).mT)


def fill_fused(unpacked: Unpacked, kept: Result, values: Tensor, log_mass: Tensor, order: Tensor) -> None:
    from lightx2v_xpu.attention.approx.fused.tokens import unpack_rows

    _, tokens, heads, dim = kept.out.shape
    with torch.accelerator.device_index(values.device.index):
        unpack_rows[(count_blocks(tokens, FUSED_ROWS) * heads,)](
            *kept, values, log_mass, order, *unpacked, tokens, log_mass.shape[1], heads,
            D=dim, BLOCK_D=power_of_two(dim), ROWS=FUSED_ROWS, QUERY_BLOCK=QUERY_BLOCK,
        )  # fmt: skip
