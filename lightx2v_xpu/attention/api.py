"""`sdp`, the public attention function."""

from typing import Literal, overload

from torch import Tensor

from lightx2v_xpu.attention.checks import check_tolerance
from lightx2v_xpu.attention.layer_state import Grid
from lightx2v_xpu.attention.op import attend


@overload
def sdp(
    q: Tensor, k: Tensor, v: Tensor, *, mask: Tensor | None = ..., causal: bool = ..., scale: float | None = ...,
    return_lse: Literal[False] = ..., tolerance: float = ..., grid: Grid | None = ..., backend: str | None = ...,
) -> Tensor: ...  # fmt: skip
@overload
def sdp(
    q: Tensor, k: Tensor, v: Tensor, *, mask: Tensor | None = ..., causal: bool = ..., scale: float | None = ...,
    return_lse: Literal[True], tolerance: float = ..., grid: Grid | None = ..., backend: str | None = ...,
) -> tuple[Tensor, Tensor]: ...  # fmt: skip
def sdp(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    mask: Tensor | None = None,
    causal: bool = False,
    scale: float | None = None,
    return_lse: bool = False,
    tolerance: float = 0.0,
    grid: Grid | None = None,
    backend: str | None = None,
) -> Tensor | tuple[Tensor, Tensor]:
    """Scaled dot-product attention, `softmax(scale * Q K^T + mask) V`.

    Args:
        q: `[B, Lq, Hq, D]`, fp16 or bf16, any strides. Note that tokens come before heads.
        k, v: `[B, Lk, Hkv, D]`, where `Hq` is a multiple of `Hkv`.
        mask: bool (True attends) or additive, broadcastable to `[B, Hq, Lq, Lk]`.
            A row with no allowed key gives zeros.
        causal: query `m` sees keys `n <= m`. It combines with `mask`.
        scale: the default is `D ** -0.5`.
        return_lse: also return the natural log of each row's sum of exponentials, fp32 `[B, Lq, Hq]`.
        tolerance: budget for `‖out - exact‖ / ‖exact‖` over each sample of the batch. 0 is exact.
        grid: `(frames, height, width)` when the tokens are that video in raster order. A hint for speed.
        backend: `"xe"`, `"triton"`, `"cpu"` or `"torch"`, which serves the call or raises.
            None picks the fastest correct one.

    Returns:
        A tensor with `q`'s shape and dtype, and with `return_lse` the log-sum-exp.
    """
    check_tolerance(tolerance)
    out, lse = attend(
        q, k, v, mask=mask, causal=causal, scale=scale, backend=backend, need_lse=return_lse,
        tolerance=tolerance, grid=grid,
    )  # fmt: skip
    return (out, lse) if return_lse and lse is not None else out
