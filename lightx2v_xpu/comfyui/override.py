"""ComfyUI's attention hook: its calls go to our kernels, or on to the function that would have had them."""

import logging
from collections import defaultdict
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from lightx2v_xpu.attention.checks import check_inputs, unserved
from lightx2v_xpu.attention.layer import Layer
from lightx2v_xpu.attention.op import attend
from lightx2v_xpu.attention.report import AttentionReport, describe
from lightx2v_xpu.comfyui.watch import Watch

log = logging.getLogger(__name__)

KEY = "lightx2v_xpu"
PASSED_ON = "comfyui"
"""The report's name for whatever serves a call that we do not."""
KNOWN_OPTIONS = {"scale", "enable_gqa", "low_precision_attention", "transformer_options", "_inside_attn_wrapper"}

Attention = Callable[..., Tensor]


class Override:
    def __init__(self, model: Any, tolerance: float, earlier: Attention | None) -> None:
        self._earlier = earlier or _plain
        self._watch = Watch(model, tolerance)
        self._layers: dict[str, Layer] = defaultdict(lambda: Layer(self._watch))

    def sample(self, run: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """Wraps one sampling, and logs its report."""
        self._layers.clear()
        samples = run(*args, **kwargs)
        layers = tuple(describe(name, layer) for name, layer in self._layers.items())
        if layers:
            log.info("%s", AttentionReport(layers, {}, self._watch.tolerance))
        else:
            log.warning("lightx2v-xpu saw no attention: a later node replaced it, or this model does not use the hook.")
        return samples

    @torch.compiler.disable
    def __call__(self, stock: Attention, *args: Any, **kwargs: Any) -> Tensor:
        """An earlier node's override goes first, since it may change the call. It gets us in the place of `stock`."""
        options = kwargs.get("transformer_options", {})
        if options.get(KEY, self) is not self:  # The node is in the chain twice, and the later one counts.
            return self._earlier(stock, *args, **kwargs)
        reached = False

        def ours(*args: Any, **kwargs: Any) -> Tensor:
            nonlocal reached
            reached = True
            out = self._attend(options, *args, **kwargs)
            return stock(*args, **kwargs) if out is None else out

        out = self._earlier(ours, *args, **kwargs)
        if not reached:
            self._layers[_block(options)].note_bypass(PASSED_ON, "an earlier node computes this attention itself")
        return out

    def _attend(
        self,
        options: dict[str, Any],
        /,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        heads: int,
        mask: Tensor | None = None,
        attn_precision: torch.dtype | None = None,  # Our scores and softmax are fp32 in any case.
        skip_reshape: bool = False,
        skip_output_reshape: bool = False,
        **more: Any,
    ) -> Tensor | None:
        """The result, or None for a call that no kernel takes."""
        if mask is not None and mask.ndim == 3:  # [batch, queries, keys]
            mask = mask.unsqueeze(1)
        reason = _unserved_options(q, more)
        if not reason:
            try:
                q, k, v = _by_token((q, k, v), heads, skip_reshape)
                check_inputs(q, k, v, mask)
                reason = unserved(q, k, v)
            except (TypeError, ValueError) as error:
                reason = str(error)
        if reason:
            self._layers[_block(options)].note_bypass(PASSED_ON, reason)
            return None
        if self._watch.tolerance:
            self._watch.observe(options)
        layer = self._layers[f"{_block(options)}.{'self' if q.shape[1] == k.shape[1] else 'cross'}"]
        out, _ = attend(q, k, v, mask=mask, scale=more.get("scale"), state=layer)
        return out.transpose(1, 2) if skip_output_reshape else out.flatten(2)


def _plain(attention: Attention, *args: Any, **kwargs: Any) -> Tensor:
    return attention(*args, **kwargs)


def _block(options: dict[str, Any]) -> str:
    if "block_index" not in options:
        return "attention"
    return f"{'single_' if options.get('block_type') == 'single' else ''}blocks.{options['block_index']}"


def _unserved_options(q: Tensor, options: dict[str, Any]) -> str | None:
    if unknown := options.keys() - KNOWN_OPTIONS:
        return f"the kernels have no option {', '.join(sorted(unknown))}"
    if not options.get("low_precision_attention", True):
        return "the model asks for PyTorch's precision"
    if torch.amp.is_autocast_available(q.device.type) and torch.is_autocast_enabled(q.device.type):
        return "autocast is on"
    return None


def _by_token(tensors: tuple[Tensor, ...], heads: int, split: bool) -> list[Tensor]:
    """[B, N, H * D], or [B, H, N, D] if `split`, as [B, N, H, D]. K and V may have fewer heads."""
    if split:
        return [x.transpose(1, 2) for x in tensors]
    dim = tensors[0].shape[-1] // heads
    if any(x.shape[-1] % dim for x in tensors):
        raise ValueError("q, k and v differ in head dim")
    return [x.unflatten(-1, (-1, dim)) for x in tensors]
