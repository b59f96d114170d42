import copy

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from lightx2v_xpu.linear import plain
from lightx2v_xpu.placement import cpu_layers

DTYPES = st.sampled_from([torch.float32, torch.bfloat16, torch.float16])


@pytest.fixture(autouse=True)
def cpu_without_bf16(monkeypatch):
    monkeypatch.setattr(plain, "EMULATED", (torch.float16, torch.bfloat16))


def check(layer, x):
    """The tuned layer, and a copy of it, are within one rounding of the exact result."""
    exact = copy.deepcopy(layer).double()(x.double())
    cpu_layers.tune(layer)
    twin = copy.deepcopy(layer)
    layer.weight.data.zero_()
    out = twin(x)
    assert out.dtype == x.dtype
    torch.testing.assert_close(out.double(), exact, rtol=torch.finfo(x.dtype).eps, atol=1e-5)


@given(DTYPES, st.booleans())
def test_a_linear_layer_keeps_its_result(dtype, bias):
    check(nn.Linear(96, 8, bias, dtype=dtype), torch.randn(2, 5, 96, dtype=dtype))


@given(DTYPES, st.sampled_from([2, 3]), st.data())
def test_a_convolution_keeps_its_result(dtype, axes, data):
    sizes = {name: data.draw(st.tuples(*[st.integers(1, 3)] * axes)) for name in ("kernel_size", "stride", "padding")}
    options = {"dilation": [1, 2], "groups": [1, 2], "bias": [True, False]}
    options = {name: data.draw(st.sampled_from(values)) for name, values in options.items()}
    layer = getattr(nn, f"Conv{axes}d")(4, 6, **sizes, **options, dtype=dtype)
    check(layer, torch.randn(1, *[7] * axes, 4, dtype=dtype).movedim(-1, 1))


@pytest.mark.parametrize("padding", [{"padding": 1, "padding_mode": "replicate"}, {"padding": "same"}])
def test_other_paddings_keep_their_meaning(padding):
    check(nn.Conv3d(4, 6, 3, **padding), torch.randn(1, 4, 5, 5, 5))
