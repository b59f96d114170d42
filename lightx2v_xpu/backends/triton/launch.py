"""Launching a Triton kernel on a tensor's device, in a fraction of the time that Triton takes to find its build."""

import contextvars
from functools import partial
from typing import Any

import torch
from torch import Tensor

ALIGNMENT = 16
# Lengths are among the arguments, so there is no end to the launches that differ.
MOST_REMEMBERED = 4096

_builds: dict[tuple[Any, ...], Any] = {}


def launch(kernel: Any, grid: tuple[int, ...], *arguments: Any, **constants: Any) -> None:
    """`kernel[grid](*arguments, **constants)`. The first argument is a tensor, and names the device."""
    first = arguments[0]
    device = first.device
    if device.type != "cpu" and device.index != torch.accelerator.current_device_index():
        with torch.accelerator.device_index(device.index):
            return launch(kernel, grid, *arguments, **constants)
    # Triton specialises on nothing but a tensor's dtype and alignment, and on the other arguments' values.
    features = [(x.dtype, x.data_ptr() % ALIGNMENT) if isinstance(x, Tensor) else x for x in arguments]
    key = (kernel.fn, device, *features, *constants.items())
    if known := _builds.get(key):
        build, rest = known
        run = partial(build[(*grid, 1, 1)], *arguments, *rest)
        return _with_scratch(run, first) if getattr(build.metadata, "global_scratch_size", 1) else run()
    build = _with_scratch(partial(kernel[grid], *arguments, **constants), first)
    if build is not None:  # The interpreter has none.
        if len(_builds) >= MOST_REMEMBERED:
            _builds.clear()
        _builds[key] = build, [constants[name] for name in kernel.arg_names[len(arguments) :]]
    return None


def _with_scratch(run: Any, like: Tensor) -> Any:
    """Triton keeps its scratch allocator in a context variable; ours must not replace the user's."""
    import triton

    def inside() -> Any:
        triton.set_allocator(lambda size, _alignment, _stream: like.new_empty(size, dtype=torch.int8))
        return run()

    return contextvars.copy_context().run(inside)
