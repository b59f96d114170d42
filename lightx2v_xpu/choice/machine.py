"""What identifies a device and the software that drives it."""

import platform
from contextlib import suppress
from importlib import metadata
from pathlib import Path

import torch

from lightx2v_xpu import __version__

# Triton's builds for each vendor share one import name.
TRITON_DISTRIBUTIONS = ("triton", "triton-xpu", "pytorch-triton-xpu", "triton-rocm", "pytorch-triton-rocm")


def installed(*distributions: str) -> dict[str, str]:
    """The versions of those that are installed, without importing them."""
    found = {}
    for name in distributions:
        with suppress(metadata.PackageNotFoundError):
            found[name] = metadata.version(name)
    return found


def versions() -> dict[str, str]:
    return {"lightx2v-xpu": __version__, "torch": str(torch.__version__), **installed(*TRITON_DISTRIBUTIONS)}


def workers(device: torch.device) -> int:
    """How many threads, Xe cores or multiprocessors share a call."""
    if device.type == "cpu":
        return torch.get_num_threads()
    properties = torch.get_device_module(device).get_device_properties(device)
    return max(int(properties.gpu_subslice_count if device.type == "xpu" else properties.multi_processor_count), 1)


def hardware(device: torch.device) -> dict[str, str | int]:
    if device.type == "cpu":
        return {"name": _processor(), "instructions": torch.backends.cpu.get_cpu_capability()}
    if device.type not in ("xpu", "cuda"):
        return {"name": device.type}
    properties = torch.get_device_module(device).get_device_properties(device)
    facts: dict[str, str | int] = {"name": properties.name, "memory_mb": properties.total_memory >> 20}
    facts["cores"] = workers(device)  # Many Intel GPUs share a name such as "Intel(R) Graphics".
    if device.type == "xpu":
        return facts | {"driver": properties.driver_version}
    runtime = f"ROCm {torch.version.hip}" if torch.version.hip else f"CUDA {torch.version.cuda}"
    kernel_module = _first_line(Path("/proc/driver/nvidia/version"), "NVRM")
    return facts | {"driver": f"{runtime} {kernel_module}".strip()}


def _processor() -> str:
    return _first_line(Path("/proc/cpuinfo"), "model name") or platform.processor() or platform.machine()


def _first_line(path: Path, label: str) -> str:
    """The value on the first `label: value` line of a Linux status file; empty elsewhere."""
    with suppress(OSError), path.open() as lines:
        return next((" ".join(line.partition(":")[2].split()) for line in lines if line.startswith(label)), "")
    return ""
