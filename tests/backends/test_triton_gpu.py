"""Intel's Triton on machines that lack what its runtime/build.py and driver.py look for."""

from types import SimpleNamespace

import pytest
import torch

from lightx2v_xpu.backends.triton import gpu

triton = pytest.importorskip("triton")
XPU = torch.device("xpu", 0)


@pytest.fixture
def missing(monkeypatch, tmp_path):
    """What `gpu.missing` says on a system that has only these programs and headers."""

    def ask(system, files, backend="intel", **variables):
        for name in files:
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).touch()
        for name in ("CC", "CXX", "INCLUDE", "CPATH", "CPLUS_INCLUDE_PATH", "ZE_PATH", "LEVEL_ZERO_V1_SDK_PATH"):
            monkeypatch.delenv(name, raising=False)
        for name, value in {"ZE_PATH": "nowhere"}.items() if not variables else variables.items():
            monkeypatch.setenv(name, value if name == "CXX" else str(tmp_path / value))
        monkeypatch.setitem(triton.backends.backends, backend, None)
        monkeypatch.setattr(gpu, "sys", SimpleNamespace(platform=system))
        monkeypatch.setattr(gpu, "shutil", SimpleNamespace(which=lambda name: name in files))
        monkeypatch.setattr(gpu, "sysconfig", SimpleNamespace(get_path=lambda _: tmp_path / "python"))
        monkeypatch.setattr(gpu, "SYSTEM_HEADERS", [tmp_path / "usr"])
        monkeypatch.setattr(gpu, "_missing_tools", gpu._missing_tools.__wrapped__)
        return gpu.missing(XPU)

    return ask


PYTHON, SDK, DEBIAN = "python/Python.h", "sdk/include/level_zero/ze_api.h", "usr/level_zero/ze_api.h"


@pytest.mark.parametrize(
    ("system", "files", "variables", "lacks"),
    [
        ("linux", ["g++", PYTHON, DEBIAN], {}, []),
        ("linux", ["c++-20", PYTHON, SDK], {"CXX": "c++-20", "ZE_PATH": "sdk"}, []),
        ("linux", ["gcc", PYTHON, DEBIAN], {}, ["g++"]),
        ("linux", ["clang++", DEBIAN], {}, ["Python.h"]),
        ("linux", ["g++", PYTHON], {}, ["libze-dev"]),
        ("win32", ["cl", PYTHON, SDK], {"LEVEL_ZERO_V1_SDK_PATH": "sdk"}, []),
        ("win32", ["icpx", PYTHON, SDK], {"INCLUDE": "sdk/include"}, []),
        ("win32", ["g++", PYTHON, SDK], {"ZE_PATH": "sdk"}, ["Visual Studio"]),
        ("win32", [], {}, ["Visual Studio", "Level Zero SDK", "Python.h"]),
    ],
)
def test_all_that_is_lacking_is_named(missing, system, files, variables, lacks):
    reason = missing(system, files, **variables)
    assert (reason is None) == (not lacks)
    every = ("g++", "Visual Studio", "libze-dev", "Level Zero SDK", "Python.h")
    assert [name for name in every if name in (reason or "")] == lacks


@pytest.mark.skipif("intel" in triton.backends.backends, reason="this Triton is Intel's")
def test_a_triton_for_other_gpus(missing):
    assert "not Intel's" in missing("linux", ["g++", PYTHON, DEBIAN], backend="other")


def describe(monkeypatch, version, lanes, engines):
    found = SimpleNamespace(sub_group_sizes=lanes, gpu_eu_count=engines)
    monkeypatch.setattr(triton, "__version__", version)
    monkeypatch.setattr(torch.xpu, "get_device_properties", lambda _: found)
    return gpu.gpu.__wrapped__(XPU)


@pytest.mark.parametrize(
    ("version", "lanes", "family", "registers"),
    [("3.4.0", [16, 32], "xmx", "large"), ("3.6.0+git1", [16, 32], "xmx", "256"), ("3.8.0", [8, 16], "simd8", "256")],
)
def test_launch_options(monkeypatch, version, lanes, family, registers):
    found = describe(monkeypatch, version, lanes, 64)
    assert (found.family, found.options) == (family, {"grf_mode": registers})


def test_a_small_gpu_without_xmx_is_not_reset(monkeypatch):
    engines, hertz, watchdog_seconds = 32, 1.8e9, 2  # Arrow Lake's smallest
    peak = engines * 8 * 2 * hertz
    assert describe(monkeypatch, "3.8.0", [8, 16, 32], engines).launch_flops < peak / 20 * watchdog_seconds
