"""The kernels for Intel GPUs with XMX engines, and their software twin for CPUs. See csrc/xe/README.md."""

from lightx2v_xpu.backends.xe.attention import XeBackend
from lightx2v_xpu.backends.xe.linear import XeLinear
from lightx2v_xpu.backends.xe.modules import FAMILIES

__all__ = ["FAMILIES", "XeBackend", "XeLinear"]
