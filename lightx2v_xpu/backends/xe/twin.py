"""Runs the kernels' source on the CPU, with software in place of the hardware's built-ins. It is for tests.

It calls Intel's OpenCL runtime for CPUs directly, so that needs no registering. Numbers are those of OpenCL's cl.h.
"""

import ctypes
import logging
import platform
import sys
from collections.abc import Sequence
from ctypes import byref, c_char_p, c_int32, c_size_t, c_uint64, c_void_p, sizeof
from functools import cache
from importlib import metadata
from typing import Any

import torch

from lightx2v_xpu.backends.xe import builds
from lightx2v_xpu.backends.xe.engine import Engine
from lightx2v_xpu.backends.xe.modules import SOURCES, Module
from lightx2v_xpu.backends.xe.signature import Value

logger = logging.getLogger(__name__)

OPENCL = "intel-opencl-rt"
VECTOR_ENGINES = 16  # only sets the length of a launch
DEVICE_TYPE_CPU, PROGRAM_BINARY_SIZES, PROGRAM_BINARIES, PROGRAM_BUILD_LOG = 2, 0x1165, 0x1166, 0x1183
LONGEST_LOG = 2**20


@cache
def missing() -> str | None:
    if (sys.platform, platform.machine()) != ("linux", "x86_64"):
        return "on a CPU, xe runs a software twin, which needs Linux on x86-64"
    if not any(metadata.distributions(name=OPENCL)):
        return f"on a CPU, xe runs a software twin, which needs the dev extra: pip install {OPENCL}"
    return None


def runtime() -> str:
    return next(str(file.locate()) for file in metadata.files(OPENCL) or () if file.name == "libintelocl.so")


@cache
def _library() -> ctypes.CDLL:
    return ctypes.CDLL(runtime())


def call(name: str, *arguments: Any) -> None:
    if status := getattr(_library(), name)(*arguments):
        raise RuntimeError(f"OpenCL's {name} failed with error {status}")


def create(name: str, *arguments: Any) -> c_void_p:
    """Call a function that returns a new object, and whose last parameter receives its status."""
    function = getattr(_library(), name)
    function.restype = c_void_p
    if created := function(*arguments, byref(status := c_int32())):
        return c_void_p(created)
    raise RuntimeError(f"OpenCL's {name} failed with error {status.value}")


class Twin(Engine):
    def __init__(self, context: c_void_p | None = None) -> None:
        super().__init__(torch.device("cpu"), VECTOR_ENGINES)
        call("clGetPlatformIDs", 1, byref(opencl := c_void_p()), None)
        self._cpu = c_void_p()
        call("clGetDeviceIDs", opencl, c_uint64(DEVICE_TYPE_CPU), 1, byref(self._cpu), None)
        self.context = context or create("clCreateContext", None, 1, byref(self._cpu), None, None)
        self.queue = create("clCreateCommandQueueWithProperties", self.context, self._cpu, None)

    def build(self, module: Module) -> c_void_p:
        options = " ".join([*module.options, "-DTWIN"])

        def compile_source() -> bytes:
            logger.info("Compiling the Xe kernel's twin, %s, once", module.name)
            source = c_char_p(f'#include "{SOURCES / module.kernel}.cl"'.encode())
            program = create("clCreateProgramWithSource", self.context, 1, byref(source), None)
            self._compile(program, options)
            call("clGetProgramInfo", program, PROGRAM_BINARY_SIZES, c_size_t(8), byref(size := c_size_t()), None)
            binary = ctypes.create_string_buffer(size.value)
            call("clGetProgramInfo", program, PROGRAM_BINARIES, c_size_t(8), byref(ctypes.pointer(binary)), None)
            return binary.raw

        inputs = [options, metadata.version(OPENCL), torch.backends.cpu.get_cpu_capability()]
        binary = builds.built(f"{module.name}.bin", inputs, compile_source)
        contents = byref(c_size_t(len(binary))), byref(c_char_p(binary))
        return self.load(
            create("clCreateProgramWithBinary", self.context, 1, byref(self._cpu), *contents, None), module
        )

    def load(self, program: c_void_p, module: Module) -> c_void_p:
        self._compile(program)
        return create("clCreateKernel", program, module.kernel.encode())

    def _compile(self, program: c_void_p, options: str = "") -> None:
        if _library().clBuildProgram(program, 1, byref(self._cpu), options.encode(), None, None):
            log = ctypes.create_string_buffer(LONGEST_LOG)
            call("clGetProgramBuildInfo", program, self._cpu, PROGRAM_BUILD_LOG, c_size_t(LONGEST_LOG), log, None)
            raise RuntimeError(f"OpenCL could not build the twin: {log.value.decode(errors='replace')}")

    def enqueue(self, kernel: c_void_p, group_size: int, parts: Sequence[range], values: Sequence[Value]) -> None:
        for part in parts:
            for place, value in enumerate((*values, c_int32(part.start))):
                if isinstance(value, c_void_p):
                    call("clSetKernelArgSVMPointer", kernel, place, value)
                else:
                    call("clSetKernelArg", kernel, place, c_size_t(sizeof(value)), byref(value))
            sizes = byref(c_size_t(len(part) * group_size)), byref(c_size_t(group_size))
            call("clEnqueueNDRangeKernel", self.queue, kernel, 1, None, *sizes, 0, None, None)

    def submit(self, kernel: c_void_p, group_size: int, parts: Sequence[range], values: Sequence[Value]) -> None:
        """Unlike a stream, it is finished on return, as CPU tensors require."""
        try:
            self.enqueue(kernel, group_size, parts, values)
        finally:
            call("clFinish", self.queue)
