"""Which device to use, and how much memory it has."""

import contextlib
import gc
import logging
import math
import re
from functools import cache

import psutil
import torch

from lightx2v_xpu.errors import UserError
from lightx2v_xpu.placement import pci

log = logging.getLogger(__name__)

GB = 2**30
RUNTIME_RESERVE = GB // 4
"""For what the driver allocates behind torch's back, such as kernels."""
DESKTOP_RESERVE = GB
"""The same, and what the desktop holds, when the driver will not say how much is free."""
FIRST_ARC = 0x30DC00800
"""SYCL's `intel_gpu_acm_g10`. torch lists older GPUs too, but does not support them (c10/xpu/XPUFunctions.cpp)."""

_caps: dict[torch.device, tuple[float, float]] = {}
"""The allocator's share of each device as the program had set it, and as we then did."""


def pick_device(name: str | torch.device | None = None) -> torch.device:
    """The named device, or else the best one: xpu (discrete first), then cuda, then cpu."""
    if name is None:
        name = next((kind for kind in ("xpu", "cuda") if _supported(kind)), None)
    if name is None and (problem := unusable_intel_gpu()):
        raise UserError(f"{problem} To run on the CPU anyway, pass --device cpu.")
    if name is None and (problem := unsupported_intel_gpu()):
        log.warning("%s Running on the CPU.", problem)
    if not re.fullmatch(r"cpu|(xpu|cuda)(:(0|[1-9]\d?))?", str(name or "cpu")):
        raise UserError(f"Unknown device {str(name)!r}. Use xpu, xpu:N, cuda, cuda:N or cpu.")
    device = torch.device(name or "cpu")
    if device.type == "cpu":
        return device

    count = len(_listed(device.type))
    if (device.index or 0) >= count:
        advice = unusable_intel_gpu() if device.type == "xpu" else None
        raise UserError(advice or f"There is no {device}: torch {torch.__version__} sees {count} such device(s).")
    if device.index is not None:
        return device
    if not (present := _supported(device.type)):
        raise UserError(f"{unsupported_intel_gpu()} Pass --device cpu, or --device xpu:0 to try it all the same.")
    return max(present, key=lambda each: (not is_integrated(each), total_memory(each)))


def present_devices() -> list[torch.device]:
    return [*_supported("xpu"), *_supported("cuda"), torch.device("cpu")]


def _listed(kind: str) -> list[torch.device]:
    listed = [torch.device(kind, index) for index in range(torch.get_device_module(kind).device_count())]
    if kind == "xpu" and listed:
        try:
            total_memory(listed[0])
        except RuntimeError:  # torch counts them through another library than the one that opens them.
            return []
    return listed


def _supported(kind: str) -> list[torch.device]:
    return [
        each
        for each in _listed(kind)
        if kind != "xpu" or torch.xpu.get_device_properties(each).architecture >= FIRST_ARC
    ]


def unsupported_intel_gpu() -> str | None:
    if not (listed := _listed("xpu")) or _supported("xpu"):
        return None
    name = torch.xpu.get_device_properties(listed[0]).name
    return f"torch does not support {name}: it needs an Arc card, or the graphics of a Core Ultra."


def unusable_intel_gpu() -> str | None:
    """What to do about an Intel GPU that this torch cannot use, or None if there is no such GPU."""
    found = pci.supported_gpu()
    if not found or _listed("xpu"):
        return None
    if torch.version.xpu is None:
        return (
            f"An Intel GPU ({found}) is present, but torch {torch.__version__} was built without support for it. "
            "Fix: `pip install --force-reinstall torch --index-url https://download.pytorch.org/whl/xpu`."
        )
    return (
        f"An Intel GPU ({found}) is present, but torch cannot open it. Fix: install Intel's current graphics driver "
        "(on Linux its Level Zero and OpenCL packages too, and join the group `render`)."
    )


def _family(device: torch.device) -> pci.Family | None:
    if device.type != "xpu":
        return None
    properties = torch.xpu.get_device_properties(device)
    # torch 2.8 gives no ID, but a GPU that the driver has no name for has it there: "Intel(R) Graphics [0xe211]".
    named = re.search(r"\[(0x\w{4})]", properties.name)
    return pci.family(getattr(properties, "device_id", int(named[1], 16) if named else 0))


def is_integrated(device: torch.device) -> bool:
    """Whether `device` is a GPU whose memory is the host's."""
    if device.type != "xpu":
        return False
    properties = torch.xpu.get_device_properties(device)
    if hasattr(properties, "is_integrated_gpu"):
        return bool(properties.is_integrated_gpu)
    if family := _family(device):
        return family.integrated
    # Cards carry a model number ("A770", "Pro B60"), and so does Panther Lake ("B390", "Pro B390").
    return not re.search(r"\b(A[3-7]\d\d|B[5-9]\d\d|Pro [AB]\d\d(?!\d)|Data Center)", properties.name)


def largest_allocation(device: torch.device) -> int | None:
    """The most bytes in one tensor, if the driver sets a limit below the memory's size."""
    if family := _family(device):
        return family.largest_allocation
    eight_lanes = device.type == "xpu" and min(torch.xpu.get_device_properties(device).sub_group_sizes) == 8
    return pci.LIMIT_OF_32_BITS if eight_lanes else None


def device_name(device: torch.device) -> str:
    return "cpu" if device.type == "cpu" else f"{device} ({torch.get_device_module(device).get_device_name(device)})"


def total_memory(device: torch.device) -> int:
    return int(torch.get_device_module(device).get_device_properties(device).total_memory)


def host_memory() -> int:
    """Bytes that the host can still give without swapping."""
    return int(psutil.virtual_memory().available)


def uses_host_memory(device: torch.device) -> bool:
    """Whether each byte on `device` takes one from the host."""
    return device.type == "cpu" or is_integrated(device) or (device.type == "xpu" and _mirrored(device))


@cache
def _mirrored(device: torch.device) -> bool:
    """With some drivers a card's memory has a hidden copy on the host (torch-xpu-ops 5428). Only a trial tells."""

    def cost(size: int) -> float:
        release_cache(device)
        before = host_memory()
        torch.zeros(size, dtype=torch.uint8, device=device)  # The allocator keeps it.
        torch.xpu.synchronize(device)
        return (before - host_memory()) / size

    # The first trial also pays for starting the device, and either may be spoiled by another program.
    size = min(GB // 4, _free_and_held(device) // 2)
    return size > 0 and cost(size) > 0.5 and cost(size) > 0.5


def device_memory(device: torch.device, on_host: int = 0) -> int:
    """Bytes that torch's allocator may hold, counting those that it holds now.

    `on_host` is what the host would get back if the weights moved to the device.
    """
    if device.type == "cpu":
        return host_memory() + on_host
    limits = [_free_and_held(device), int(total_memory(device) * _programs_share(device))]
    if uses_host_memory(device):  # An integrated GPU claims up to 94% of the RAM, whatever else is in it.
        held = torch.get_device_module(device).memory_reserved(device)
        limits.append(host_memory() + held + on_host - DESKTOP_RESERVE)
    return max(min(limits), 0)


def _free_and_held(device: torch.device) -> int:
    module, total = torch.get_device_module(device), total_memory(device)
    # Integrated GPUs do not say what is free, and some drivers say that everything is (pytorch 161381).
    with contextlib.suppress(RuntimeError):
        if (room := module.mem_get_info(device)[0] + module.memory_reserved(device)) < total:
            return int(room - RUNTIME_RESERVE)
    return total - DESKTOP_RESERVE


def _programs_share(device: torch.device) -> float:
    """The share that the allocator may take, apart from our own cap."""
    module = torch.get_device_module(device)
    now = getattr(module, "get_per_process_memory_fraction", lambda _: 1.0)(device)
    programs, ours = _caps.get(device, (now, now))
    return float(programs if math.isclose(now, ours, abs_tol=1e-6) else now)


def cap_memory(device: torch.device, limit: int) -> None:
    """Have the allocator refuse to go past `limit` bytes, where this torch can.

    That refusal is recoverable. An Intel driver's is not: it can lose the device (torch-xpu-ops 3155).
    """
    module = torch.get_device_module(device)
    if hasattr(module, "set_per_process_memory_fraction"):
        share = min(max(limit, 1) / total_memory(device), 1.0)
        _caps[device] = _programs_share(device), share
        module.set_per_process_memory_fraction(share, device)


def release_cache(device: torch.device) -> None:
    if device.type != "cpu":
        gc.collect()
        torch.get_device_module(device).empty_cache()
