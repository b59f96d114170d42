"""Every use of a private name of diffusers or torch. tests/integration/test_private.py fails if one changes."""

from collections.abc import Callable
from typing import Any

import torch
from diffusers.hooks._helpers import AttentionProcessorRegistry
from torch.overrides import TorchFunctionMode

# Modes are handed this function even where another library has replaced the public name.
SDPA = torch._C._nn.scaled_dot_product_attention


def inherit_layer_skip(subclass: type, base: type) -> None:
    """Let layer-skip guidance, which looks processors up by exact class, treat `subclass` as it does `base`."""
    try:
        metadata = AttentionProcessorRegistry.get(base)
    except ValueError:
        return
    AttentionProcessorRegistry.register(subclass, metadata)


def active_modes() -> int:
    """How many torch function modes are active in this thread."""
    return torch._C._len_torch_function_stack()


def beneath_other_modes(mode: TorchFunctionMode, func: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    """Call `func` so that `mode` sees it only after every active mode has passed it on."""
    others = _swap_modes([])
    _swap_modes([mode, *others])
    try:
        return func(*args, **kwargs)
    finally:
        _swap_modes(others)


def _swap_modes(modes: list[TorchFunctionMode]) -> list[TorchFunctionMode]:
    before = [torch._C._pop_torch_function_stack() for _ in range(active_modes())]
    for mode in modes:
        torch._C._push_on_torch_function_stack(mode)
    return before[::-1]
