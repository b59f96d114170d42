"""What a model's inputs say about the attention calls to come: the video's grid, and the step."""

import inspect
import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from lightx2v_xpu.attention.site import Grid, Site
from lightx2v_xpu.integration.steps import Steps

PACKED_SIDES = ("num_frames", "height", "width")


class Watch:
    """A forward pre-hook that holds one model's settings and state, for all its layers."""

    def __init__(self, model: nn.Module) -> None:
        self.tolerance = 0.0
        self.steps = Steps()
        self.grid: Grid | None = None
        self.handle: Tensor | None = None  # any one layer's: it leads back here from a compiled graph
        self._parameters = tuple(inspect.signature(type(model).forward).parameters)[1:]
        config = getattr(model, "config", None)
        self._patch = _patch(getattr(config, "patch_size", None), getattr(config, "patch_size_t", None))
        self._channels = getattr(config, "in_channels", None)
        self._hook = model.register_forward_pre_hook(self, with_kwargs=True)

    def remove(self) -> None:
        self._hook.remove()

    def __call__(self, model: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        compiling = torch.compiler.is_compiling()
        if not compiling and not self.tolerance:
            return None
        given = {**dict(zip(self._parameters, args, strict=False)), **kwargs}
        latents, timestep = given.get("hidden_states"), given.get("timestep")
        if isinstance(timestep, (int, float)):
            timestep = torch.tensor(timestep, device="cpu")
        elif not isinstance(timestep, Tensor):
            timestep = None
        sides: list[Any] = [given.get(name) for name in PACKED_SIDES]
        sides = [side for side in sides if isinstance(side, int)]
        if not compiling:
            self.observe(latents.shape if isinstance(latents, Tensor) else (), sides, timestep)
        elif isinstance(latents, Tensor) and not latents.requires_grad:
            latents = _observe(latents, sides, None if timestep is None else timestep.detach(), self.handle)
            if "hidden_states" in kwargs:
                return args, {**kwargs, "hidden_states": latents}
            at = self._parameters.index("hidden_states")
            return (*args[:at], latents, *args[at + 1 :]), kwargs
        return None

    def observe(self, shape: Sequence[int], sides: Sequence[int], timestep: Tensor | None) -> None:
        if self.tolerance:
            self.grid = find_grid(shape, sides, self._patch, self._channels)
            self.steps.advance(timestep)


@torch.library.custom_op("lightx2v_xpu::observe", mutates_args=(), tags=(torch.Tag.cudagraph_unsafe,))
def _observe(latents: Tensor, sides: Sequence[int], timestep: Tensor | None, handle: Tensor) -> Tensor:
    """`Watch.observe` within a compiled model. The latents pass through it, so that it runs before any attention."""
    layer: Any = Site.of(handle)
    if layer is not None:
        layer.watch.observe(latents.shape, sides, timestep)
    return latents.clone()


@_observe.register_fake
def _(latents: Tensor, *_: Any) -> Tensor:
    return latents.clone()


def find_grid(shape: Sequence[int], sides: Sequence[int], patch: Grid, channels: int | None) -> Grid | None:
    """The token grid of latents of this `shape`, or None if it cannot be told.

    Latents are [B, C, F, H, W], or have their channels third or last. Packed ones, [B, L, C], come with `sides`.
    """
    if len(shape) == 3 and len(sides) == 3 and math.prod(sides) == shape[1]:
        return sides[0], sides[1], sides[2]
    if len(shape) != 5:
        return None
    # Models whose latents have their channels last do not call their number `in_channels`.
    axis = next((axis for axis in (1, 2, 4) if shape[axis] == channels), 1 if channels else 4)
    frames, height, width = (size for at, size in enumerate(shape) if at not in (0, axis))
    return frames // patch[0], height // patch[1], width // patch[2]


def _patch(size: int | Sequence[int] | None, frames: int | None) -> Grid:
    if isinstance(size, Sequence):
        return (size[0] if len(size) == 3 else frames or 1), size[-2], size[-1]
    return frames or 1, size or 1, size or 1
