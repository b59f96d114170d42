"""Every kernel variant that can run on this machine, and the one measure of accuracy that all must meet."""

from contextlib import contextmanager
from typing import NamedTuple
from unittest import mock

import pytest
import torch
import torch.nn.functional as F

from lightx2v_xpu import backends, sdp
from lightx2v_xpu.backends import cpu, xe
from lightx2v_xpu.backends.contract import DTYPES, Backend

CPU = torch.device("cpu")
GPU = torch.accelerator.current_accelerator(check_available=True)


class Target(NamedTuple):
    backend: Backend
    device: torch.device
    dtype: torch.dtype

    @contextmanager
    def installed(self):
        """Make this variant the one that its name stands for, with fresh memory full of NaN."""
        get, new_empty = backends.get, torch.Tensor.new_empty

        def poisoned(*args, **kwargs):
            x = new_empty(*args, **kwargs)
            return x.fill_(torch.nan) if x.is_floating_point() else x

        with (
            mock.patch.object(backends, "get", lambda name: self.backend if name == self.backend.name else get(name)),
            mock.patch.object(torch.Tensor, "new_empty", poisoned),
        ):
            yield

    def sdp(self, q, k, v, **options):
        with self.installed():
            return sdp(q, k, v, backend=self.backend.name, **options)

    def randn(self, *shape):
        return torch.randn(shape).to(self.device, self.dtype)

    def qkv(self, queries, keys, *, batch=1, heads=2, kv_heads=None, dim=64):
        kv_shape = (batch, keys, kv_heads or heads, dim)
        return self.randn(batch, queries, heads, dim), self.randn(*kv_shape), self.randn(*kv_shape)

    def check(self, q, k, v, **options):
        """Run a call, hold it to the accuracy rule, and return its output."""
        out, lse = self.sdp(q, k, v, return_lse=True, **options)
        assert_accurate(out, lse, q, k, v, **options)
        if self.backend.name == "torch":  # without the log-sum-exp it takes another path
            assert_accurate(self.sdp(q, k, v, **options), None, q, k, v, **options)
        return out


def _variants():
    yield from ((f"cpu-{isa}", cpu.CpuBackend(isa), CPU) for isa in cpu.ISAS)
    yield from ((f"xe-{family.name}-twin", xe.XeBackend(family), CPU) for family in xe.FAMILIES)
    for name in ("xe", "triton", "torch") if GPU else ("triton", "torch"):
        yield f"{name}-{(GPU or CPU).type}", backends.get(name), GPU or CPU


def xe_kernels(launcher):
    """(label, kernel, device, dtypes) of an xe launcher's twins, and of the GPU if it is Intel's."""
    yield from ((f"xe-{family.name}-twin", launcher(family), CPU, DTYPES) for family in xe.FAMILIES)
    if GPU and GPU.type == "xpu":
        yield "xe-xpu", launcher(), GPU, DTYPES


def all_targets():
    for label, backend, device in _variants():
        for dtype in DTYPES:
            reason = backend.missing(device)
            if backend.name == "triton" and device == CPU and dtype == torch.bfloat16:
                continue  # Triton's interpreter gets bf16 wrong
            marks = [pytest.mark.skip(reason=reason)] if reason else []
            yield pytest.param(Target(backend, device, dtype), id=f"{label}-{str(dtype)[6:]}", marks=marks)


def relative_error(x, exact):
    return ((x.cpu().double() - exact).norm() / exact.norm().clamp(min=1e-300)).item()


def one_mask(q, k, mask, causal):
    """The mask and the causal rule as one additive float64 mask."""
    bias = torch.zeros(q.shape[0], q.shape[2], q.shape[1], k.shape[1], dtype=torch.float64)
    if mask is not None:
        bias = bias.masked_fill(~mask.cpu(), -torch.inf) if mask.dtype == torch.bool else bias + mask.cpu()
    return bias.masked_fill(~torch.ones_like(bias, dtype=torch.bool).tril(), -torch.inf) if causal else bias


def assert_accurate(out, lse, q, k, v, mask=None, causal=False, scale=None):
    """Against float64: at most twice the error of PyTorch's SDPA in the same dtype, plus half an epsilon."""
    assert (out.shape, out.dtype, out.device) == (q.shape, q.dtype, q.device)
    bias = one_mask(q, k, mask, causal)
    scale = q.shape[3] ** -0.5 if scale is None else scale
    q, k, v = (x.cpu().repeat_interleave(q.shape[2] // x.shape[2], dim=2).transpose(1, 2) for x in (q, k, v))
    scores = q.double() @ k.double().mT * scale + bias
    exact = (scores.softmax(-1).nan_to_num(0) @ v.double()).transpose(1, 2)
    stock = F.scaled_dot_product_attention(q, k, v, bias.float(), scale=scale).transpose(1, 2)
    assert relative_error(out, exact) <= 2 * relative_error(stock, exact) + torch.finfo(q.dtype).eps / 2
    if lse is not None:
        assert lse.dtype == torch.float32
        # A kernel may sum its weights after rounding them.
        exact_lse = scores.logsumexp(-1).transpose(1, 2)
        torch.testing.assert_close(lse.cpu().double(), exact_lse, atol=torch.finfo(q.dtype).eps, rtol=1e-5)
