"""The kernel for Intel GPUs with XMX engines, and its software twin for CPUs. The kernel is in csrc/xe."""

from lightx2v_xpu.backends.xe.backend import XeBackend
from lightx2v_xpu.backends.xe.variants import FAMILIES

__all__ = ["FAMILIES", "XeBackend"]
