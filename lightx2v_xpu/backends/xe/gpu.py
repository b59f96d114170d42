"""Runs the shipped SPIR-V on an Intel GPU, on torch's current stream."""

from ctypes import c_void_p

import torch

from lightx2v_xpu.backends.xe import launcher
from lightx2v_xpu.backends.xe.engine import Engine
from lightx2v_xpu.backends.xe.variants import SIMD8, SIMD8_PAIRED, SIMD16, Family, Variant

DRIVER_OPTIONS = "-ze-opt-large-register-file -ze-opt-greater-than-4GB-buffer-required"

# torch's capability flags are False wherever Intel's offline compiler is not installed, so the known devices
# go by their IP version.
KNOWN_FAMILIES = {
    **dict.fromkeys([(12, 55), (12, 56), (12, 57)], SIMD8_PAIRED),  # Arc A-series
    (12, 74): SIMD8,  # Arrow Lake-H
    (12, 60): SIMD16,  # Data Center Max
    **dict.fromkeys([(20, 1), (20, 2), (20, 4)], SIMD16),  # Arc B-series, Lunar Lake
    **dict.fromkeys([(30, 0), (30, 1), (30, 3)], SIMD16),  # Panther Lake, Wildcat Lake
}


def family_of(device: torch.device) -> Family | None:
    """None for a GPU without XMX engines."""
    properties = torch.xpu.get_device_properties(device)
    # SYCL's architecture numbers hold the IP version: major from bit 30, minor in bits 22 to 29.
    if known := KNOWN_FAMILIES.get(divmod(properties.architecture >> 22, 256)):
        return known
    if not properties.has_subgroup_matrix_multiply_accumulate:
        return None
    if min(properties.sub_group_sizes) == SIMD8.lanes:
        return SIMD8
    return SIMD16 if properties.has_subgroup_2d_block_io else None


def missing(device: torch.device) -> str | None:
    if not torch.xpu.is_available():
        return "this torch sees no Intel GPU: install its XPU build, and Intel's graphics driver"
    if family_of(device) is None:
        return f"{torch.xpu.get_device_name(device)} has no XMX engines"
    return launcher.missing()


class Gpu(Engine):
    def __init__(self, device: torch.device) -> None:
        super().__init__(launcher.Launcher(), torch.xpu.get_device_properties(device).gpu_eu_count)
        self._device = device

    def queue(self) -> c_void_p:
        return c_void_p(torch.xpu.current_stream(self._device).sycl_queue)

    def build(self, variant: Variant) -> c_void_p:
        return self.launcher.build(self.queue(), variant.spirv.read_bytes(), DRIVER_OPTIONS)
