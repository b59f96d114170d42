"""What the shared suite cannot reach on Triton's interpreter, which runs only fp16 and the processor's tiling."""

from unittest import mock

import pytest
import torch

from lightx2v_xpu import backends
from lightx2v_xpu.backends import triton
from lightx2v_xpu.backends.contract import Call
from tests.backends import test_kernels as suite
from tests.backends.targets import CPU, GPU, Target


@pytest.fixture
def target():
    found = Target(backends.get("triton"), GPU or CPU, torch.float16)
    if reason := found.backend.missing(found.device):
        pytest.skip(reason)
    return found


@pytest.fixture
def fixed_shift():
    with mock.patch.object(triton, "FIXED_SHIFT_DTYPES", (torch.float16,)):
        yield


@pytest.mark.parametrize("case", suite.HARD_SCORES)
def test_the_fixed_shift_is_redone_when_it_fails(target, fixed_shift, case):
    suite.test_hard_scores(target, case)


def test_the_fixed_shift_under_block_lists_and_int8(target, fixed_shift):
    suite.test_block_lists(target, 64)
    suite.test_int8_queries_and_keys(target, 128, listed=True)


@pytest.mark.parametrize(("rows", "keys"), [(64, 32), (128, 32), (256, 32), (64, 128)])
def test_the_tilings_of_other_devices(target, rows, keys):
    with mock.patch.object(triton, "tiling", return_value=triton.Tiling(rows, keys, 8, 2)):
        target.check(*target.qkv(300, 290, heads=1))
        target.check(*target.qkv(300, 290, heads=1), causal=True)
        if rows <= 128 and keys <= 64:
            suite.test_block_lists(target, 64)


def test_a_long_call_is_split_into_launches(target):
    from lightx2v_xpu.backends.triton_kernel import attention

    call = Call(*target.qkv(300, 130, batch=2), scale=0.1)
    whole = target.backend.run(call)
    with (
        mock.patch.object(triton, "gpu", return_value=triton.gpu(target.device)._replace(launch_flops=2e7)),
        mock.patch.object(attention, "run", wraps=attention.run) as launches,
        target.installed(),
    ):
        split = target.backend.run(call)
    assert launches.call_count > 2
    assert torch.equal(split.out, whole.out)
    assert torch.equal(split.lse, whole.lse)


@pytest.mark.parametrize(
    ("version", "lanes", "family", "registers"),
    [("3.4.0", [16, 32], "xmx", "large"), ("3.6.0+git1", [16, 32], "xmx", "256"), ("3.8.0", [8, 16], "other", "256")],
)
def test_intel_launch_options(target, version, lanes, family, registers):
    with (
        mock.patch("triton.__version__", version),
        mock.patch.object(torch.xpu, "get_device_properties", return_value=mock.Mock(sub_group_sizes=lanes)),
    ):
        found = triton.gpu.__wrapped__(torch.device("xpu", 0))
    assert (found.family, found.options) == (family, {"grf_mode": registers})
