"""Compile every Triton kernel for an NVIDIA GPU that need not be here, and print each one's bytes of shared memory.

Usage: python -m tests.backends.compile_triton CAPABILITY FAMILY
"""

import contextlib
import sys
from unittest import mock

import torch
import triton
from triton.backends.compiler import GPUTarget

from lightx2v_xpu.attention.approx import listing, packing, pooling, sums, unpacking
from lightx2v_xpu.attention.approx.fused import blocks, tokens
from lightx2v_xpu.attention.approx.slots import InPlace
from lightx2v_xpu.attention.masks import BlockMap, block_list, block_map
from lightx2v_xpu.backends.contract import Call, Result
from lightx2v_xpu.backends.triton import attention as launcher
from lightx2v_xpu.backends.triton.kernels.attention import attention


def compile_only(kernel):
    run = kernel.run
    kernel.run = lambda *args, **options: print(run(*args, **options | {"warmup": True}).metadata.shared)


def launch_all():
    x = torch.zeros(1, 300, 2, 128, dtype=torch.bfloat16)
    masked = Call(x, x, x, 0.1, torch.ones(1, 2, 300, 300, dtype=torch.bool))
    launcher.launch(Call(x.half(), x.half(), x.half(), 0.1))
    launcher.launch(masked._replace(blocks=block_list(block_map(masked), masked)))

    with contextlib.ExitStack() as stack:
        for module in (packing, unpacking, pooling, sums, listing):
            stack.enter_context(mock.patch.object(module, "fuses"))
        stack.enter_context(mock.patch.object(packing, "estimating_dtype", return_value=x.dtype))
        packed = packing.pack_call(
            packing.Unread(*[InPlace(x, torch.tensor(0))] * 3, 0.1, None, False), None, int8=True
        )
        kept = Result(x, x[..., 0].float())
        unpacking.unpack(kept, unpacking.StandIns(*torch.zeros(4, 4)), packed, x.dtype)
        skip = pooling.pooled_attention(packed) > 0
        mass, values = sums.block_sums(packed, torch.arange(48))
        sums.level_sums(sums.Blocks(mass, values, mass, values[:, :1], mass, mass), torch.zeros(2, 20))
        listing.kept_blocks(BlockMap(skip, skip), skip, masked)
    launcher.launch(packed.as_call(int8=True))


if __name__ == "__main__":
    target = GPUTarget("cuda", int(sys.argv[1]), 32)
    triton.runtime.driver.set_active(mock.Mock(get_current_target=lambda: target, get_current_device=lambda: 0))
    launcher.gpu = lambda _: launcher.Gpu(sys.argv[2], 1e30, {})
    torch.accelerator.device_index = contextlib.nullcontext
    for kernel in (
        attention,
        tokens.pack_block,
        tokens.unpack_rows,
        blocks.pool_blocks,
        blocks.sum_blocks,
        blocks.sum_levels,
        blocks.list_blocks,
    ):
        compile_only(kernel)
    launch_all()
