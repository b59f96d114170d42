"""Argument checks. Each error names the offending values, and is raised before any kernel runs."""

import torch
from torch import Tensor

from lightx2v_xpu.backends.contract import DTYPES, HEAD_DIM_STEP, MAX_HEAD_DIM

FLOATS = (*DTYPES, torch.float32, torch.float64)


def check_tensors(q: Tensor, k: Tensor, v: Tensor) -> None:
    """What dense and paged attention both need: all but the batch and length of K and V."""
    for name, x in (("q", q), ("k", k), ("v", v)):
        if not isinstance(x, Tensor):
            raise TypeError(f"{name} must be a tensor; got {type(x).__name__}")
    if not q.dtype == k.dtype == v.dtype or q.dtype not in FLOATS:
        raise TypeError(f"q, k and v must share one floating-point dtype; got {q.dtype}, {k.dtype} and {v.dtype}")
    if not q.device == k.device == v.device:
        raise ValueError(f"q, k and v must be on one device; got {q.device}, {k.device} and {v.device}")
    q_shape, k_shape = q.shape, k.shape
    if len(q_shape) != 4 or len(k_shape) != 4:
        raise ValueError(f"q, k and v must be [batch, tokens, heads, head dim]; got {shapes(q, k, v)}")
    if k_shape != v.shape:
        raise ValueError(f"k and v must have one shape; got {shapes(q, k, v)}")
    if q_shape[3] != k_shape[3] or q_shape[3] == 0:
        raise ValueError(f"q, k and v must have one head dim, above 0; got {shapes(q, k, v)}")
    if k_shape[2] == 0 or q_shape[2] % k_shape[2]:
        raise ValueError(
            f"the {q_shape[2]} query heads must be a multiple of the {k_shape[2]} key heads; got {shapes(q, k, v)}"
        )


def check_inputs(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None) -> None:
    check_tensors(q, k, v)
    if q.shape[0] != k.shape[0]:
        raise ValueError(f"q, k and v must have one batch size; got {shapes(q, k, v)}")
    if mask is None:
        return
    if not isinstance(mask, Tensor):
        raise TypeError(f"mask must be a tensor or None; got {type(mask).__name__}")
    if mask.dtype not in (torch.bool, torch.float32, q.dtype):
        raise TypeError(f"mask must be torch.bool, torch.float32 or q's dtype, {q.dtype}; got {mask.dtype}")
    if mask.device != q.device:
        raise ValueError(f"mask must be on q's device, {q.device}; got {mask.device}")
    full = score_shape(q, k)
    if mask.ndim > 4 or any(m != 1 and m != n for m, n in zip(mask.shape, full[4 - mask.ndim :], strict=True)):
        raise ValueError(f"mask {tuple(mask.shape)} does not broadcast to [batch, heads, queries, keys] = {full}")


def checked_scale(scale: float | None, q: Tensor) -> float:
    if scale is None:
        return float(q.shape[3] ** -0.5)
    if not abs(scale) < float("inf"):
        raise ValueError(f"scale must be finite; got {scale}")
    return float(scale)


def check_tolerance(tolerance: float) -> None:
    if not isinstance(tolerance, (int, float)):
        raise TypeError(f"tolerance must be a number; got {tolerance!r}")
    if not 0 <= tolerance < 1:
        raise ValueError(f"tolerance must be at least 0 and below 1; got {tolerance}")


def check_grid(grid: tuple[int, ...], q: Tensor) -> None:
    if len(grid) != 3 or not all(isinstance(side, (int, torch.SymInt)) and side > 0 for side in grid):
        raise ValueError(f"grid must be three positive integers, (frames, height, width); got {grid}")
    tokens = grid[0] * grid[1] * grid[2]
    if tokens != q.shape[1]:
        raise ValueError(f"grid {tuple(grid)} holds {tokens} tokens, but q has {q.shape[1]}")


def unserved(q: Tensor, k: Tensor, v: Tensor) -> str | None:
    """Why no kernel takes tensors of these dtypes and head dims, or None if they all do."""
    if not q.dtype == k.dtype == v.dtype:
        return "q, k and v differ in dtype"
    if q.dtype not in DTYPES:
        return f"the kernels take float16 and bfloat16, not {q.dtype}"
    dim = q.shape[-1]
    if dim != v.shape[-1]:
        return "q and v differ in head dim"
    if dim % HEAD_DIM_STEP or dim > MAX_HEAD_DIM:
        return f"the kernels take head dims that are multiples of {HEAD_DIM_STEP} up to {MAX_HEAD_DIM}, not {dim}"
    return None


def score_shape(q: Tensor, k: Tensor) -> tuple[int, int, int, int]:
    batch, queries, heads, _ = q.shape
    return batch, heads, queries, k.shape[1]


def shapes(q: Tensor, k: Tensor, v: Tensor) -> str:
    return f"q {tuple(q.shape)}, k {tuple(k.shape)} and v {tuple(v.shape)}"
