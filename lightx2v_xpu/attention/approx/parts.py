"""Cutting a call into parts by rows, keys or heads, and putting the parts' results together."""

from collections.abc import Iterator

import torch
from torch import Tensor

from lightx2v_xpu.attention.approx.replay import constant
from lightx2v_xpu.backends.contract import Call, Result, unexpanded

Index = slice | Tensor
ALL = slice(None)
CHUNK_ELEMENTS = {"cpu": 2**21, "gpu": 2**26}


def head_chunks(x: Tensor, elements_per_head: int) -> Iterator[slice]:
    step = max(CHUNK_ELEMENTS["cpu" if x.is_cpu else "gpu"] // elements_per_head, 1)
    return (slice(h, h + step) for h in range(0, len(x), step))


@constant
def head_numbers(heads: int, device: torch.device) -> Tensor:
    return torch.arange(heads, device=device)


def select(call: Call, *, batch: slice = ALL, rows: Index = ALL, keys: Index = ALL) -> Call:
    """Part of a call. The causal rule is by position, so it survives only a choice of samples."""
    q, k, v, mask = call.q[batch, rows], call.k[batch, keys], call.v[batch, keys], call.mask
    if mask is not None:
        mask = unexpanded(mask[batch])
        mask = mask[:, :, rows if mask.shape[2] > 1 else ALL][..., keys if mask.shape[3] > 1 else ALL]
        mask = mask.expand(q.shape[0], q.shape[2], q.shape[1], k.shape[1])
    return call._replace(q=q, k=k, v=v, mask=mask, need_lse=True)


def without_idle_mask(call: Call) -> Call:
    """`call`, with no mask if its mask changes nothing."""
    if call.mask is None:
        return call
    mask = unexpanded(call.mask)
    return call._replace(mask=None) if (mask.all() if mask.dtype == torch.bool else ~mask.any()) else call


def lse_of(result: Result) -> Tensor:
    assert result.lse is not None
    return result.lse


def merge(result: Result, other: Result | None) -> Result:
    """Attention over two disjoint sets of keys, from the attention over each. It reuses `result.out`."""
    if other is None:
        return result
    weight = (lse_of(other) - lse_of(result)).sigmoid().nan_to_num(0)
    out = result.out.lerp_(other.out.to(result.out.dtype), weight[..., None].to(result.out.dtype))
    return Result(out, lse_of(result).logaddexp(lse_of(other)))


def share(part: Result, whole: Result) -> Tensor:
    """The share of each row's attention that goes to the keys of `part`."""
    return (lse_of(part) - lse_of(whole)).exp_().nan_to_num_(0)


def rows_of(x: Tensor, rows: Tensor) -> Tensor:
    """Rows `[R, H]` of `[1, L, H, ...]`: each head has its own."""
    index = rows.view(1, *rows.shape, *[1] * (x.ndim - 3))
    return x.gather(1, index.expand(-1, -1, -1, *x.shape[3:]))


def result_rows(result: Result | None, rows: Tensor) -> Result | None:
    return None if result is None else Result(rows_of(result.out, rows), rows_of(lse_of(result), rows))
