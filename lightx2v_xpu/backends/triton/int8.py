"""The `triton` int8 product: tile shapes for each kind of GPU, and the launches."""

from functools import cache
from typing import Any, NamedTuple

import torch
from torch import Tensor

from lightx2v_xpu.backends.contract import count_blocks, power_of_two, readable
from lightx2v_xpu.backends.int8 import K_STEP, PEAK, Int8Backend, Rounded, group_size, hadamard
from lightx2v_xpu.backends.triton.gpu import gpu, missing
from lightx2v_xpu.backends.triton.launch import ALIGNMENT, launch


class Schedule(NamedTuple):
    warps: int
    stages: int
    resident: int = 0
    """The programs on each multiprocessor, which share out the tiles. 0 gives each tile a program."""


class Tiling(NamedTuple):
    m: int
    n: int
    k: int
    band: int
    halves: bool
    product: Schedule
    lines: int
    rounding: Schedule


# A fixed table rather than an autotuner, so that a new shape costs no tuning.
TILINGS = {
    "hopper": Tiling(128, 128, 128, 8, True, Schedule(8, 3, 2), 64, Schedule(4, 3, 2)),
    "xmx": Tiling(256, 256, 64, 4, False, Schedule(32, 3), 64, Schedule(16, 1)),
    "other": Tiling(128, 128, 64, 8, False, Schedule(4, 3), 64, Schedule(4, 1)),
}


class TritonInt8(Int8Backend):
    name = "triton"

    def missing(self, device: torch.device) -> str | None:
        return missing(device) or ("Triton uses no XMX on this GPU" if gpu(device).family == "simd8" else None)

    def round(self, x: Tensor, peak: float = PEAK) -> Rounded:
        x, (m, k), device = readable(x, ALIGNMENT), x.shape, x.device
        tile, group = _tiling(device), group_size(k)
        lines = max(tile.lines, power_of_two(k // group))
        schedule = tile.rounding if lines == tile.lines else Schedule(2 * tile.rounding.warps, 1)
        out = Rounded(x.new_empty(m, k, dtype=torch.int8), x.new_empty(m, dtype=torch.float32))
        rotation, stride, rows = hadamard(K_STEP, x.dtype, device), x.stride(0), lines * group // k
        arguments = x, rotation, *out, m, stride, float(peak), k, group, lines, power_of_two(rows)
        _launch("round_rows", schedule, count_blocks(m, rows), arguments)
        return out

    def multiply(self, x: Rounded, w: Rounded, bias: Tensor | None, gelu: bool, dtype: torch.dtype) -> Tensor:
        (m, k), n, device = x.values.shape, w.values.shape[0], x.values.device
        tile, out = _tiling(device), x.values.new_empty(m, n, dtype=dtype)
        bias = None if bias is None else readable(bias, ALIGNMENT)
        share = count_blocks(int(gpu(device).launch_flops / (2 * n * k)) + 1, tile.m) * tile.m
        pieces = [(*x, out)] if m <= share else zip(*(each.split(share) for each in (*x, out)), strict=True)
        for values, scales, part in pieces:
            rows = part.shape[0]
            arguments = values, w.values, part, scales, w.scales, bias, rows, n, k, gelu, *tile[:5]
            tiles = count_blocks(rows, tile.m) * count_blocks(n, tile.n)
            _launch("multiply", tile.product, tiles, arguments)
        return out


def _tiling(device: torch.device) -> Tiling:
    return TILINGS.get(gpu(device).family, TILINGS["other"])


def _launch(name: str, schedule: Schedule, tiles: int, arguments: tuple[Any, ...]) -> None:
    from lightx2v_xpu.backends.triton.kernels import int8

    device = arguments[0].device
    grid = (min(tiles, schedule.resident * _multiprocessors(device) or tiles),)
    options = gpu(device).options
    launch(getattr(int8, name), grid, *arguments, num_warps=schedule.warps, num_stages=schedule.stages, **options)


@cache
def _multiprocessors(device: torch.device) -> int:
    return torch.cuda.get_device_properties(device).multi_processor_count if device.type == "cuda" else 1
