"""`paged_sdp`: attention over a paged key-value cache. The block table becomes a block list."""

from typing import Any, Literal, overload

import numpy as np
import torch
from torch import Tensor

from lightx2v_xpu import backends
from lightx2v_xpu.attention import dispatch
from lightx2v_xpu.attention.checks import check_tensors, checked_scale
from lightx2v_xpu.attention.op import is_eager, needs_gradients
from lightx2v_xpu.attention.serve import check_backend, no_keys
from lightx2v_xpu.backends.contract import KEY_BLOCK, QUERY_BLOCK, BlockList, Call, count_blocks
from lightx2v_xpu.choice.chooser import is_transformed


@overload
def paged_sdp(
    q: Tensor, k_pages: Tensor, v_pages: Tensor, block_table: Tensor, kv_lens: Tensor, *,
    scale: float | None = ..., return_lse: Literal[False] = ..., backend: str | None = ...,
) -> Tensor: ...  # fmt: skip
@overload
def paged_sdp(
    q: Tensor, k_pages: Tensor, v_pages: Tensor, block_table: Tensor, kv_lens: Tensor, *,
    scale: float | None = ..., return_lse: Literal[True], backend: str | None = ...,
) -> tuple[Tensor, Tensor]: ...  # fmt: skip
def paged_sdp(
    q: Tensor,
    k_pages: Tensor,
    v_pages: Tensor,
    block_table: Tensor,
    kv_lens: Tensor,
    *,
    scale: float | None = None,
    return_lse: bool = False,
    backend: str | None = None,
) -> Tensor | tuple[Tensor, Tensor]:
    """`sdp` over keys and values that lie in pages, read in place. For inference only.

    Args:
        q: `[B, Lq, Hq, D]`.
        k_pages, v_pages: `[pages, page_size, Hkv, D]`, where `page_size` is a multiple of 64.
        block_table: int `[B, max_pages]`: each sample's pages, in order. Pages may be shared, and
            entries beyond a sample's length may hold anything.
        kv_lens: int `[B]`: each sample's number of keys. Its last page may be partly filled.
        scale, return_lse, backend: as in `sdp`.

    The table and lengths are checked on the host; keep them on the CPU and the call never waits for the GPU.
    """
    check_tensors(q, k_pages, v_pages)
    _check_layout(q, k_pages, block_table, kv_lens)
    if backend is not None:
        backends.check_name(backend)
    if needs_gradients(q, k_pages, v_pages) or is_transformed():
        raise ValueError(
            "paged_sdp has no gradients and takes no transforms; call it under torch.no_grad(), or use sdp"
        )
    compute = _paged_attention if is_eager(q, k_pages, v_pages) else paged_attention
    out, lse = compute(q, k_pages, v_pages, block_table, kv_lens, checked_scale(scale, q), backend)
    return (out, lse) if return_lse else out


def _check_layout(q: Tensor, pages: Tensor, block_table: Tensor, kv_lens: Tensor) -> None:
    if pages.shape[1] == 0 or pages.shape[1] % KEY_BLOCK:
        raise ValueError(f"page_size must be a positive multiple of {KEY_BLOCK}; got {pages.shape[1]}")
    for name, x, layout in (("block_table", block_table, "[B, max_pages]"), ("kv_lens", kv_lens, "[B]")):
        if not isinstance(x, Tensor) or x.dtype not in (torch.int32, torch.int64):
            raise TypeError(f"{name} must be an int32 or int64 tensor; got {getattr(x, 'dtype', type(x).__name__)}")
        if x.ndim != layout.count(",") + 1 or x.shape[0] != q.shape[0]:
            raise ValueError(f"{name} must be {layout} with B = {q.shape[0]}; got {tuple(x.shape)}")


def _check_entries(table: np.ndarray, lengths: list[int], pages: int, page_size: int) -> None:
    capacity = table.shape[1] * page_size
    for b, length in enumerate(lengths):
        if not 0 <= length <= capacity:
            raise ValueError(f"kv_lens[{b}] is {length}, but block_table holds from 0 to {capacity} keys")
        used = table[b, : count_blocks(length, page_size)].tolist()
        if used and not 0 <= min(used) <= max(used) < pages:
            i = next(i for i, page in enumerate(used) if not 0 <= page < pages)
            raise ValueError(f"block_table[{b}, {i}] is {used[i]}, but there are {pages} pages")


def _block_list(q: Tensor, table: np.ndarray, lengths: list[int], page_size: int) -> BlockList:
    """Each sample's blocks in the pool. Only its last can be an edge, and `key_end` says where that stops."""
    batch, queries, heads, _ = q.shape
    per_page = page_size // KEY_BLOCK
    index = table[:, : count_blocks(max(lengths), page_size), None] * per_page + np.arange(per_page)
    index = index.reshape(batch, -1)
    counts = [(length // KEY_BLOCK, count_blocks(length, KEY_BLOCK)) for length in lengths]
    key_end = [index[b, (n - 1) // KEY_BLOCK] * KEY_BLOCK + n % KEY_BLOCK if n else 0 for b, n in enumerate(lengths)]
    packed = np.concatenate((index, counts, key_end), axis=None, dtype=np.int32)
    on_device = torch.from_numpy(packed).to(q.device, non_blocking=True)
    shape, longest = (batch, heads, count_blocks(queries, QUERY_BLOCK)), index.shape[1]
    return BlockList(
        on_device.as_strided((*shape, longest), (longest, 0, 0, 1)),
        on_device.as_strided((*shape, 2), (2, 0, 0, 1), index.size),
        on_device[-batch:],
    )


def _paged_attention(
    q: Tensor, k_pages: Tensor, v_pages: Tensor, block_table: Tensor, kv_lens: Tensor, scale: float, backend: str | None
) -> tuple[Tensor, Tensor]:
    pages, page_size = k_pages.shape[:2]
    # For arrays this small, NumPy takes a fraction of the time that torch does.
    table, lengths = block_table.numpy(force=True), kv_lens.tolist()
    _check_entries(table, lengths, pages, page_size)
    k, v = (x.flatten(0, 1).expand(q.shape[0], -1, -1, -1) for x in (k_pages, v_pages))
    call = Call(q, k, v, scale)
    unserved = check_backend(call, backend)
    if q.numel() and any(lengths):
        backend = backend or (None if unserved else dispatch.block_list_backend(call, int8=False)) or "torch"
        out, lse = backends.get(backend).run(call._replace(blocks=_block_list(q, table, lengths, page_size)))
    else:
        out, lse = no_keys(call)
    assert lse is not None
    return out, lse


paged_attention = torch.library.custom_op(
    "lightx2v_xpu::paged_attention", _paged_attention, mutates_args=(), tags=(torch.Tag.cudagraph_unsafe,)
)


@paged_attention.register_fake
def _(q: Tensor, *_: Any) -> tuple[Tensor, Tensor]:
    return q.new_empty(q.shape), q.new_empty(q.shape[:3], dtype=torch.float32)
