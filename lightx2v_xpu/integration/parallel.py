"""One generation over several devices, as torchrun starts it, through diffusers' context parallelism."""

import logging
import math
import os
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from diffusers import ContextParallelConfig
from torch import nn

from lightx2v_xpu import choice
from lightx2v_xpu.errors import UserError
from lightx2v_xpu.integration import private
from lightx2v_xpu.integration.hooks import Hook, attach
from lightx2v_xpu.integration.inputs import Reader
from lightx2v_xpu.integration.ring import check_exact
from lightx2v_xpu.integration.targets import denoisers

log = logging.getLogger(__name__)

COLLECTIVES = {"xpu": "xccl", "cuda": "nccl", "cpu": "gloo"}
# How long a rank waits for one that is alive but silent. Rank 0 alone decodes, which can take many minutes.
PATIENCE = timedelta(minutes=30)


class World(NamedTuple):
    rank: int
    size: int
    device: torch.device
    """This rank's own."""

    def share[T](self, value: T) -> T:
        """Rank 0's `value`. Every rank must call this."""
        box = [value]
        if self.size > 1:
            dist.broadcast_object_list(box, src=0, device=self.device)
        return box[0]


@contextmanager
def ranks(device: torch.device | str) -> Iterator[World]:
    """Join the processes that torchrun started, each on its own device of this type. Alone, do nothing."""
    device, size = torch.device(device), int(os.environ.get("WORLD_SIZE", 1))
    if size == 1:
        yield World(0, 1, device)
        return
    device = _own_device(device.type)
    dist.init_process_group(COLLECTIVES[device.type], timeout=PATIENCE)
    choice.follow(None)
    yield World(dist.get_rank(), size, device)
    # Not after an error: closing waits for the other ranks, while an exit makes torchrun stop them.
    dist.destroy_process_group()


def _own_device(kind: str) -> torch.device:
    if kind not in COLLECTIVES or not dist.is_available() or not dist.is_backend_available(COLLECTIVES[kind]):
        raise UserError(f"this build of torch cannot join several {kind} devices: run one process, without torchrun")
    if kind == "cpu":
        return torch.device(kind)
    module, wanted = torch.get_device_module(kind), int(os.environ["LOCAL_WORLD_SIZE"])
    if wanted > module.device_count():
        raise UserError(f"{wanted} processes need {wanted} {kind} devices; this machine has {module.device_count()}")
    device = torch.device(kind, int(os.environ["LOCAL_RANK"]))
    module.set_device(device)
    return device


def split_across_ranks(model_or_pipe: Any, world: World, *, ring: int | None = None) -> None:
    """Give each rank its share of the video's tokens. Call `enable_xpu_sdp` afterwards.

    `ring` is the degree of ring attention, and Ulysses takes the remaining factor. None is the least that fits.
    """
    check_split(model_or_pipe, world, ring=ring)
    for model in denoisers(model_or_pipe).values():
        if world.size > 1 and private.context_group(model) is None:
            ulysses_degree, ring_degree = _degrees(model, world.size, ring)
            config = ContextParallelConfig(ulysses_degree=ulysses_degree, ring_degree=ring_degree)
            private.split(model, config, world.device)
            attach(model, _EvenSplit(model, world.size))
            if world.rank == 0:
                log.info("%s is split by Ulysses %d x ring %d", type(model).__name__, ulysses_degree, ring_degree)


def check_split(model_or_pipe: Any, world: World, ring: int | None = None, tolerance: float = 0.0) -> None:
    """Raise `UserError` if the split cannot be made, or cannot hold `tolerance`. It needs no weights."""
    if ring is not None and (ring < 1 or world.size % ring):
        raise UserError(f"the ring degree must divide the number of processes, {world.size}; got {ring}")
    for model in denoisers(model_or_pipe).values():
        if world.size > 1 and _degrees(model, world.size, ring)[1] > 1:
            check_exact(tolerance)


def _degrees(model: Any, size: int, ring: int | None) -> tuple[int, int]:
    name = type(model).__name__
    if not private.can_split(model):
        raise UserError(
            f"diffusers cannot split {name} across devices, as it can Wan and LTX: run one process, without torchrun"
        )
    heads = model.config.num_attention_heads
    ring = ring or size // math.gcd(heads, size)
    if heads % (size // ring):
        raise UserError(
            f"Ulysses cannot share the {heads} heads of {name} among {size // ring} devices: "
            f"use a ring degree of {size // math.gcd(heads, size)}"
        )
    return size // ring, ring


class _EvenSplit(Hook):
    """Names the cause where diffusers would fail an assertion."""

    def __init__(self, model: nn.Module, size: int) -> None:
        self._reader, self._size = Reader(model), size

    def before(self, model: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        grid = self._reader.grid(self._reader.read(args, kwargs))
        if grid is not None and (grid[0] * grid[1] * grid[2]) % self._size:
            raise UserError(
                f"the video's {grid[0]} x {grid[1]} x {grid[2]} tokens do not divide among {self._size} devices: "
                "change its frames, height or width"
            )
