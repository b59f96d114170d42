"""What the kernel runs on: an Intel GPU (gpu.py) or the twin (twin.py)."""

import threading
from abc import ABC, abstractmethod
from ctypes import c_void_p

from lightx2v_xpu.backends.contract import QUERY_BLOCK
from lightx2v_xpu.backends.xe.launcher import Arguments, Launcher
from lightx2v_xpu.backends.xe.variants import Variant

# With the large register file.
THREADS_PER_VECTOR_ENGINE = 4
# A launch's share for each vector engine: 34 ms at 128 operations a clock and 2 GHz, the slowest XMX engine's
# peak. Windows resets a GPU after two seconds.
FLOP_PER_VECTOR_ENGINE = 2**33


def launches(groups: int, flop_per_group: int, variant: Variant, vector_engines: int) -> list[range]:
    """The work-groups of each launch: short enough for a driver's watchdog, in waves that fill the device."""
    wave = max(vector_engines * THREADS_PER_VECTOR_ENGINE * variant.family.lanes // QUERY_BLOCK, 1)
    size = max(vector_engines * FLOP_PER_VECTOR_ENGINE // (flop_per_group * wave), 1) * wave
    return [range(first, min(first + size, groups)) for first in range(0, groups, size)]


class Engine(ABC):
    def __init__(self, launcher: Launcher, vector_engines: int) -> None:
        self.launcher = launcher
        self.vector_engines = vector_engines
        self._kernels: dict[Variant, c_void_p] = {}
        self._lock = threading.Lock()

    @abstractmethod
    def queue(self) -> c_void_p:
        """The `sycl::queue` to use now."""

    @abstractmethod
    def build(self, variant: Variant) -> c_void_p:
        """A new `sycl::kernel`."""

    def run(self, variant: Variant, groups: int, flop_per_group: int, arguments: Arguments) -> None:
        queue = self.queue()
        # Arguments are set on the kernel object, so one thread at a time may submit it.
        with self._lock:
            if variant not in self._kernels:
                self._kernels[variant] = self.build(variant)
            for part in launches(groups, flop_per_group, variant, self.vector_engines):
                self.launcher.launch(queue, self._kernels[variant], part, QUERY_BLOCK, arguments)
