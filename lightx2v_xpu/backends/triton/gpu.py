"""Whether Triton runs on a device, and what kind of GPU that is."""

import os
import shutil
import sys
import sysconfig
from functools import cache
from importlib.util import find_spec
from pathlib import Path
from typing import Literal, NamedTuple

import torch
from packaging.version import Version

# Desktop drivers reset a GPU whose kernel runs for about two seconds. These are for each multiprocessor, or each of
# Intel's vector engines. Without XMX, such an engine peaks at 16 operations a cycle, and we allow for a twentieth.
LAUNCH_FLOPS = {"cuda": 5e11, "xmx": 6e9, "simd8": 5e8, "interpreter": 1e12}
SYSTEM_HEADERS = ("/usr/include", "/usr/local/include")


class Gpu(NamedTuple):
    family: Literal["xmx", "simd8", "hopper", "interpreter", "other", "too old"]
    """Intel's Triton leaves the matrix engines of the 8-lane GPUs, "simd8", unused."""
    launch_flops: float
    options: dict[str, str]


@cache
def gpu(device: torch.device) -> Gpu:
    import triton

    if device.type == "cpu":
        return Gpu("interpreter", LAUNCH_FLOPS["interpreter"], {})
    found = torch.get_device_module(device).get_device_properties(device)
    if device.type == "cuda":
        flops = LAUNCH_FLOPS["cuda"] * found.multi_processor_count
        if found.major == 9 and not torch.version.hip:
            return Gpu("hopper", flops, {})
        return Gpu("other" if found.major >= 8 else "too old", flops, {})
    options = {"grf_mode": "256" if Version(triton.__version__).release >= (3, 6) else "large"}
    if min(found.sub_group_sizes) >= 16:
        return Gpu("xmx", LAUNCH_FLOPS["xmx"] * found.gpu_eu_count, options)
    return Gpu("simd8", LAUNCH_FLOPS["simd8"] * found.gpu_eu_count, options)


def missing(device: torch.device) -> str | None:
    """Why neither Triton nor, on a GPU, `torch.compile` can work, and what to install. It compiles nothing."""
    if find_spec("triton") is None:
        return "Triton is not installed; it comes with torch's XPU and CUDA builds"
    if device.type == "cpu":
        from triton import knobs

        return None if knobs.runtime.interpret else "Triton needs a GPU"
    if device.type not in ("xpu", "cuda"):
        return f"Triton does not run on {device.type}"
    if device.type == "cuda" and gpu(device).family == "too old":
        return "Triton needs compute capability 8.0 or higher"
    return _missing_tools(device.type)


@cache
def _missing_tools(device_type: str) -> str | None:
    """Triton builds a launcher at first use. This looks where its runtime/build.py and Intel's driver.py do."""
    from triton import knobs
    from triton.backends import backends

    if device_type == "xpu" and "intel" not in backends:
        return "this Triton is not Intel's: uninstall `triton`, then reinstall torch's XPU build"
    windows = sys.platform == "win32"
    if knobs.build.impl or (windows and device_type == "cuda"):  # That build of Triton brings a compiler.
        return None
    if device_type == "cuda":
        needs = {"a C compiler (gcc)": _program(os.getenv("CC"), "gcc", "clang")}
    elif windows:
        needs = {
            "Visual Studio's C++ compiler on the PATH": _program(os.getenv("CXX"), "icpx", "cl"),
            "the Level Zero SDK (set LEVEL_ZERO_V1_SDK_PATH)": _header("level_zero/ze_api.h", _level_zero_headers()),
        }
    else:
        needs = {
            "a C++ compiler (g++)": _program(os.getenv("CXX"), "icpx", "clang++", "g++"),
            "Level Zero's headers (libze-dev)": _header("level_zero/ze_api.h", _level_zero_headers(), *SYSTEM_HEADERS),
        }
    needs["Python's headers (Python.h)"] = _header("Python.h", sysconfig.get_path("include"))
    lacking = [name for name, present in needs.items() if not present]
    return f"Triton needs {' and '.join(lacking)}" if lacking else None


def _program(*names: str | None) -> bool:
    return any(name and shutil.which(name) for name in names)


def _header(name: str, *folders: str | Path) -> bool:
    variables = ("INCLUDE", "CPATH", "CPLUS_INCLUDE_PATH")  # The compilers read these themselves.
    listed = (folder for variable in variables for folder in os.getenv(variable, "").split(os.pathsep) if folder)
    return any(Path(folder, name).is_file() for folder in (*folders, *listed))


def _level_zero_headers() -> Path:
    return Path(os.getenv("LEVEL_ZERO_V1_SDK_PATH") or os.getenv("ZE_PATH") or "/usr/local", "include")
