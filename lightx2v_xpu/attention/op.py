"""Attention as a torch custom op, which autograd can differentiate and torch.compile keeps in one graph."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from lightx2v_xpu import backends
from lightx2v_xpu.attention.backward import gradients
from lightx2v_xpu.attention.checks import check_grid, check_inputs, checked_scale, score_shape
from lightx2v_xpu.attention.layer_state import Budget, Grid, LayerState
from lightx2v_xpu.attention.serve import no_keys, serve
from lightx2v_xpu.backends.contract import Call, Result
from lightx2v_xpu.choice import TORCH
from lightx2v_xpu.choice.chooser import TRANSFORMED, is_transformed


def attend(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    mask: Tensor | None = None,
    causal: bool = False,
    scale: float | None = None,
    backend: str | None = None,
    state: LayerState | None = None,
    need_lse: bool = False,
    tolerance: float = 0.0,
    grid: Grid | None = None,
) -> tuple[Tensor, Tensor | None]:
    """Check a call and compute it. A `state` sets the budget, in place of `tolerance` and `grid`."""
    check_inputs(q, k, v, mask)
    if grid is not None:
        check_grid(grid, q)
    scale = checked_scale(scale, q)
    if backend is not None:
        backends.check_name(backend)
    training = needs_gradients(q, k, v, mask)
    if is_transformed():
        return _transformed(_call(q, k, v, mask, causal, scale, need_lse), backend)
    if not training and is_eager(q, k, v, mask):  # the dispatcher would cost more than a small call does
        return _compute(_call(q, k, v, mask, causal, scale, need_lse), Budget(tolerance, grid), backend, state, False)
    handle = None if state is None else state.handle
    out, lse = attention(q, k, v, mask, causal, scale, tolerance, grid, backend, handle, need_lse, training)
    return out, lse if need_lse else None


def needs_gradients(*tensors: Tensor | None) -> bool:
    return torch.is_grad_enabled() and any(x is not None and x.requires_grad for x in tensors)


def is_eager(*tensors: Tensor | None) -> bool:
    """Whether the tensors' memory holds their values, with no tracer watching."""
    if torch.compiler.is_compiling() or torch.jit.is_tracing() or torch._C._len_torch_dispatch_stack():
        return False
    return all(x is None or (type(x) is Tensor and not x.is_meta and not x.is_neg()) for x in tensors)


def _transformed(call: Call, backend: str | None) -> Result:
    """In plain PyTorch, which transforms the call or raises. A custom op would drop a tangent without a word."""
    if backend not in (None, TORCH):
        raise RuntimeError(f"backend {backend!r}: {TRANSFORMED}")
    return backends.get(TORCH).run(call) if call.q.numel() and call.k.numel() else no_keys(call)


def _call(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, causal: bool, scale: float, need_lse: bool) -> Call:
    return Call(q, k, v, scale, None if mask is None else mask.expand(score_shape(q, k)), causal, need_lse=need_lse)


def _compute(call: Call, budget: Budget, backend: str | None, state: LayerState | None, training: bool) -> Result:
    if state is not None:
        budget = state.budget(call.q.shape[1], call.k.shape[1])
    result, outcome = serve(call, Budget() if training else budget, backend)
    if state is not None:
        if training and budget.tolerance and not outcome.reason:
            outcome = outcome._replace(reason="calls that need gradients run exact")
        state.record(outcome)
    return result


@torch.library.custom_op("lightx2v_xpu::attention", mutates_args=(), tags=(torch.Tag.cudagraph_unsafe,))
def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None,
    causal: bool,
    scale: float,
    tolerance: float,
    grid: Sequence[int] | None,
    backend: str | None,
    state: Tensor | None,
    need_lse: bool,
    training: bool,
) -> tuple[Tensor, Tensor]:
    call = _call(q, k, v, mask, causal, scale, need_lse or training)
    budget = Budget(tolerance, None if grid is None else (grid[0], grid[1], grid[2]))
    out, lse = _compute(call, budget, backend, LayerState.of(state), training)
    return out.contiguous(), lse.contiguous() if lse is not None and call.need_lse else _blank_lse(q, False)


def _blank_lse(q: Tensor, wanted: bool) -> Tensor:
    return q.new_empty(q.shape[:3] if wanted else 0, dtype=torch.float32)


@attention.register_fake
def _(q: Tensor, *arguments: Any) -> tuple[Tensor, Tensor]:
    *_, need_lse, training = arguments
    return q.new_empty(q.shape), _blank_lse(q, need_lse or training)


@torch.library.custom_op("lightx2v_xpu::attention_backward", mutates_args=())
def attention_backward(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None,
    out: Tensor,
    lse: Tensor,
    d_out: Tensor,
    d_lse: Tensor,
    causal: bool,
    scale: float,
    for_mask: bool,
) -> list[Tensor]:
    """An op of its own, so that torch.compile does not unroll its tiles and keep them all alive."""
    mask_shape = mask.shape if for_mask and mask is not None else None
    return gradients(_call(q, k, v, mask, causal, scale, True), out, lse, d_out, d_lse, mask_shape)


@attention_backward.register_fake
def _(*arguments: Any) -> list[Tensor]:
    for_mask = arguments[-1]
    return [x.new_empty(x.shape) for x in arguments[: 4 if for_mask else 3]]


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    ctx.save_for_backward(*inputs[:4], *output)
    ctx.causal, ctx.scale = inputs[4:6]


def _backward(ctx: Any, d_out: Tensor, d_lse: Tensor) -> tuple[Tensor | None, ...]:
    wanted = ctx.needs_input_grad
    found = attention_backward(*ctx.saved_tensors, d_out, d_lse, ctx.causal, ctx.scale, wanted[3])
    return *found, *[None] * (len(wanted) - len(found))


attention.register_autograd(_backward, setup_context=_save)
