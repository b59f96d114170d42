"""The shipped SPIR-V: on Intel's OpenCL runtime for CPUs, and on its GPU driver."""

import shutil
import subprocess

import pytest

from lightx2v_xpu.backends.xe import twin
from lightx2v_xpu.backends.xe.modules import MODULES, SOURCES
from tools.xe import BY_NAME, linked, simulate, spirv

needs_clang = pytest.mark.skipif(bool(spirv.missing()), reason=str(spirv.missing()))


@needs_clang
def test_the_committed_spirv_is_what_its_source_gives():
    assert set(SOURCES.glob("spirv/*")) == {module.spirv for module in MODULES}
    stale = [module.name for module in MODULES if module.spirv.read_bytes() != spirv.build(module)]
    assert not stale, "run `make xe-spirv`"


@pytest.mark.skipif(not shutil.which("spirv-val"), reason="needs spirv-tools")
def test_the_spirv_is_valid():
    for module in MODULES:
        if b"SPV_INTEL_bfloat16" not in module.spirv.read_bytes():  # which Debian 12's validator does not know
            subprocess.run(["spirv-val", module.spirv], check=True)


@needs_clang
@pytest.mark.skipif(bool(twin.missing()), reason=str(twin.missing()))
@pytest.mark.parametrize(
    "name",
    [
        "attention-simd16-bf16-128",
        "attention-simd8-fp16-64-int8",
        "attention-simd8-paired-bf16-128",
        "product-simd16-fp16",
        "product-simd8-paired-bf16",
        "unpack-simd8-bf16",
    ],
)
def test_the_shipped_binary_passes_when_linked(name):
    """The last three take in the other passes of their operations. `make xe-linked` tries every module."""
    assert linked.fault(BY_NAME[name]) is None


@pytest.mark.skipif(bool(simulate.missing()), reason=str(simulate.missing()))
@pytest.mark.parametrize("gpu", ["bmg-g21", "dg2", "arl-h"])
def test_the_real_driver_builds_and_enqueues_it_with_no_compiler(gpu):
    """One GPU for each build, and for each way in which SYCL drives a queue. `make xe-simulate` tries all."""
    assert simulate.passes(gpu, ["*-bf16-128", "*-bf16"])
