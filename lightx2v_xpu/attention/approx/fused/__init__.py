"""Triton kernels for the passes that PyTorch would make several times over a large tensor.

Each is launched beside a `fill` function that states it in PyTorch, and tests hold the two to the same values.
"""

from importlib.util import find_spec

from torch import Tensor

HAS_TRITON = find_spec("triton") is not None
# Wider tiles would not fit the shared memory of a desktop GPU.
MAX_PRODUCT_DIM = 128


def fuses(x: Tensor) -> bool:
    return HAS_TRITON and x.device.type in ("xpu", "cuda")
