import copy
import pickle

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from lightx2v_xpu.linear import Stored, adopt, dequantise, plain, quantise
from tests.linear.forms import FORMS, KINDS, error, make, update

DTYPES = (torch.float32, torch.float16, torch.bfloat16)


@given(st.sampled_from(FORMS), st.lists(st.sampled_from(KINDS), max_size=4), st.sampled_from(DTYPES), st.booleans())
def test_any_form_with_any_updates_acts_as_its_merged_weight(form, kinds, dtype, has_bias):
    layer, weight = make(form, dtype, bias=has_bias)
    bias = layer.bias.double() if has_bias else torch.zeros(48).double()
    for number, kind in enumerate(kinds):
        tensors, on_weight, on_bias = update(kind, layer)
        layer.add_update(kind, tensors, torch.tensor(number - 1.5), 0.5)
        weight, bias = weight + on_weight * (number - 1.5) / 2, bias + on_bias * (number - 1.5) / 2
    x = torch.randn(2, 5, 256).to(dtype)
    out = layer(x)
    assert out.dtype == layer.weight.dtype == dtype
    assert error(out, F.linear(x.double(), weight, bias)) < max(torch.finfo(dtype).eps, 1e-6)


@pytest.mark.parametrize("emulated", [(), (torch.bfloat16,)])
@pytest.mark.parametrize("kind", ["low rank", "dense"])
@pytest.mark.parametrize(("form", "size"), [("plain", 1e-5), ("quantised", 1e-5), ("scaled fp8", 3e-5), ("fp8", 3e-5)])
def test_an_update_far_below_one_step_survives(form, size, kind, emulated, monkeypatch):
    """A step of bf16 is about 2e-4 here. fp8 has a limit, since its few mantissas fall on few places in a step."""
    monkeypatch.setattr(plain, "EMULATED", emulated)
    layer, _ = make(form, torch.bfloat16, 512, 512)
    tensors, difference, _ = update(kind, layer, size)
    layer.add_update(kind, tensors, strength := torch.tensor(1.0))
    more, gain = layer.dense(torch.bfloat16)
    strength.fill_(-1)
    found = (more.double() - layer.dense(torch.bfloat16)[0].double()) / gain / 2
    assert (found * difference).sum() / difference.square().sum() == pytest.approx(1, abs=0.15)


@pytest.mark.parametrize("form", FORMS)
def test_a_strength_of_zero_leaves_no_trace(form):
    (layer, _), x = make(form, torch.bfloat16), torch.randn(3, 256).bfloat16()
    before, strength = layer(x), torch.tensor(1.0)
    for kind in KINDS:
        layer.add_update(kind, update(kind, layer)[0], strength)
    assert not torch.equal(layer(x), before)
    strength.zero_()
    assert torch.equal(layer(x), before)


@pytest.mark.parametrize("form", FORMS[1:])
def test_casts_copies_and_state_dicts_keep_the_storage(form):
    (layer, _), (other, _), x = make(form, bias=False), make(form, bias=False), torch.randn(3, 256)
    for each in (layer, other):
        each.add_update("low rank", update("low rank", each)[0], torch.tensor(1.0))
    before = layer(x)
    assert layer.bfloat16().weight.dtype == torch.bfloat16
    other.load_state_dict(layer.float().state_dict())
    copies = [layer, other, copy.deepcopy(layer), pickle.loads(pickle.dumps(layer))]
    assert all(torch.equal(each(x), before) for each in copies)
    assert len({int(each.handle) for each in copies}) == 4


def test_storing_copies_nothing():
    layer, data = adopt(nn.Linear(64, 16, device="meta")), torch.ones(16, 64).to(torch.float8_e4m3fn)
    layer.store(Stored(data, torch.tensor(2.0)), torch.bfloat16)
    assert layer.stored().data.data_ptr() == data.data_ptr()
    assert (layer.weight.dtype, layer.weight.device.type) == (torch.bfloat16, "cpu")


@pytest.mark.parametrize("channels", [50, 192, 512])
def test_quantising_costs_under_a_hundredth(channels):
    weight = torch.randn(40, channels)
    weight[3] = 0
    stored = quantise(weight)
    assert stored.data.dtype == torch.int8
    assert error(dequantise(stored, torch.float32), weight.double()) < 0.01


@pytest.mark.parametrize("form", FORMS)
def test_gradients_reach_the_input(form):
    (layer, weight), x = make(form), torch.randn(3, 256, requires_grad=True)
    tensors, difference, _ = update("low rank", layer)
    layer.add_update("low rank", tensors, torch.tensor(1.0))
    layer(x).sum().backward()
    assert error(x.grad, (weight + difference).sum(0).expand(3, -1)) < 1e-6


def test_autocast_sets_the_dtype():
    (layer, weight), x = make("scaled fp8", bias=False), torch.randn(3, 256)
    with torch.autocast("cpu", torch.bfloat16):
        out = layer(x)
    assert out.dtype == torch.bfloat16
    assert error(out, x.double() @ weight.T) < 2**-7


@pytest.mark.parametrize(
    ("act", "words"),
    [
        (lambda layer: layer.store(Stored(torch.zeros(256, 48))), "must be 48 x 256"),
        (lambda layer: layer.store(Stored(torch.zeros(48, 256), torch.ones(1, 48))), "each of 48 rows"),
        (lambda layer: layer.store(Stored(torch.zeros(48, 256), rotation=32)), "power of 4"),
        (lambda layer: layer.add_update("low rank", [torch.ones(48, 4), torch.ones(5, 256)], torch.ones(())), "fit"),
        (lambda layer: layer.add_update("dense", [torch.ones(256)], torch.ones(())), "does not fit"),
    ],
)
def test_a_tensor_that_does_not_fit_is_refused_and_changes_nothing(act, words):
    layer, _ = make("plain")
    with pytest.raises(ValueError, match=words):
        act(layer)
    assert [x.shape for x in layer.parameters()] == [(48, 256), (48,)]


def test_an_update_that_a_hook_would_pass_over_is_refused():
    layer = nn.Linear(4, 4)
    layer.forward = layer.forward
    with pytest.raises(ValueError, match="before offloading"):
        adopt(layer).add_update("dense", [torch.ones(4, 4)], torch.ones(()))
