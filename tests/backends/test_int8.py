"""The suite that every int8 product passes. A new kernel joins it in `kernels`."""

from typing import NamedTuple
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st

from lightx2v_xpu.backends import int8
from lightx2v_xpu.backends.cpu_int8 import CpuInt8
from lightx2v_xpu.backends.int8 import Int8Backend, Rounded
from lightx2v_xpu.backends.triton.int8 import TritonInt8
from lightx2v_xpu.backends.xe import XeLinear
from tests.backends.targets import xe_kernels

CPU = torch.device("cpu")
GPU = torch.accelerator.current_accelerator(check_available=True)
HALF, BOTH, ALL = [torch.float16], [torch.float16, torch.bfloat16], [torch.float16, torch.bfloat16, torch.float32]


class AnyCpu(CpuInt8):
    """torch's product is slow without the instructions, but right."""

    def missing(self, device):
        return None


def kernels():
    """(label, back end, device, dtypes)"""
    yield "reference", int8.Reference(), CPU, ALL
    yield "cpu", AnyCpu(), CPU, ALL
    yield "triton", TritonInt8(), GPU or CPU, BOTH if GPU else HALF  # Triton's interpreter gets bf16 wrong
    yield from xe_kernels(XeLinear)


class Target(NamedTuple):
    backend: Int8Backend
    device: torch.device
    dtype: torch.dtype

    def randn(self, *shape):
        return torch.randn(shape).to(self.device, self.dtype)

    def operand(self, rows, channels):
        values = torch.randint(-128, 128, (rows, channels), dtype=torch.int8)
        return Rounded(values.to(self.device), ((torch.rand(rows) + 0.5) / 74 / channels**0.25).to(self.device))

    def check_round(self, x, peak=127.0):
        values, scales = (each.cpu() for each in self.backend.round(x, peak))
        assert (values.shape, values.dtype) == (x.shape, torch.int8)
        assert (scales.shape, scales.dtype) == (x.shape[:1], torch.float32)
        assert values.is_contiguous()
        turned = int8.rotate(x.cpu().double(), int8.group_size(x.shape[1]))
        torch.testing.assert_close(scales.double(), turned.abs().amax(1) / peak, rtol=1e-5, atol=0)
        assert (values - turned / scales[:, None]).abs().max() <= 0.501

    def check_multiply(self, x, w, bias=None, gelu=False):
        out = self.backend.multiply(x, w, bias, gelu, self.dtype)
        assert (out.dtype, out.device, out.is_contiguous()) == (self.dtype, x.values.device, True)
        real = [values.cpu().double() * scales.cpu()[:, None] for values, scales in (x, w)]
        exact = F.linear(*real, None if bias is None else bias.cpu().double())
        exact = F.gelu(exact, approximate="tanh") if gelu else exact
        # One rounding to the dtype; GELU may use the hardware's fast exponential.
        rtol = torch.finfo(self.dtype).eps / 2 + 1e-5
        torch.testing.assert_close(out.cpu().double(), exact, rtol=rtol, atol=1e-5)


def targets():
    for label, backend, device, dtypes in kernels():
        reason = backend.missing(device)
        marks = [pytest.mark.skip(reason=reason)] if reason else []
        yield from (pytest.param(Target(backend, device, d), id=f"{label}-{str(d)[6:]}", marks=marks) for d in dtypes)


@pytest.fixture(params=list(targets()))
def target(request):
    """Fresh memory is full of NaN, or of a value that rounding never gives."""
    new_empty = torch.Tensor.new_empty

    def poisoned(*args, **kwargs):
        x = new_empty(*args, **kwargs)
        return x.fill_(torch.nan if x.is_floating_point() else -128 if x.dtype == torch.int8 else 0)

    with mock.patch.object(torch.Tensor, "new_empty", poisoned):
        yield request.param


def test_the_rotation_is_that_of_comfyui_s_files():
    step = torch.tensor([[1.0, 1, 1, -1], [1, 1, -1, 1], [1, -1, 1, 1], [-1, 1, 1, 1]])
    assert torch.equal(int8.hadamard(256, torch.float32, CPU), step.kron(step).kron(step).kron(step) / 16)


@pytest.mark.parametrize("shape", [(1, 64), (37, 192), (19, 256), (21, 1536), (5, 1920), (3, 8960), (2, 13824)])
def test_rounding(target, shape):
    target.check_round(target.randn(*shape))


def test_rounding_to_a_lower_peak(target):
    target.check_round(target.randn(9, 256), 122.1)


def test_rounding_rows_of_any_size(target):
    """The largest would overflow fp16 once rotated."""
    sizes = [1e-4, 1.0, 1.4e4] if target.dtype == torch.float16 else [1e-20, 1.0, 1e20]
    x = int8.rotate(torch.eye(256)[:3] * 60 + torch.randn(3, 256) / 4, 256) * torch.tensor(sizes)[:, None]
    target.check_round(x.clamp(max=torch.finfo(target.dtype).max).to(target.device, target.dtype))


def test_rounding_views(target):
    buffer = torch.full((12, 300), torch.nan, dtype=target.dtype, device=target.device)
    target.check_round(buffer[1:11:2, 3:259].copy_(target.randn(5, 256)))
    target.check_round(target.randn(256, 7).T)
    target.check_round(target.randn(1, 256).expand(6, 256))
    target.check_round(target.randn(40, 256)[::8])


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_zeros_stay_zeros_and_a_bad_row_spoils_itself_alone(target):
    x = target.randn(5, 256)
    x[0], x[1, 7], x[2, 200] = 0, torch.nan, torch.inf
    rounded = target.backend.round(x)
    assert not rounded.values[0].any()
    assert rounded.scales.isfinite().tolist() == [True, False, False, True, True]
    for gelu in (False, True):
        out = target.backend.multiply(rounded, target.operand(16, 256), None, gelu, target.dtype)
        assert out.isfinite().all(1).tolist() == [True, False, False, True, True]
        assert not out[0].any()


@pytest.mark.parametrize(("bias", "gelu"), [(False, False), (True, False), (True, True)])
@pytest.mark.parametrize(("m", "n", "k"), [(1, 16, 64), (131, 272, 192), (300, 128, 512)])
def test_product(target, m, n, k, bias, gelu):
    target.check_multiply(target.operand(m, k), target.operand(n, k), target.randn(n) if bias else None, gelu)


@settings(max_examples=6)
@given(m=st.integers(1, 530), n=st.integers(1, 34), k=st.integers(1, 5))
def test_product_of_any_shape(target, m, n, k):
    target.check_multiply(target.operand(m, 64 * k), target.operand(16 * n, 64 * k), target.randn(16 * n))


def test_sums_neither_saturate_nor_overflow(target):
    x, w = target.operand(2, 13824), target.operand(16, 13824)
    x.values[0], x.values[1], w.values[:] = 127, -128, -128
    target.check_multiply(x, w)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_gelu_of_large_values(target):
    bias = torch.tensor([-6e4, -300, -20, -6, 6, 20, 300, 6e4] * 2).to(target.device, target.dtype)
    target.check_multiply(target.operand(3, 64), target.operand(16, 64), bias, gelu=True)


def test_both_passes_make_a_linear_layer_despite_outliers_and_repeat_their_bits(target):
    x, w = target.randn(70, 512), target.randn(48, 512) / 16
    x[:, 5] *= 100
    first, second = (
        target.backend.multiply(target.backend.round(x), target.backend.round(w), None, False, target.dtype).cpu()
        for _ in range(2)
    )
    exact = x.cpu().double() @ w.cpu().double().T
    assert (first - exact).norm() / exact.norm() < 0.012
    assert torch.equal(first, second)
