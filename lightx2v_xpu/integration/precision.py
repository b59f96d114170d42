"""Running on a device with no float64, such as an Arc A-series card.

Several models, schedulers and guiders compute in float64 or complex128 wherever diffusers does not know better.
Under `SinglePrecision`, each call that involves the device gets 32 bits instead. The host keeps its 64.
"""

import functools
import itertools
import re
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from lightx2v_xpu.integration import private, running
from lightx2v_xpu.integration.hooks import Hook, attach
from lightx2v_xpu.integration.routing import UNFLATTEN
from lightx2v_xpu.integration.targets import denoisers

NARROWER = {torch.float64: torch.float32, torch.complex128: torch.complex64}
NARROWER_ARRAYS = {"float64": "float32", "complex128": "complex64"}
WRITERS = tuple(getattr(Tensor, name) for name in dir(Tensor) if re.fullmatch(r"[a-z].*_|__setitem__", name))


def has_float64(device: torch.device) -> bool:
    return device.type != "xpu" or torch.xpu.get_device_properties(device).has_fp64


def avoid_float64(model_or_pipe: Any, device: torch.device) -> None:
    """If `device` has no float64, keep it from ever seeing one. Call this before moving anything there."""
    if has_float64(device):
        return
    is_model = isinstance(model_or_pipe, nn.Module)
    for part in [model_or_pipe] if is_model else model_or_pipe.components.values():
        if isinstance(part, nn.Module):
            for tensor in itertools.chain(part.parameters(), part.buffers()):
                if tensor.dtype in NARROWER:
                    tensor.data = _narrow(tensor.data)
    for model in denoisers(model_or_pipe).values():  # which training calls directly
        attach(model, _Narrowed(device.type))
    if not is_model:
        setattr(model_or_pipe, running.CONTEXT, functools.partial(SinglePrecision, device.type))


class _Narrowed(Hook):
    def __init__(self, device_type: str) -> None:
        self.device_type = device_type

    def around(self, module: nn.Module, inner: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        with SinglePrecision(self.device_type):
            return inner(*args, **kwargs)


class SinglePrecision(TorchFunctionMode):
    def __init__(self, device_type: str) -> None:
        self.device_type = device_type
        self.mover = getattr(Tensor, device_type, None)  # such as Tensor.xpu

    @private.never_compiled_alone
    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func is UNFLATTEN:  # as in `Route`
            func = torch.unflatten
        elif func is Tensor.double or func is Tensor.cdouble:  # type: ignore[attr-defined]
            func, args = Tensor.to, (*args, torch.float64 if func is Tensor.double else torch.complex128)
        given = (*args, *kwargs.values())
        if _is_wide(given) and (func is self.mover or self.device_type in (_device_types(given) or ["cpu"])):
            # A tensor that is written to must stay itself, or the write would be lost.
            args = (args[0], *_narrow(args[1:])) if _is_wide(args[:1]) and func in WRITERS else _narrow(args)
            kwargs = {key: value if key == "out" else _narrow(value) for key, value in kwargs.items()}
        return func(*args, **kwargs)


def _is_wide(value: Any) -> bool:
    if isinstance(value, Tensor):
        return value.dtype in NARROWER
    if isinstance(value, (tuple, list)):
        return any(_is_wide(item) for item in value)
    if isinstance(value, (np.ndarray, np.generic)):
        return value.dtype.name in NARROWER_ARRAYS
    return isinstance(value, torch.dtype) and value in NARROWER


def _narrow(value: Any) -> Any:
    if not _is_wide(value):
        return value
    if isinstance(value, Tensor):
        return value.to(NARROWER[value.dtype])
    if isinstance(value, (tuple, list)):
        return type(value)([_narrow(item) for item in value])
    if isinstance(value, torch.dtype):
        return NARROWER[value]
    return value.astype(NARROWER_ARRAYS[value.dtype.name])


def _device_types(value: Any) -> list[str]:
    """The types of the devices that arguments lie on or name. Any string may be such a name."""
    if isinstance(value, Tensor):
        return [value.device.type]
    if isinstance(value, (tuple, list)):
        return [kind for item in value for kind in _device_types(item)]
    if isinstance(value, torch.device):
        return [value.type]
    return [value.partition(":")[0]] if isinstance(value, str) else []
