"""Whether Triton runs on a device, and what kind of GPU that is."""

from functools import cache
from importlib.util import find_spec
from typing import Literal, NamedTuple

import torch
from packaging.version import Version

# Desktop drivers reset a GPU whose kernel runs for about two seconds. The figure for cuda is for each multiprocessor.
LAUNCH_FLOPS = {"xpu": 1e12, "cuda": 5e11, "cpu": 1e12}


class Gpu(NamedTuple):
    family: Literal["xmx", "hopper", "interpreter", "other", "too old"]
    launch_flops: float
    options: dict[str, str]


@cache
def gpu(device: torch.device) -> Gpu:
    import triton

    flops = LAUNCH_FLOPS[device.type]
    if device.type == "cpu":
        return Gpu("interpreter", flops, {})
    found = torch.get_device_module(device).get_device_properties(device)
    if device.type == "cuda":
        flops *= found.multi_processor_count
        if found.major == 9 and not torch.version.hip:
            return Gpu("hopper", flops, {})
        return Gpu("other" if found.major >= 8 else "too old", flops, {})
    # Intel's Triton leaves the matrix engines of the 8-lane GPUs unused.
    large_registers = "256" if Version(triton.__version__).release >= (3, 6) else "large"
    return Gpu("xmx" if min(found.sub_group_sizes) >= 16 else "other", flops, {"grf_mode": large_registers})


def missing(device: torch.device) -> str | None:
    if find_spec("triton") is None:
        return "Triton is not installed; it comes with torch's XPU and CUDA builds"
    if device.type == "cpu":
        from triton import knobs

        return None if knobs.runtime.interpret else "Triton needs a GPU"
    if device.type not in LAUNCH_FLOPS:
        return f"Triton does not run on {device.type}"
    if device.type == "cuda" and gpu(device).family == "too old":
        return "Triton needs compute capability 8.0 or higher"
    return None
