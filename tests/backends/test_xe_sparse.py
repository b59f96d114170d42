"""The xe kernels of the sparse passes, against their PyTorch references on the same inputs."""

from unittest import mock

import pytest
import torch

from lightx2v_xpu.attention.sparse import stages
from lightx2v_xpu.attention.sparse.check import RELATIVE_ERROR, Variant, distance, shadow
from lightx2v_xpu.backends.xe.sparse import XePasses
from tests.backends.targets import xe_kernels

OURS = ("pack", "score_blocks", "unpack")


@pytest.fixture(params=list(xe_kernels(XePasses)), ids=lambda each: each[0])
def errors(request):
    _, kernel, device, _ = request.param
    if reason := kernel.missing(device):
        pytest.skip(reason)

    def measure(*variant, **options):
        found = shadow(kernel, Variant(*variant), device, **options)
        return {name: distance(*pair) for name, *pair in found if name.startswith(OURS)}

    return measure


@pytest.mark.parametrize(
    ("dtype", "dim", "int8", "keys"),
    [
        (torch.bfloat16, 128, True, 700),
        (torch.bfloat16, 72, True, 1100),
        (torch.bfloat16, 256, True, 300),
        (torch.bfloat16, 160, False, 700),
        (torch.float16, 96, True, 640),
        (torch.float16, 40, False, 700),
    ],
)
def test_each_result_is_the_references(errors, dtype, dim, int8, keys):
    """With means in fp32, only a near tie may round the other way."""
    with mock.patch.object(stages, "pooled_dtype", return_value=torch.float32):
        found = errors(dtype, dim, int8, keys=keys)
    assert len(found) == 14 + 2 * int8
    assert {name: error for name, error in found.items() if not error < 5e-4} == {}


def test_means_in_bf16_as_on_a_gpu(errors):
    with mock.patch.object(stages, "pooled_dtype", return_value=torch.bfloat16):
        assert max(errors(torch.bfloat16, 128, True).values()) <= RELATIVE_ERROR
