"""What the launchers of all the kernels share: where they can run, and on what."""

import threading
from functools import cache

import torch

from lightx2v_xpu.backends.xe import gpu, twin
from lightx2v_xpu.backends.xe.engine import Engine
from lightx2v_xpu.backends.xe.modules import SIMD16, Family

_starting = threading.Lock()


class XeKernel:
    """A GPU runs the modules of its own family, and CPU tensors run the twin of `twin_family`."""

    def __init__(self, twin_family: Family = SIMD16) -> None:
        self._twin_family = twin_family

    def missing(self, device: torch.device) -> str | None:
        if device.type == "xpu":
            return gpu.missing() or self._gpu(device).missing()
        return twin.missing() if device.type == "cpu" else f"xe runs on Intel GPUs, not on {device.type}"

    def describe(self, device: torch.device) -> str:
        return self.family(device).name + " twin" * (device.type == "cpu")

    def family(self, device: torch.device) -> Family:
        family = self._gpu(device).family if device.type == "xpu" else self._twin_family
        assert family is not None, "`missing` comes first"
        return family

    def engine(self, device: torch.device) -> Engine:
        if device.type == "xpu":
            return self._gpu(device)
        with _starting:
            return _twin()

    def _gpu(self, device: torch.device) -> gpu.Gpu:
        with _starting:
            return _gpu(torch.xpu.current_device() if device.index is None else device.index)


_twin = cache(twin.Twin)


@cache
def _gpu(index: int) -> gpu.Gpu:
    return gpu.Gpu(torch.device("xpu", index))
