"""Carry a plan out with diffusers' and accelerate's hooks, and undo it."""

import mmap
import tempfile
from collections.abc import Callable
from typing import Any

import torch
from accelerate import hooks
from accelerate.utils import send_to_device
from diffusers.hooks import HookRegistry, apply_group_offloading
from torch import nn
from torch.utils.weak import WeakTensorKeyDictionary

from lightx2v_xpu import families
from lightx2v_xpu.cache import FOLDER_VARIABLE, cache_folder
from lightx2v_xpu.errors import UserError
from lightx2v_xpu.integration.hooks import Hook, attach, detach
from lightx2v_xpu.placement.devices import release_cache
from lightx2v_xpu.placement.planning import Memory, Plan, encodes_whole, is_mapped

# diffusers has no call that takes group offloading off again.
GROUP_HOOKS = ("lazy_prefetch_group_offloading", "layer_execution_tracker", "group_offloading")
HOST = torch.device("cpu")

_in_files = WeakTensorKeyDictionary()
"""For a weight that is on a device, its bytes in a mapped file."""


class TakeTurns(hooks.ModelHook):
    """Bring a model to the device when it is called, after sending the others to the host.

    `enable_model_cpu_offload` assumes one order of calls, so the VAE of an image-to-video pipeline
    stays through every step, and it refuses a pipeline whose encoders are streamed.
    """

    def __init__(self, device: torch.device, group: list[nn.Module]) -> None:
        self.execution_device = device
        self.group = group

    def pre_forward(self, module: nn.Module, *args: Any, **kwargs: Any) -> tuple[Any, Any]:
        if next(module.parameters()).device != self.execution_device:
            for other in self.group:
                move(other, HOST)
            release_cache(self.execution_device)
            move(module, self.execution_device)
        return send_to_device(args, self.execution_device), send_to_device(kwargs, self.execution_device)


class OnDevice(Hook):
    """Make the placed device the thread's current one: diffusers orders its copies with that one's stream."""

    def __init__(self, device: torch.device) -> None:
        self.device = device

    def before(self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        torch.get_device_module(self.device).set_device(self.device)


class TiledEncode(Hook):
    """Tile an encode that would not fit in what is `left`, whatever the decode does."""

    method = "encode"

    def __init__(self, left: Memory) -> None:
        self.left = left

    def around(self, vae: Any, inner: Callable[..., Any], /, x: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
        if vae.use_tiling or x.ndim != 5 or encodes_whole(vae, self.left, *x.shape[2:]):
            return inner(x, *args, **kwargs)
        vae.enable_tiling()
        try:
            return inner(x, *args, **kwargs)
        finally:
            vae.disable_tiling()


def tile_encodes(vae: nn.Module, left: Memory | None) -> None:
    """None leaves tiling to the VAE's own setting."""
    detach(vae, TiledEncode)
    if left and hasattr(vae, "use_tiling"):
        attach(vae, TiledEncode(left))


def apply(pipe: Any, plan: Plan, device: torch.device) -> None:
    parts = families.modules(pipe)
    encoders = {} if plan.name == "resident" else families.encoders(pipe)
    streamed = families.denoisers(pipe) if plan.name == "block-offload" else {}
    whole = [part for name, part in parts.items() if name not in encoders | streamed]

    remove_hooks(pipe, device)
    for part in parts.values():
        if part not in whole or plan.name == "model-offload":
            move(part, HOST)
    release_cache(device)

    for name, encoder in encoders.items():
        if plan.spilled:
            spill(encoder)
        # A text encoder may be larger than the card, so it passes through a layer at a time. An image
        # encoder is small, and its pooling head reads weights without calling their layer.
        grouping = {"offload_type": "leaf_level"} if "text" in name else {"num_blocks_per_group": 1}
        apply_group_offloading(encoder, device, low_cpu_mem_usage=True, **grouping)
    for denoiser in streamed.values():
        if prefetch := device.type != "cpu":
            attach(denoiser, OnDevice(device))
            torch.get_device_module(device).set_device(device)  # for the stream that is made next
        apply_group_offloading(
            denoiser, device, num_blocks_per_group=1, use_stream=prefetch, low_cpu_mem_usage=not plan.pinned
        )
    for part in whole:
        if plan.name == "model-offload":
            hooks.add_hook_to_module(part, TakeTurns(device, whole))
        else:
            move(part, device)


def move(module: nn.Module, device: torch.device) -> None:
    """`Module.to`, but a stored form, which never changes, goes back to its file with no copy and takes no RAM."""
    for weight in module.parameters():
        if device == HOST and weight in _in_files:
            weight.data = _in_files.pop(weight)
        elif device != HOST and _is_plain(weight) and weight.dtype == torch.uint8 and is_mapped(weight):
            _in_files[weight] = weight.data
    module.to(device)


def settle(pipe: Any) -> None:
    """Send back the streamed blocks that an interrupted run left on the device, where a change to them is lost."""
    for part in families.modules(pipe).values():
        for module in part.modules():
            registry = vars(module).get("_diffusers_hook")
            if hook := registry and registry.get_hook("group_offloading"):
                hook.group.offload_()


def remove_hooks(pipe: Any, device: torch.device) -> None:
    torch.get_device_module(device).synchronize(device)  # A prefetch may be in flight.
    settle(pipe)
    if getattr(pipe, "_all_hooks", None):
        pipe.remove_all_hooks()
    for part in families.modules(pipe).values():
        hooks.remove_hook_from_module(part, recurse=True)
        detach(part, OnDevice)
        for name in GROUP_HOOKS:
            HookRegistry.check_if_exists_or_initialize(part).remove_hook(name)


def spill(module: nn.Module) -> None:
    """Move weights into a mapped file with no name: the system may drop them, and nothing is left behind."""
    weights = [each for each in module.parameters() if _is_plain(each) and not is_mapped(each)]
    if not weights:
        return
    folder, offsets = cache_folder(), []  # The temporary folder is often memory itself.
    try:
        folder.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryFile(dir=folder) as file:
            for weight in weights:
                offsets.append(file.seek(-file.tell() % mmap.PAGESIZE, 1))
                file.write(weight.detach().flatten().view(torch.uint8).numpy().data)
            file.flush()
            mapped = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY)
    except OSError as error:
        raise UserError(
            f"The host is short of memory, and an encoder's weights cannot move to {folder}: {error.strerror}. "
            f"Set {FOLDER_VARIABLE} to a folder with room for them."
        ) from None
    for weight, offset in zip(weights, offsets, strict=True):
        weight.data = torch.frombuffer(mapped, dtype=weight.dtype, count=weight.numel(), offset=offset).view_as(weight)


def _is_plain(weight: nn.Parameter) -> bool:
    return type(weight) is nn.Parameter and weight.is_cpu and weight.numel() > 0
