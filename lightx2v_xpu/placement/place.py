"""`place`: give a pipeline its device, its dtypes and a memory plan, and keep that plan fitting."""

import logging
import math
from dataclasses import dataclass, field
from typing import Any

import torch

from lightx2v_xpu import families
from lightx2v_xpu.errors import UserError, is_out_of_memory
from lightx2v_xpu.placement import cpu_layers, devices, dtypes, ipex, planning
from lightx2v_xpu.placement.devices import GB
from lightx2v_xpu.placement.planning import PLANS, Memory, Needs, Plan
from lightx2v_xpu.presets import Options

log = logging.getLogger(__name__)

Size = tuple[int, int, int]


@dataclass
class Placement:
    """Where a pipeline is, and what the user allows it."""

    device: torch.device
    allowed: list[str]
    limit: int | None
    tiled: bool | None
    plan: Plan | None = None
    size: Size | None = None
    needs: Needs | None = None
    failed: dict[Size, str] = field(default_factory=dict)
    """The last plan that ran out of memory at each size."""
    summary: str = ""

    def fit(self, pipe: Any, size: Size) -> None:
        """Plan for a video of (frames, height, width), and move the weights if the plan changes."""
        from lightx2v_xpu.placement import offload

        needs = planning.estimate(pipe, *size)
        if (size, needs) == (self.size, self.needs):
            return
        if self.plan and not self.plan.tiled and getattr(pipe.vae, "use_tiling", False):
            self.tiled = True  # The user has turned it on since.
        memory = self._memory(pipe)
        if self.device.type != "cpu":
            devices.cap_memory(self.device, memory.device)
        self.needs = needs
        while not self._enter(pipe, planning.choose(needs, memory, self._untried(size), self.tiled), size):
            pass
        assert self.plan is not None
        offload.tile_encodes(pipe.vae, planning.left_for_vae(needs, memory, self.plan) if self.tiled is None else None)
        self.size, self.summary = size, f"{devices.device_name(self.device)}, {families.dtype_name(pipe)}, {self.plan}"

    def refit(self, pipe: Any) -> None:
        """Plan again for the same size, since acceleration, which changes what a video needs, went on or off."""
        if self.size:
            self.fit(pipe, self.size)

    def step_down(self, size: Size) -> None:
        """Rule out the present plan, which ran out of memory at `size`. The next `fit` takes a leaner one."""
        assert self.plan is not None
        assert self.needs is not None
        if (tensor := self.needs.step_tensor) > (devices.largest_allocation(self.device) or math.inf):  # in any plan
            raise UserError(
                f"{size[0]} frames of {size[2]}x{size[1]} need a tensor of {tensor / GB:.1f} GB, and "
                f"{devices.device_name(self.device)} allows 4 GB in one. Ask for fewer frames or a smaller size."
            )
        self.failed[size], self.size = self.plan.name, None
        log.warning("Out of memory with plan %s; next: %s.", self.plan.name, self._untried(size)[0])

    def _untried(self, size: Size) -> list[str]:
        left = self.allowed[self.allowed.index(self.failed[size]) + 1 :] if size in self.failed else self.allowed
        if not left:
            frames, height, width = size
            plan = self.failed.pop(size)  # Memory may be free again by the next request.
            raise UserError(
                f"Out of memory on {self.device} for {frames} frames of {width}x{height}, with plan {plan}. "
                "Ask for fewer frames or a smaller size, or use 8-bit or GGUF weights."
            )
        return left

    def _memory(self, pipe: Any) -> Memory:
        in_ram = sum(map(planning.size_in_ram, families.modules(pipe).values()))
        room, shared = devices.device_memory(self.device, in_ram), devices.uses_host_memory(self.device)
        host = devices.host_memory() + in_ram
        if shared and self.device.type != "cpu":
            host += torch.get_device_module(self.device).memory_reserved(self.device)
        return Memory(min(room, self.limit or room), host, shared, devices.largest_allocation(self.device))

    def _enter(self, pipe: Any, plan: Plan, size: Size) -> bool:
        """Carry `plan` out. False if its weights alone did not fit."""
        from lightx2v_xpu.placement import offload

        before, self.plan = self.plan, plan
        if getattr(pipe.vae, "use_tiling", plan.tiled) != plan.tiled:
            pipe.vae.enable_tiling() if plan.tiled else pipe.vae.disable_tiling()
        if before and before.name == plan.name:
            self.plan = before._replace(tiled=plan.tiled)
            return True
        try:
            offload.apply(pipe, plan, self.device)
        except RuntimeError as error:
            if not is_out_of_memory(error):
                raise
        else:
            return True
        if plan.pinned:  # A system may pin much less than it has.
            self.plan = None
            return self._enter(pipe, plan._replace(pinned=False), size)
        self.step_down(size)
        return False


def placement_of(pipe: Any) -> Placement | None:
    return getattr(pipe, "_xpu_placement", None)


def check_options(dtype: torch.dtype | None, plan: str | None, max_memory: float | None) -> None:
    if not (dtype is None or (isinstance(dtype, torch.dtype) and dtype.is_floating_point)):
        raise UserError(f"The dtype must be one of torch's floating-point ones, such as torch.bfloat16; got {dtype!r}.")
    if plan not in (None, *PLANS):
        raise UserError(f"The plan must be one of {', '.join(PLANS)}; got {plan!r}.")
    if max_memory is not None and not 0 < max_memory < 2**20:
        raise UserError(f"The memory cap is a number of gigabytes above 0, such as 8; got {max_memory}.")


def place(
    pipe: Any,
    device: str | torch.device | None = None,
    *,
    dtype: torch.dtype | None = None,
    plan: str | None = None,
    max_memory: float | None = None,
    tile_vae: bool | None = None,
    size: Size | None = None,
    compile: bool = False,
) -> Any:
    """Make `pipe` ready to run on a device, by the fastest plan that fits, and return it.

    Args:
        device: By default an Intel GPU, else a CUDA one, else the CPU.
        dtype: By default the 16-bit dtype that the transformer has, else bfloat16.
        plan: One of "resident", "encoder-offload", "model-offload" and "block-offload".
        max_memory: Gigabytes of device memory to stay within.
        tile_vae: Decode in tiles always, or never. By default, when memory requires it.
        size: The (frames, height, width) to plan for, if not the model's default.
        compile: Compile the transformer's repeated blocks with `torch.compile`.
    """
    check_options(dtype, plan, max_memory)
    ipex.import_if_usable()
    from lightx2v_xpu.integration import fusion
    from lightx2v_xpu.integration.precision import avoid_float64

    device = devices.pick_device(device)
    if not (hasattr(pipe, "components") and families.denoisers(pipe) and "vae" in families.modules(pipe)):
        raise UserError(f"{type(pipe).__name__} cannot be placed: that takes a pipeline with a transformer and a VAE.")
    limit = None if max_memory is None else int(max_memory * GB)

    present = families.first_denoiser(pipe).dtype
    dtypes.cast(pipe, dtype or (present if present.itemsize == 2 else dtypes.DEFAULT_DTYPE))
    avoid_float64(pipe, device)
    if device.type == "cpu":
        for part in families.modules(pipe).values():
            cpu_layers.tune(part)
    if compile:
        fusion.enable(pipe, Options(compile=True))

    if tile_vae is None and not placement_of(pipe) and getattr(pipe.vae, "use_tiling", False):
        tile_vae = True  # The user turned it on.
    # On the CPU, streaming gains nothing, but an encoder that is not resident may be dropped to disk.
    allowed = [plan] if plan else list(PLANS)[: 2 if device.type == "cpu" else None]
    placement = pipe._xpu_placement = Placement(device, allowed, limit, tile_vae)
    own = families.defaults(pipe)
    placement.fit(pipe, size or (own["frames"], own["height"], own["width"]))
    log.info("Placed on %s", placement.summary)
    return pipe
