"""Runs the kernel's source on the CPU, with software in place of the hardware's built-ins. It is for tests."""

import ctypes
import logging
import os
import platform
import sys
from ctypes import c_size_t, c_void_p

import torch

from lightx2v_xpu.backends.xe import builds, launcher
from lightx2v_xpu.backends.xe.engine import Engine
from lightx2v_xpu.backends.xe.launcher import Arguments
from lightx2v_xpu.backends.xe.variants import SOURCES, Variant

logger = logging.getLogger(__name__)

OPENCL = "intel-opencl-rt"
REGISTRY = "OCL_ICD_FILENAMES"  # pip does not register the runtime with OpenCL
VECTOR_ENGINES = 16  # only sets the length of a launch


def missing() -> str | None:
    if (sys.platform, platform.machine()) != ("linux", "x86_64"):
        return "on a CPU, xe runs a software twin, which needs Linux on x86-64"
    if launcher.version_of(OPENCL) is None:
        return f"on a CPU, xe runs a software twin, which needs the dev extra: pip install {launcher.SYCL} {OPENCL}"
    if torch.version.xpu and not is_registered():  # torch has listed the devices by now, for good
        return f"on a CPU, xe runs a software twin: beside an XPU torch, start Python with {REGISTRY}={runtime()}"
    return launcher.missing()


def runtime() -> str:
    return str(launcher.file_of(OPENCL, "libintelocl.so"))


def is_registered() -> bool:
    return runtime() in os.environ.get(REGISTRY, "").split(os.pathsep)


class Twin(Engine):
    def __init__(self) -> None:
        loader = launcher.file_of(OPENCL, "libOpenCL.so.1")
        super().__init__(launcher.Launcher("twin.cpp", [loader]), VECTOR_ENGINES)
        if not is_registered():
            os.environ[REGISTRY] = os.pathsep.join(filter(None, [os.environ.get(REGISTRY), runtime()]))
        self._queue = self.launcher.create("twin_queue")

    def queue(self) -> c_void_p:
        return self._queue

    def build(self, variant: Variant) -> c_void_p:
        options = " ".join([*variant.options, "-DTWIN"])

        def compile_source() -> bytes:
            logger.info("Compiling the Xe kernel's twin, %s, once", variant.name)
            source = f'#include "{SOURCES / "attention.cl"}"'
            binary, size = c_void_p(), c_size_t()
            outputs = ctypes.byref(binary), ctypes.byref(size)
            self.launcher.call("twin_compile", self._queue, source.encode(), options.encode(), *outputs)
            return ctypes.string_at(binary, size.value)

        inputs = [options, str(launcher.version_of(OPENCL)), torch.backends.cpu.get_cpu_capability()]
        binary = builds.contents(builds.built(f"{variant.name}.bin", inputs, compile_source))
        return self.launcher.create("twin_load", self._queue, binary, c_size_t(len(binary)))

    def run(self, variant: Variant, groups: int, flop_per_group: int, arguments: Arguments) -> None:
        """Unlike a stream, it is finished on return, as CPU tensors require."""
        try:
            super().run(variant, groups, flop_per_group, arguments)
        finally:
            self.launcher.call("twin_wait", self._queue)
