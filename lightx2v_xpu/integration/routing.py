"""The torch function mode under which a model's own processor runs. It sends SDPA to our kernels.

Projections, norms, RoPE and masks stay the model's code, so one mechanism serves every model.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention.bias import CausalBias
from torch.overrides import TorchFunctionMode

from lightx2v_xpu.attention.checks import unserved
from lightx2v_xpu.attention.layer import Layer
from lightx2v_xpu.attention.op import attend, needs_gradients
from lightx2v_xpu.integration import private, ring

SDPA = private.SDPA
UNFLATTEN = Tensor.unflatten
CAT = torch.cat


class Route(TorchFunctionMode):
    """Lives for one call of one processor."""

    def __init__(self, layer: Layer) -> None:
        self.layer = layer
        self.saw_sdpa = False
        self.is_last = False
        self.joins: list[list[int]] = []

    @private.never_compiled_alone
    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func is SDPA:
            self.saw_sdpa = True
            if self.is_last or not private.active_modes():
                return self._sdpa(*args, **kwargs)
            # Other modes, such as layer-skip guidance's, may want to replace this call. They go first.
            self.is_last = True
            out = private.beneath_other_modes(self, func, args, kwargs)
            self.is_last = False
            return out
        if func is UNFLATTEN and torch.compiler.is_compiling():  # Dynamo cannot trace the method under a mode
            return torch.unflatten(*args, **kwargs)
        if func is CAT:
            return self._cat(*args, **kwargs)
        if func is ring.part:
            return self._ring_part(*args)
        return func(*args, **kwargs)

    def _cat(self, tensors: Any, dim: int = 0, **options: Any) -> Tensor:
        """Note the pieces of any join that could be one of text and video tokens."""
        dim = options.pop("axis", dim)
        out = CAT(tensors, dim, **options)
        if 0 < dim % out.ndim < out.ndim - 1:
            self.joins.append([x.shape[dim] for x in tensors if x.ndim == out.ndim])
        return out

    def _sdpa(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        attn_mask: Tensor | None = None,
        dropout_p: float = 0.0,
        is_causal: bool = False,
        *,
        scale: float | None = None,
        enable_gqa: bool = False,
    ) -> Tensor:
        device = "cpu" if query.is_cpu or query.is_meta else query.device.type
        if torch.is_autocast_enabled(device):  # it would have cast SDPA's arguments, and must not touch our sums
            q, k, v, mask = [_autocast(x, torch.get_autocast_dtype(device)) for x in (query, key, value, attn_mask)]
            with torch.autocast(device, enabled=False):
                return self._sdpa(q, k, v, mask, dropout_p, is_causal, scale=scale, enable_gqa=enable_gqa)
        layer = self.layer
        if reason := _unserved(query, key, value, attn_mask, dropout_p, enable_gqa):
            if layer.backend not in (None, "torch"):
                raise ValueError(f"backend {layer.backend!r}: {reason}")
            layer.note_bypass("torch", reason)
            return SDPA(query, key, value, attn_mask, dropout_p, is_causal, scale=scale, enable_gqa=enable_gqa)
        if self.joins and not needs_gradients(query, key, value):
            self._locate_video(query.shape[2])
        q, k, v = query.transpose(1, 2), key.transpose(1, 2), value.transpose(1, 2)
        out, _ = attend(q, k, v, mask=attn_mask, causal=is_causal, scale=scale, backend=layer.backend, state=layer)
        return out.transpose(1, 2)

    def _ring_part(
        self, q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, dropout: float, scale: float | None
    ) -> tuple[Tensor, Tensor | None]:
        layer, self.saw_sdpa = self.layer, True
        ring.check_exact(layer.watch.tolerance if layer.watch else 0)
        ring.check_part(mask, dropout)
        return attend(q, k, v, scale=scale, backend=layer.backend, state=layer, need_lse=True)

    def _locate_video(self, tokens: int) -> None:
        """The video is the longest piece of the latest join that made a sequence of this length."""
        for pieces in self.joins[::-1]:
            if sum(pieces) == tokens:
                longest = 0
                for at in range(1, len(pieces)):
                    if pieces[at] > pieces[longest]:
                        longest = at
                self.layer.note_video(sum(pieces[:longest]), pieces[longest])
                return


def _unserved(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, dropout: float, grouped: bool) -> str | None:
    """Why no kernel takes this SDPA call, or None if they all do."""
    if dropout:
        return "the kernels have no dropout"
    if q.is_nested or not q.ndim == k.ndim == v.ndim == 4:
        return "q, k and v are not dense [batch, heads, tokens, head dim] tensors"
    q_shape, k_shape = q.shape, k.shape
    if k_shape != v.shape:
        return "k and v differ in shape"
    if q_shape[0] != k_shape[0] or not (q_shape[1] == k_shape[1] or grouped or k_shape[1] == 1):
        return "q and k differ in batch size or heads"
    if isinstance(mask, CausalBias):
        return "the mask is one of PyTorch's bias objects"
    return unserved(q, k, v)


def _autocast(x: Any, dtype: torch.dtype) -> Any:
    return x.to(dtype) if x is not None and x.is_floating_point() and x.dtype != torch.float64 else x
