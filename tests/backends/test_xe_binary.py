"""The shipped SPIR-V, and the way to a GPU, with Intel's OpenCL runtime for CPUs standing in for the GPU."""

import shutil
import subprocess
from functools import cache
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from lightx2v_xpu.backends.contract import Call
from lightx2v_xpu.backends.xe import XeBackend, gpu, twin
from lightx2v_xpu.backends.xe.launcher import Launcher
from lightx2v_xpu.backends.xe.variants import SIMD8_PAIRED, SOURCES, VARIANTS, Variant
from tests.backends.targets import assert_accurate
from tools.xe import linked, spirv

pytestmark = pytest.mark.skipif(bool(spirv.missing()), reason=str(spirv.missing()))
needs_twin = pytest.mark.skipif(bool(twin.missing()), reason=str(twin.missing()))


def test_the_committed_spirv_is_what_its_source_gives():
    assert set(SOURCES.glob("spirv/*")) == {variant.spirv for variant in VARIANTS}
    stale = [variant.name for variant in VARIANTS if variant.spirv.read_bytes() != spirv.build(variant)]
    assert not stale, "run `make xe-spirv`"


@pytest.mark.skipif(not shutil.which("spirv-val"), reason="needs spirv-tools")
def test_the_spirv_is_valid():
    for variant in VARIANTS:
        if variant.dtype == torch.float16:  # Debian 12's validator does not know the bfloat16 instructions
            subprocess.run(["spirv-val", variant.spirv], check=True)


@needs_twin
@pytest.mark.parametrize("name", ["simd16-bf16-128", "simd8-fp16-64-int8", "simd8-paired-bf16-128"])
def test_the_shipped_binary_passes_when_linked(name):
    """One of each build. `python -m tools.xe.linked` tries them all."""
    variant = linked.BY_NAME[name]
    assert linked.fault(linked.LinkedBackend(variant.family), variant) is None


class Operations(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.names = set()

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        if not operation.is_view:
            self.names.add(operation.__name__)
        return operation(*args, **kwargs or {})


@needs_twin
def test_a_warm_call_joins_the_current_stream_and_does_not_wait(tmp_path, monkeypatch):
    host, device = twin.Twin(), torch.device("xpu", 1)
    first, second = host.queue(), host.launcher.create("twin_queue")
    current = {device: first}
    monkeypatch.setattr(torch.xpu, "current_stream", lambda device: SimpleNamespace(sycl_queue=current[device].value))
    monkeypatch.setattr(torch.xpu, "get_device_properties", lambda device: SimpleNamespace(gpu_eu_count=1))
    monkeypatch.setattr("lightx2v_xpu.backends.xe.engine.FLOP_PER_VECTOR_ENGINE", 1)  # many launches
    monkeypatch.setattr(gpu, "DRIVER_OPTIONS", "")
    (module := tmp_path / "linked.spv").write_bytes(linked.link(Variant(SIMD8_PAIRED, torch.float16, False, 64)))
    monkeypatch.setattr(Variant, "spirv", module)
    backend = XeBackend(SIMD8_PAIRED)
    backend.engine = cache(lambda _: gpu.Gpu(device))
    gate = Launcher(str(Path(__file__).with_name("gate.cpp")))

    q, k, v = torch.randn(3, 1, 150, 2, 64).half()
    cold = backend.run(Call(q, k, v, 0.125))
    host.launcher.call("twin_wait", first)
    assert_accurate(*cold, q, k, v)

    current[device] = second
    gate.call("close_gate", second)
    with Operations() as operations, mock.patch.object(Launcher, "build", side_effect=AssertionError):
        out, lse = backend.run(Call(q, k, v, 0.125))
    host.launcher.call("twin_wait", first)
    v.neg_()  # A kernel that has run by now, because the call waited or used another stream, has missed this.
    gate.call("open_gate")
    host.launcher.call("twin_wait", second)
    assert_accurate(out, lse, q, k, v)
    assert operations.names == {"new_empty.default"}
