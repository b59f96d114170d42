"""The `triton` int8 product: tile shapes for each kind of GPU, and the launches."""

import contextvars
from contextlib import AbstractContextManager, nullcontext
from typing import Any, NamedTuple

import torch
from torch import Tensor

from lightx2v_xpu.backends.contract import count_blocks, power_of_two, readable
from lightx2v_xpu.backends.int8 import K_STEP, PEAK, Int8Backend, Rounded, group_size, hadamard
from lightx2v_xpu.backends.triton.gpu import gpu, missing

ALIGNMENT = 16


class Tiling(NamedTuple):
    m: int
    n: int
    k: int
    warps: int
    stages: int
    band: int = 8
    halves: bool = False
    host: bool = False
    resident: int = 0
    flatten: bool = False
    specialise: bool = False
    ctas: int = 1


def tiling(family: str, n: int, k: int, gelu: bool) -> Tiling:
    """A fixed table rather than an autotuner, so that a new shape costs no tuning."""
    if family == "hopper":
        return Tiling(128, 128, 128, 4, 3, host=True)
    return Tiling(256, 256, 64, 32, 3, band=4) if family == "xmx" else Tiling(128, 128, 64, 4, 3)


def rounding(family: str, k: int) -> tuple[int, int, int, int]:
    return 16384, 4, 0, 1


class TritonInt8(Int8Backend):
    name = "triton"

    def missing(self, device: torch.device) -> str | None:
        return missing(device) or ("Triton uses no XMX on this GPU" if gpu(device).family == "simd8" else None)

    def round(self, x: Tensor, peak: float = PEAK) -> Rounded:
        from lightx2v_xpu.backends.triton.kernels.int8 import round_rows

        x, (m, k) = readable(x, ALIGNMENT), x.shape
        family, _, options = gpu(x.device)
        group = group_size(k)
        span = power_of_two(k // group)
        elements, warps, resident, stages = rounding(family, k)
        rows = max(elements // (span * group), count_blocks(16, span))
        out = Rounded(x.new_empty(m, k, dtype=torch.int8), x.new_empty(m, dtype=torch.float32))
        with _on(x.device):
            round_rows[(min(count_blocks(m, rows), 132 * resident or m),)](
                x, hadamard(K_STEP, x.dtype, x.device), *out, m, x.stride(0), peak,
                K=k, GROUP=group, SPAN=span, ROWS=rows, LOOP=resident > 0, num_warps=warps, num_stages=stages, **options,
            )  # fmt: skip
        return out

    def multiply(self, x: Rounded, w: Rounded, bias: Tensor | None, gelu: bool, dtype: torch.dtype) -> Tensor:
        (m, k), n, device = x.values.shape, len(w.values), x.values.device
        out = x.values.new_empty(m, n, dtype=dtype)
        share = count_blocks(int(gpu(device).launch_flops / (2 * n * k)) + 1, 256) * 256
        pieces = [(*x, out)] if m <= share else zip(*(each.split(share) for each in (*x, out)), strict=True)
        with _on(device):
            for values, scales, part in pieces:
                # Triton keeps its scratch allocator in a context variable; ours must not replace the user's.
                contextvars.copy_context().run(_multiply, Rounded(values, scales), w, bias, gelu, part)
        return out


def _multiply(x: Rounded, w: Rounded, bias: Tensor | None, gelu: bool, out: Tensor) -> None:
    import triton
    from triton.tools.tensor_descriptor import TensorDescriptor

    from lightx2v_xpu.backends.triton.kernels.int8 import multiply

    (m, k), n = x.values.shape, len(w.values)
    family, _, options = gpu(out.device)
    tile = tiling(family, n, k, gelu)
    matrices: list[Any] = [x.values, w.values, out]
    if tile.host:
        blocks = [tile.m, tile.k], [tile.n, tile.k], [tile.m, tile.n // 2 if tile.halves else tile.n]
        matrices = list(map(TensorDescriptor.from_tensor, matrices, blocks))
    else:
        triton.set_allocator(lambda size, _alignment, _stream: x.values.new_empty(size))
    tiles = count_blocks(m, tile.m) * count_blocks(n, tile.n)
    multiply[(min(tiles, 132 * tile.resident // tile.ctas or tiles),)](
        *matrices, x.scales, w.scales, bias, m, n, k, GELU=gelu,
        BLOCK_M=tile.m, BLOCK_N=tile.n, BLOCK_K=tile.k, BAND=tile.band, HALVES=tile.halves,
        HOST=tile.host, LOOP=tile.resident > 0, FLATTEN=tile.flatten, SPECIALISE=tile.specialise,
        num_warps=tile.warps, num_stages=tile.stages, num_ctas=tile.ctas, **options,
    )  # fmt: skip


def _on(device: torch.device) -> AbstractContextManager[Any]:
    return nullcontext() if device.type == "cpu" else torch.accelerator.device_index(device.index)
