"""Which device to use, and how much memory it has."""

import contextlib
import gc
import re
import sys
from pathlib import Path

import psutil
import torch

from lightx2v_xpu.errors import UserError

GB = 2**30
DRIVER_RESERVE = GB // 2
"""Held by the display and the runtime, when the driver will not say how much is free."""

PCI_DEVICES = Path("/sys/bus/pci/devices")
# The high byte of an Intel PCI device ID names the family (Linux, include/drm/intel/pciids.h).
# Older integrated graphics are left out: torch has no build for them.
DISCRETE_FAMILIES = {0x0B: "Data Center GPU Max", 0x56: "Arc A-series", 0xE2: "Arc B-series"}
INTEGRATED_FAMILIES = {0x7D: "Meteor Lake or Arrow Lake", 0x64: "Lunar Lake", 0xB0: "Panther Lake"}


def pick_device(name: str | torch.device | None = None) -> torch.device:
    """The named device, or else the best one: xpu (discrete first), then cuda, then cpu."""
    if name is None:
        name = "xpu" if torch.xpu.is_available() else "cuda" if torch.cuda.is_available() else None
    if name is None and (problem := unusable_intel_gpu()):
        raise UserError(f"{problem} To run on the CPU anyway, pass --device cpu.")
    if not re.fullmatch(r"cpu|(xpu|cuda)(:(0|[1-9]\d?))?", str(name or "cpu")):
        raise UserError(f"Unknown device {str(name)!r}. Use xpu, xpu:N, cuda, cuda:N or cpu.")
    device = torch.device(name or "cpu")
    if device.type == "cpu":
        return device

    count = torch.get_device_module(device).device_count()
    if (device.index or 0) >= count:
        advice = unusable_intel_gpu() if device.type == "xpu" else None
        raise UserError(advice or f"There is no {device}: torch {torch.__version__} sees {count} such device(s).")
    if device.index is not None:
        return device
    present = [torch.device(device.type, index) for index in range(count)]
    return max(present, key=lambda each: (not is_integrated(each), total_memory(each)))


def unusable_intel_gpu() -> str | None:
    """What to do about an Intel GPU that this torch cannot use, or None if there is no such GPU."""
    families = DISCRETE_FAMILIES | INTEGRATED_FAMILIES
    found = [families[number >> 8] for number in intel_display_ids() if number >> 8 in families]
    if not found or torch.xpu.is_available():
        return None
    if torch.version.xpu is None:
        return (
            f"An Intel GPU ({found[0]}) is present, but torch {torch.__version__} was built without support for it. "
            "Fix: `pip install --force-reinstall torch --index-url https://download.pytorch.org/whl/xpu`."
        )
    return (
        f"An Intel GPU ({found[0]}) is present, but torch cannot open it. Fix: install Intel's current graphics driver "
        "(on Linux its Level Zero and OpenCL packages too, and join the group `render`)."
    )


def intel_display_ids() -> list[int]:
    """The PCI device IDs of Intel's display adapters, as the operating system lists them."""
    ids = []
    if sys.platform == "win32":
        import winreg

        adapters = r"SYSTEM\CurrentControlSet\Control\Class\{4d36e968-e325-11ce-bfc1-08002be10318}"
        for index in range(16):
            with (
                contextlib.suppress(OSError),
                winreg.OpenKey(winreg.HKEY_LOCAL_MACHINE, rf"{adapters}\{index:04}") as key,
            ):
                ids += re.findall(r"ven_8086&dev_(\w{4})", winreg.QueryValueEx(key, "MatchingDeviceId")[0].lower())
    for alias in PCI_DEVICES.glob("*/modalias"):
        ids += re.findall(r"pci:v00008086d0000(\w{4})\w*bc03", alias.read_text())
    return [int(number, 16) for number in ids]


def is_integrated(device: torch.device) -> bool:
    """Whether `device` is a GPU whose memory is the host's."""
    if device.type != "xpu":
        return False
    properties = torch.xpu.get_device_properties(device)
    if hasattr(properties, "is_integrated_gpu"):
        return bool(properties.is_integrated_gpu)
    # Older torch does not say. Cards carry a model number ("Arc(TM) A770"), and so does Panther Lake ("B390").
    return not re.search(r"\b(A[3-7]\d\d|B[5-9]\d\d|Pro [AB]\d\d|Data Center)", properties.name)


def device_name(device: torch.device) -> str:
    return "cpu" if device.type == "cpu" else f"{device} ({torch.get_device_module(device).get_device_name(device)})"


def total_memory(device: torch.device) -> int:
    return int(torch.get_device_module(device).get_device_properties(device).total_memory)


def host_memory() -> int:
    """Bytes that the host can still give without swapping."""
    return int(psutil.virtual_memory().available)


def device_memory(device: torch.device) -> int:
    """Bytes that torch's allocator may hold on a GPU, counting those that it holds now."""
    module, total = torch.get_device_module(device), total_memory(device)
    limits = [total - DRIVER_RESERVE]
    with contextlib.suppress(RuntimeError):  # Integrated GPUs do not report it.
        limits.append(module.mem_get_info(device)[0] + module.memory_reserved(device))
    if hasattr(module, "get_per_process_memory_fraction"):
        limits.append(int(total * module.get_per_process_memory_fraction(device)))
    return min(limits)


def cap_memory(device: torch.device, limit: int) -> None:
    """Have the allocator refuse to go past `limit` bytes, where this torch can."""
    module = torch.get_device_module(device)
    if hasattr(module, "set_per_process_memory_fraction"):
        module.set_per_process_memory_fraction(min(limit / total_memory(device), 1.0), device)


def release_cache(device: torch.device) -> None:
    if device.type != "cpu":
        gc.collect()
        torch.get_device_module(device).empty_cache()
