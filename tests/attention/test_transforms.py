"""Under PyTorch's transforms and lazy views, `sdp` gives what PyTorch does, or raises."""

import pytest
import torch
from torch.autograd import forward_ad
from torch.fx.experimental.proxy_tensor import make_fx

from lightx2v_xpu import paged_sdp, sdp


@pytest.fixture
def qkv():
    return torch.randn(3, 1, 128, 2, 16).bfloat16()


def plain(q, k, v):
    return (
        torch.einsum("bqhd,bkhd->bhqk", q.float(), k.float()).div(4).softmax(-1) @ v.float().transpose(1, 2)
    ).transpose(1, 2)


@pytest.mark.parametrize("which", range(3))
def test_a_tangent_is_carried_or_refused(qkv, which):
    with forward_ad.dual_level():
        inputs = list(qkv)
        inputs[which] = forward_ad.make_dual(qkv[which].clone(), torch.randn_like(qkv[which]))
        with pytest.raises(RuntimeError, match="forward-mode"):
            sdp(*inputs, backend="cpu")
        with pytest.raises(ValueError, match="transforms"):
            paged_sdp(*inputs, torch.tensor([[0]]), torch.tensor([128]))
        with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH):
            found, wanted = (forward_ad.unpack_dual(f(*inputs)).tangent for f in (sdp, plain))
    assert (found - wanted).norm() < 0.02 * wanted.norm()


@pytest.mark.filterwarnings("ignore:There is a performance drop")
def test_vmap_and_grad(qkv):
    q, k, v = qkv
    queries = torch.stack((q, 2 * q))
    wanted = torch.stack([plain(x, k, v) for x in queries])
    assert (torch.vmap(lambda x: sdp(x, k, v, tolerance=0.1))(queries) - wanted).norm() < 0.01 * wanted.norm()
    found, wanted = (torch.func.grad(lambda x, f=f: f(x, k, v).float().square().sum())(q).float() for f in (sdp, plain))
    assert (found - wanted).norm() < 0.03 * wanted.norm()


@pytest.mark.parametrize("which", range(4))
def test_a_lazily_negated_view_counts_as_its_values(qkv, which):
    inputs = [*qkv, torch.randn(128).bfloat16()]
    wanted = sdp(*inputs[:3], mask=inputs[3], backend="cpu")
    inputs[which] = (-inputs[which])._neg_view()
    assert torch.equal(sdp(*inputs[:3], mask=inputs[3], backend="cpu"), wanted)


def test_a_trace_of_real_tensors_records_the_call(qkv):
    traced = make_fx(lambda q, k, v: sdp(q, k, v, backend="cpu"))(*qkv)
    assert torch.equal(traced(*qkv.flip(0)), sdp(*qkv.flip(0), backend="cpu"))
