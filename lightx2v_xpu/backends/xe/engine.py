"""What the kernels run on: an Intel GPU (gpu.py) or the twin (twin.py)."""

import threading
from abc import ABC, abstractmethod
from collections.abc import Sequence
from ctypes import c_void_p

import torch

from lightx2v_xpu.backends.xe.modules import Module
from lightx2v_xpu.backends.xe.signature import Argument, Signature, Value

# With the large register file.
THREADS_PER_VECTOR_ENGINE = 4
# A launch's share for each vector engine: 34 ms at 128 operations a clock and 2 GHz, the slowest XMX engine's
# peak. Windows resets a GPU after two seconds.
FLOP_PER_VECTOR_ENGINE = 2**33
# What a pass that only moves an element is taken to cost, in those operations.
FLOP_PER_ELEMENT = 2**10
# A driver may count a launch's work-items in 32 bits.
MAX_WORK_ITEMS = 2**30


def launches(groups: int, flop_per_group: int, group_size: int, lanes: int, vector_engines: int) -> list[range]:
    """The work-groups of each launch: short enough for a driver's watchdog, in waves that fill the device."""
    wave = max(vector_engines * THREADS_PER_VECTOR_ENGINE * lanes // group_size, 1)
    most = min(vector_engines * FLOP_PER_VECTOR_ENGINE // flop_per_group, MAX_WORK_ITEMS // group_size)
    size = max(most // wave, 1) * wave
    return [range(first, min(first + size, groups)) for first in range(0, groups, size)]


class Engine(ABC):
    def __init__(self, device: torch.device, vector_engines: int) -> None:
        self.device, self.vector_engines = device, vector_engines
        self._kernels: dict[Module, tuple[c_void_p, Signature]] = {}
        self._lock = threading.Lock()

    @abstractmethod
    def build(self, module: Module) -> c_void_p:
        """A new kernel object."""

    @abstractmethod
    def submit(self, kernel: c_void_p, group_size: int, parts: Sequence[range], values: Sequence[Value]) -> None:
        """One launch for each part, in order with torch's work on the device."""

    def run(self, module: Module, groups: int, flop_per_group: int, arguments: Sequence[Argument]) -> None:
        # Arguments are set on the kernel object, so one thread at a time may submit it.
        with self._lock:
            if module not in self._kernels:
                self._kernels[module] = self.build(module), Signature.of(module.spirv.read_bytes())
            kernel, signature = self._kernels[module]
            values, size = signature.values(arguments, self.device), signature.group_size
            if parts := launches(groups, flop_per_group, size, module.family.lanes, self.vector_engines):
                self.submit(kernel, size, parts, values)
