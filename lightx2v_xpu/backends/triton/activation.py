"""The launch of the decoder's fused kernel. `decoder/activation.py` states its result in plain PyTorch."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from lightx2v_xpu.backends.contract import count_blocks, power_of_two
from lightx2v_xpu.backends.triton.gpu import gpu

type Matrix = tuple[tuple[float, ...], ...]

# Only keeps a pixel of zeros from dividing by zero.
EPSILON = 1e-24
# Elements of one frame in a program. A thread holds its share of a dozen frames, and Intel's have fewer registers.
TILE = {"cuda": 1024, "xpu": 512, "cpu": 16384}
WARPS = 4


class Pass(NamedTuple):
    """If there are terms, add `mix @ terms + bias` to the frames `x`, or to zeros. If there is a window, go on.

    Then activate the frames with `gamma`, write `spread @ [*past, *activated]` to `window`, and the last two activated
    frames to `past`. Every frame is a contiguous [H, W, C].
    """

    x: Tensor | None
    terms: Sequence[Tensor] = ()
    mix: Matrix = ()
    bias: Any = None
    gamma: Any = None
    past: Any = None
    spread: Matrix = ()
    window: Sequence[Tensor] = ()


def launch(work: Pass) -> None:
    from lightx2v_xpu.backends.triton.kernels.activation import activate

    x, terms, mix, bias, gamma, past, spread, window = work
    frames = terms or window
    device, (height, width, channels) = frames[0].device, frames[0].shape
    block = power_of_two(channels)
    pixels = max(TILE[device.type] // block, 1)
    warps = WARPS * pixels * block // TILE[device.type]
    with torch.accelerator.device_index(device.index):
        activate[(count_blocks(height * width, pixels),)](
            x, tuple(terms) or None, bias, gamma, past, tuple(window) or None, height * width,
            C=channels, FRAMES=len(frames) - 2, MIX=mix or None, SPREAD=spread or None,
            BLOCK_P=pixels, BLOCK_C=block, num_warps=warps, **gpu(device).options,
        )  # fmt: skip
