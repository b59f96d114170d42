"""Reading the video's grid and the timestep from any model's arguments, by diffusers' conventions for their names."""

import inspect
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from lightx2v_xpu.attention.layer_state import Grid

LATENTS = "hidden_states"
PACKED_SIDES = ("num_frames", "height", "width")


class Inputs(NamedTuple):
    latents: Tensor | None
    sides: list[int]
    """The grid, from models that take their latents packed as [B, L, C]."""
    timestep: Tensor | None


class Reader:
    def __init__(self, model: nn.Module) -> None:
        self._parameters = tuple(inspect.signature(type(model).forward).parameters)[1:]
        config = getattr(model, "config", None)
        self._patch = _patch(getattr(config, "patch_size", None), getattr(config, "patch_size_t", None))
        self._channels = getattr(config, "in_channels", None)

    def read(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Inputs:
        given = {**{name: args[at] for at, name in enumerate(self._parameters[: len(args)])}, **kwargs}
        latents, timestep = given.get(LATENTS), given.get("timestep")
        if isinstance(timestep, (int, float)):
            timestep = torch.tensor(timestep, device="cpu")
        return Inputs(
            latents if isinstance(latents, Tensor) else None,
            [given[name] for name in PACKED_SIDES if isinstance(given.get(name), int)],
            timestep.detach() if isinstance(timestep, Tensor) else None,
        )

    def with_latents(self, latents: Tensor, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, Any]:
        if LATENTS in kwargs:
            return args, {**kwargs, LATENTS: latents}
        at = self._parameters.index(LATENTS)
        return (*args[:at], latents, *args[at + 1 :]), kwargs

    def grid(self, inputs: Inputs) -> Grid | None:
        """The video in tokens, or None if it cannot be told."""
        shape, sides = () if inputs.latents is None else inputs.latents.shape, inputs.sides
        if len(shape) == 3 and len(sides) == 3 and math.prod(sides) == shape[1]:
            return sides[0], sides[1], sides[2]
        if len(shape) != 5:
            return None
        # Channels come before or after the frames. Models that put them last do not call them `in_channels`.
        axis = next((axis for axis in (1, 2, 4) if shape[axis] == self._channels), 1 if self._channels else 4)
        frames, height, width = (size for at, size in enumerate(shape) if at not in (0, axis))
        return frames // self._patch[0], height // self._patch[1], width // self._patch[2]


def _patch(size: int | Sequence[int] | None, frames: int | None) -> Grid:
    if isinstance(size, Sequence):
        return (size[0] if len(size) == 3 else frames or 1), size[-2], size[-1]
    return frames or 1, size or 1, size or 1
