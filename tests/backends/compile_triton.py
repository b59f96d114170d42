"""Compile every Triton kernel for an NVIDIA GPU that need not be here, and print each one's bytes of shared memory.

Usage: python -m tests.backends.compile_triton CAPABILITY FAMILY
"""

import contextlib
import sys
from unittest import mock

import torch
import triton
from triton.backends.compiler import GPUTarget

from lightx2v_xpu.attention.layer_state import Budget
from lightx2v_xpu.attention.masks import block_list, block_map
from lightx2v_xpu.attention.sparse import check, stages
from lightx2v_xpu.attention.sparse.layout import lay_out
from lightx2v_xpu.backends.contract import Call, Result
from lightx2v_xpu.backends.triton import attention as launcher
from lightx2v_xpu.backends.triton.gpu import Gpu
from lightx2v_xpu.backends.triton.kernels import sparse
from lightx2v_xpu.backends.triton.kernels.attention import attention
from lightx2v_xpu.backends.triton.sparse import TritonPasses

PASSES = [name for name, value in vars(sparse).items() if hasattr(value, "warmup") and not name.startswith("_")]


def compile_only(kernel):
    run = kernel.run
    kernel.run = lambda *args, **options: print(run(*args, **options | {"warmup": True}).metadata.shared)


def launch_all():
    x = torch.zeros(1, 300, 2, 128, dtype=torch.bfloat16)
    masked = Call(x, x, x, 0.1, torch.ones(1, 2, 300, 300, dtype=torch.bool))
    launcher.attend(Call(x.half(), x.half(), x.half(), 0.1))
    launcher.attend(masked._replace(blocks=block_list(block_map(masked), masked)))

    call = Call(x, x, x, 0.1)
    with mock.patch.object(launcher, "LONG", 0):
        launcher.attend(call)
    with mock.patch.object(stages, "pooled_dtype", return_value=x.dtype):
        job = check._Blank(call, lay_out(call, Budget()), mock.Mock(run=launcher.attend), TritonPasses())
        with mock.patch.object(stages.rows, "exact", return_value=Result(x, x[..., 0].float())):
            check.run_all(job, int8=True)


if __name__ == "__main__":
    target = GPUTarget("cuda", int(sys.argv[1]), 32)
    triton.runtime.driver.set_active(mock.Mock(get_current_target=lambda: target, get_current_device=lambda: 0))
    launcher.gpu = lambda _: Gpu(sys.argv[2], 1e30, {})
    torch.accelerator.device_index = contextlib.nullcontext
    for kernel in (attention, *(getattr(sparse, name) for name in PASSES)):
        compile_only(kernel)
    launch_all()
