"""What a model's layers share: the tolerance, and the grid and step of the forward under way."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from lightx2v_xpu import choice
from lightx2v_xpu.attention.layer import exact_steps
from lightx2v_xpu.attention.layer_state import Grid, LayerState
from lightx2v_xpu.integration import private, running
from lightx2v_xpu.integration.hooks import Hook
from lightx2v_xpu.integration.inputs import Inputs, Reader


class Watch(Hook):
    def __init__(self, model: nn.Module) -> None:
        self.tolerance = 0.0
        self.early = False
        self.grid: Grid | None = None
        self.handle: Tensor | None = None  # any one layer's: it leads back here from a compiled graph
        self._reader = Reader(model)

    def before(self, model: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if torch.compiler.is_compiling():  # this reads no setting, so that a new one recompiles nothing
            latents, sides, timestep = self._reader.read(args, kwargs)
            if latents is None or latents.requires_grad:
                return None
            return self._reader.with_latents(_observe(latents, sides, timestep, self.handle), args, kwargs)
        if (group := private.context_group(model)) is not None:
            choice.follow(group)
        if self.tolerance:
            self.observe(self._reader.read(args, kwargs))
        return None

    def observe(self, inputs: Inputs) -> None:
        self.grid = self._reader.grid(inputs)
        run, self.early = running.current(), False
        if run is not None and inputs.timestep is not None:
            run.advance(inputs.timestep)
            self.early = run.index < exact_steps(run.steps)


@torch.library.custom_op("lightx2v_xpu::observe", mutates_args=(), tags=(torch.Tag.cudagraph_unsafe,))
def _observe(latents: Tensor, sides: Sequence[int], timestep: Tensor | None, handle: Tensor) -> Tensor:
    """`Watch.observe` within a compiled model. The latents pass through it, so that it runs before any attention."""
    watch = getattr(LayerState.of(handle), "watch", None)
    if watch is not None and watch.tolerance:
        watch.observe(Inputs(latents, list(sides), timestep))
    return latents.clone()


@_observe.register_fake
def _(latents: Tensor, *_: Any) -> Tensor:
    return latents.clone()
