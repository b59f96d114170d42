"""The attention processor: a model's own, run under a `Route`."""

import inspect
from functools import cache
from typing import Any

import torch

from lightx2v_xpu import backends
from lightx2v_xpu.attention.checks import check_tolerance
from lightx2v_xpu.attention.layer import Layer
from lightx2v_xpu.integration import private
from lightx2v_xpu.integration.routing import Route

OWN_CODE = "model"
NO_SDPA = "its processor does not call SDPA: it uses linear attention, FlexAttention or another diffusers back end"


class XPUAttnProcessor:
    """Sends a layer's attention to lightx2v-xpu.

    `model.set_attn_processor(XPUAttnProcessor(...))` does what `enable_xpu_sdp(model, ...)` does. Each layer then
    holds an instance of both this class and that of its own processor, which is kept as `original`.
    """

    __slots__ = ("__dict__", "__weakref__", "original", "xpu_layer")
    original: Any
    xpu_layer: Layer

    def __init__(self, *, tolerance: float = 0.0, backend: str | None = None) -> None:
        check_options(tolerance, backend)
        self.tolerance, self.backend = tolerance, backend

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        raise TypeError(
            "XPUAttnProcessor() needs the processor that it replaces: install it with set_attn_processor, "
            "set_processor or enable_xpu_sdp, not by assignment or in a constructor"
        )


def check_options(tolerance: float, backend: str | None) -> None:
    check_tolerance(tolerance)
    if backend is not None:
        backends.check_name(backend)


def is_request(processor: Any) -> bool:
    """Whether this is an `XPUAttnProcessor()` as a user makes it, not yet joined to a layer's own processor."""
    return type(processor) is XPUAttnProcessor


def layer_of(processor: Any) -> Layer | None:
    return getattr(processor, "xpu_layer", None)


def unwrap(processor: Any) -> Any:
    return processor if layer_of(processor) is None else processor.original


def wrap(original: Any, layer: Layer) -> XPUAttnProcessor:
    """A processor that shares every attribute with `original`, so that a setting made on one holds for both."""
    processor: XPUAttnProcessor = object.__new__(_subclass(original.__class__))
    for name, value in (("__dict__", original.__dict__), ("original", original), ("xpu_layer", layer)):
        object.__setattr__(processor, name, value)  # past nn.Module's, which would register `original` as a child
    return processor


def _run(processor: XPUAttnProcessor, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    route = Route(processor.xpu_layer)
    with route:
        out = processor.original(*args, **kwargs)
    if not route.saw_sdpa:
        processor.xpu_layer.note_bypass(OWN_CODE, NO_SDPA)
    return out


@cache
def _subclass(base: Any) -> type:
    def __call__(self: XPUAttnProcessor, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling() and torch.is_grad_enabled():
            return private.allowing_modes_in_checkpoints(_run, self, args, kwargs)
        return _run(self, args, kwargs)

    def __reduce__(self: XPUAttnProcessor) -> Any:
        return wrap, (self.original, self.xpu_layer)

    # Attention modules drop each keyword argument that this signature lacks, RoPE among them.
    __call__.__signature__ = inspect.signature(base.__call__)  # type: ignore[attr-defined]
    members = {"__call__": __call__, "__reduce__": __reduce__, "__module__": __name__}
    subclass = type(f"XPU{base.__name__}", (XPUAttnProcessor, base), members)
    private.inherit_layer_skip(subclass, base)
    return subclass
