"""Turning the plugin on and off."""

from collections.abc import Callable
from typing import Any

import wrapt
from diffusers.models.attention import AttentionMixin, AttentionModuleMixin
from diffusers.models.attention_processor import Attention
from torch import nn

from lightx2v_xpu.attention.layer import Layer
from lightx2v_xpu.integration import private, ring
from lightx2v_xpu.integration.hooks import attach, detach_all, find
from lightx2v_xpu.integration.processor import XPUAttnProcessor, check_options, is_request, layer_of, unwrap, wrap
from lightx2v_xpu.integration.targets import attention_modules, denoisers
from lightx2v_xpu.integration.watch import Watch


def enable_xpu_sdp(model_or_pipe: Any, *, tolerance: float = 0.0, backend: str | None = None) -> None:
    """Route the attention of a model, or of a pipeline's denoisers, into lightx2v-xpu.

    `tolerance` is the relative error allowed in each attention call; 0 is exact. `backend` names a kernel, which
    then serves every call or raises; None picks the fastest. Enabling again changes these and clears the report.
    """
    check_options(tolerance, backend)
    models = [model for model in denoisers(model_or_pipe).values() if attention_modules(model)]
    if not models:
        raise ValueError(f"{type(model_or_pipe).__name__} has no denoiser with attention processors to replace")
    if any((config := private.context_config(model)) and config.ring_degree > 1 for model in models):
        ring.check_exact(tolerance)
    for model in models:
        _enable(model, tolerance, backend)


def disable_xpu_sdp(model_or_pipe: Any) -> None:
    """Put the original processors back. Harmless if they are there already."""
    for model in denoisers(model_or_pipe).values():
        for module in attention_modules(model).values():
            if layer := layer_of(module.processor):
                layer.watch = None
                module.processor = unwrap(module.processor)
        detach_all(model, Watch)


def _enable(model: Any, tolerance: float, backend: str | None) -> None:
    # Layers and hooks are reused, so that new settings recompile nothing.
    watch = find(model, Watch) or attach(model, Watch(model))
    watch.tolerance, watch.grid, watch.early = tolerance, None, False
    for module in attention_modules(model).values():
        layer = layer_of(module.processor)
        if layer is None:
            layer = Layer(watch)
            module.processor = wrap(module.processor, layer)
        layer.watch, watch.handle = watch, layer.handle
        layer.restart(backend)


# A processor that diffusers is asked to set is gone before its successor is ever called. So its setters are the
# only place where `XPUAttnProcessor()` can learn what it replaces, and where `fuse_qkv_projections` can be kept
# from undoing the patch. Calls that involve no processor of ours pass through unchanged.


def _argument(processor: Any) -> Any:
    if processor is XPUAttnProcessor:
        raise TypeError("expected a processor, not its class: write XPUAttnProcessor()")
    return processor


def _set_on_model(setter: Callable[..., None], model: nn.Module, args: Any, kwargs: Any) -> None:
    processor = _argument(*args, **kwargs)
    if is_request(processor):
        enable_xpu_sdp(model, tolerance=processor.tolerance, backend=processor.backend)
    else:
        setter(processor)


def _set_on_module(setter: Callable[..., None], module: nn.Module, args: Any, kwargs: Any) -> None:
    processor = _argument(*args, **kwargs)
    current = getattr(module, "processor", None)
    if is_request(processor) and current is not None:
        enable_xpu_sdp(module, tolerance=processor.tolerance, backend=processor.backend)
        return
    if (incoming := layer_of(processor)) and incoming.watch is None:  # saved before the plugin was disabled
        processor, incoming = unwrap(processor), None
    layer = layer_of(current)
    # Setting the class that we wrap is how a user asks for stock attention back.
    if layer and not incoming and type(processor) is not type(unwrap(current)):
        processor = wrap(processor, layer)
    setter(processor)


wrapt.wrap_function_wrapper(AttentionMixin, "set_attn_processor", _set_on_model)
wrapt.wrap_function_wrapper(AttentionModuleMixin, "set_processor", _set_on_module)
wrapt.wrap_function_wrapper(Attention, "set_processor", _set_on_module)
