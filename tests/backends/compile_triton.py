"""Compile every Triton kernel for an NVIDIA GPU that need not be here, and print each one's bytes of shared memory.

Usage: python -m tests.backends.compile_triton CAPABILITY FAMILY
"""

import contextlib
import sys
from unittest import mock

import torch
import triton
from triton.backends.compiler import GPUTarget

from lightx2v_xpu.attention.approx import fused, packing, rehearsal, unpacking
from lightx2v_xpu.attention.masks import block_list, block_map
from lightx2v_xpu.backends import triton as launcher
from lightx2v_xpu.backends.contract import Call, Result
from lightx2v_xpu.backends.triton_kernel import attention


def compile_only(kernel):
    run = kernel.run
    kernel.run = lambda *args, **options: print(run(*args, **options | {"warmup": True}).metadata.shared)


def launch_all():
    x = torch.zeros(1, 300, 2, 128, dtype=torch.bfloat16)
    masked = Call(x, x, x, 0.1, torch.ones(1, 2, 300, 300, dtype=torch.bool))
    launcher.launch(Call(x.half(), x.half(), x.half(), 0.1))
    launcher.launch(masked._replace(blocks=block_list(block_map(masked), masked)))

    with mock.patch.object(packing, "fuses"), mock.patch.object(unpacking, "fuses"):
        packed = packing.pack_call(Call(x, x, x, 0.1), None, int8=True)
        unpacking.unpack(
            Result(x, x[..., 0].float()), torch.zeros(2, 3, 128), torch.zeros(2, 384), packed.order, x.dtype
        )
    launcher.launch(packed.as_call(int8=True))
    with mock.patch.object(rehearsal, "fuses"), mock.patch.object(rehearsal, "estimating_dtype", return_value=x.dtype):
        sums = rehearsal.block_sums(packed, torch.arange(48), torch.zeros(2, 48))
        rehearsal.level_sums(sums, *torch.zeros(2, 2, 48, 5), torch.zeros(2, 19))


if __name__ == "__main__":
    target = GPUTarget("cuda", int(sys.argv[1]), 32)
    triton.runtime.driver.set_active(mock.Mock(get_current_target=lambda: target, get_current_device=lambda: 0))
    launcher.gpu = lambda _: launcher.Gpu(sys.argv[2], 1e30, {})
    torch.accelerator.device_index = contextlib.nullcontext
    for kernel in (attention, fused.pack_block, fused.unpack_rows, fused.sum_blocks, fused.sum_levels):
        compile_only(kernel)
    launch_all()
