"""Failures in the words of their sources."""

import subprocess

import pytest
import torch

from lightx2v_xpu.errors import UserError, explain, is_circumstantial, is_device_lost, is_out_of_memory

FULL = [
    torch.OutOfMemoryError("XPU out of memory. Tried to allocate 4.00 GiB."),
    RuntimeError("level_zero backend failed with error: 39 (UR_RESULT_ERROR_OUT_OF_DEVICE_MEMORY)"),
    RuntimeError("level_zero backend failed with error: 38 (UR_RESULT_ERROR_OUT_OF_HOST_MEMORY)"),
    RuntimeError("Failed to allocate 2.00 GiB of pinned host memory."),
    RuntimeError("Current platform can NOT allocate memory block with size larger than 4GB!"),
    RuntimeError("DefaultCPUAllocator: can't allocate memory: you tried to allocate 8 bytes."),
    RuntimeError("DefaultCPUAllocator: not enough memory: you tried to allocate 8 bytes."),
    RuntimeError("cuDNN error: CUDNN_STATUS_ALLOC_FAILED"),
    RuntimeError("std::bad_alloc"),
    MemoryError(),
]
LOST = [
    RuntimeError("level_zero backend failed with error: 20 (UR_RESULT_ERROR_DEVICE_LOST)"),
    RuntimeError("level_zero backend failed with error: 40 (UR_RESULT_ERROR_OUT_OF_RESOURCES)"),
    RuntimeError("level_zero backend failed with error: 2147483646 (UR_RESULT_ERROR_UNKNOWN)"),
    RuntimeError("Triton Error [ZE]: ZE_RESULT_ERROR_DEVICE_LOST, perhaps out of memory"),
]
BUGS = [RuntimeError("out of resource: shared memory, Required: 200000"), ValueError("sizes differ")]


@pytest.mark.parametrize("error", [*FULL, *LOST, *BUGS], ids=str)
def test_a_full_memory_is_told_from_a_lost_device(error):
    assert (is_out_of_memory(error), is_device_lost(error)) == (error in FULL, error in LOST)
    assert is_circumstantial(error) == (error in FULL)


def test_what_gets_one_line():
    assert explain(UserError("No such file.")) == "No such file."
    for error in LOST:
        (line,) = explain(error).splitlines()
        assert "--max-memory" in line
    assert explain(BUGS[1]) is None


@pytest.mark.parametrize("error", [OSError(28, "full"), ImportError("libze"), subprocess.TimeoutExpired("cl", 9)])
def test_the_machines_faults_pass(error):
    assert is_circumstantial(error)


@pytest.mark.parametrize(("module", "passes"), [("triton.runtime.build", True), ("triton.compiler.compiler", False)])
def test_so_does_a_launcher_that_did_not_build(module, passes):
    with pytest.raises(RuntimeError) as caught:
        exec("raise RuntimeError('fatal error C1083')", {"__name__": module})
    wrapped = RuntimeError("the launch failed")
    wrapped.__cause__ = caught.value
    assert is_circumstantial(caught.value) == is_circumstantial(wrapped) == passes
