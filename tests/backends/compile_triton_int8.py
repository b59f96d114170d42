"""Compile the int8 kernels for an NVIDIA GPU that need not be here, and print each one's bytes of shared memory.

Usage: python -m tests.backends.compile_triton_int8 CAPABILITY FAMILY
"""

import sys
from unittest import mock

import torch
import triton
from triton.backends.compiler import GPUTarget

from lightx2v_xpu.backends.triton import int8 as launcher
from lightx2v_xpu.backends.triton.gpu import Gpu
from lightx2v_xpu.backends.triton.kernels.int8 import multiply, round_rows
from tests.backends.compile_triton import compile_only

if __name__ == "__main__":
    target = GPUTarget("cuda", int(sys.argv[1]), 32)
    triton.runtime.driver.set_active(mock.Mock(get_current_target=lambda: target, get_current_device=lambda: 0))
    launcher.gpu = lambda _: Gpu(sys.argv[2], 1e30, {})
    compile_only(round_rows)
    compile_only(multiply)
    x, backend = torch.zeros(16, 1536, dtype=torch.bfloat16), launcher.TritonInt8()
    rounded = backend.round(x)
    backend.multiply(rounded, rounded, x[0, :16], True, x.dtype)
