import copy
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from lightx2v_xpu.backends.int8 import Reference
from lightx2v_xpu.linear import adopt, int8, products
from lightx2v_xpu.linear.int8 import ERROR_LIMIT, Int8State, Siblings
from tests.linear.forms import FORMS, KINDS, error, make, update


@pytest.fixture(autouse=True)
def inference():
    with torch.no_grad():
        yield


def forced(layer, **options):
    return Int8State(layer, kernel="reference", **options)


def counting(method):
    return mock.patch.object(Reference, method, autospec=True, side_effect=getattr(Reference, method))


def hard_for(layer):
    """Inputs that are large only where the weight is zero, so that rounding's noise drowns the output."""
    layer.weight[:, :8] = 0
    x = torch.randn(200, layer.in_features)
    x[:, :8] *= 300
    return x


@given(st.sampled_from(FORMS), st.lists(st.sampled_from(KINDS), max_size=3), st.booleans(), st.sampled_from([192, 256]))
def test_any_form_with_any_updates_is_close_and_knows_its_error(form, kinds, gelu, inputs):
    layer, weight = make(form, torch.bfloat16, inputs)
    bias, x = layer.bias.double(), torch.randn(2, 150, inputs).bfloat16()
    for kind in kinds:
        tensors, on_weight, on_bias = update(kind, layer)
        layer.add_update(kind, tensors, torch.tensor(1.0))
        weight, bias = weight + on_weight, bias + on_bias
    exact, state = F.linear(x.double(), weight, bias), forced(layer)
    found = error(state.forward(x, gelu), F.gelu(exact, approximate="tanh") if gelu else exact)
    assert 0.005 < found < 0.015
    assert state.error == pytest.approx(found, rel=0.2)


def test_a_quantised_weight_is_read_as_it_is():
    state = forced(make("quantised")[0])
    with counting("round") as rounding:
        state.forward(torch.randn(70, 256))
    assert [call.args[1].shape for call in rounding.call_args_list] == [(70, 256)]


def test_an_update_far_below_a_step_of_int8_survives_on_a_quantised_weight():
    (layer, _), strength = make("quantised", inputs=512, outputs=512), torch.tensor(1.0)
    tensors, difference, _ = update("low rank", layer, 1e-5)  # A step is 6e-4.
    layer.add_update("low rank", tensors, strength)
    x = Reference().round(torch.eye(512))
    more = products.in_int8(layer, Reference(), x, False, torch.float32)
    strength.fill_(-1)
    found = (more - products.in_int8(layer, Reference(), x, False, torch.float32)).T / 2
    assert (found * difference).sum() / difference.square().sum() == pytest.approx(1, abs=0.1)


def test_channels_a_hundred_times_the_rest_stay_in_int8():
    layer, x = nn.Linear(1536, 64), torch.randn(200, 1536)
    x[:, [3, 700, 701]] += torch.tensor([100, -100, 100])
    state = forced(layer)
    assert 1e-3 < error(state.forward(x), layer(x).double()) < 0.015


def test_a_layer_that_int8_would_hurt_is_exact_from_that_very_call_until_the_next_video():
    layer, video = nn.Linear(256, 64), mock.Mock(return_value=1)
    state, hard, easy = forced(layer, video=video), hard_for(layer), torch.randn(200, 256)
    assert torch.equal(state.forward(hard), layer(hard))
    assert torch.equal(state.forward(easy), layer(easy))
    assert (state.error > ERROR_LIMIT, state.reason, state.kernel) == (True, "the error was over the limit", None)
    video.return_value = 2
    assert not torch.equal(state.forward(easy), layer(easy))
    assert (state.error < ERROR_LIMIT, state.reason, state.kernel) == (True, None, "reference")


def test_inputs_that_grow_harder_are_noticed():
    layer = nn.Linear(256, 64)
    state, hard = forced(layer), hard_for(layer)
    state.forward(torch.randn(200, 256))
    exact = [torch.equal(state.forward(hard), layer(hard)) for _ in range(int8.GAP)]
    assert exact == [False] * (int8.GAP - 1) + [True]


def test_one_huge_token_does_not_hide_the_others_errors():
    layer = nn.Linear(256, 64)
    x = hard_for(layer)
    x[0, 8:] *= 1e5
    assert torch.equal(forced(layer).forward(x), layer(x))


def test_rows_of_zeros_are_no_error():
    state = forced(nn.Linear(256, 64, bias=False))
    state.forward(F.pad(torch.randn(20, 256), (0, 0, 0, 100)))
    assert state.kernel


def test_gradients_and_small_calls_are_left_to_the_layer():
    state = forced(nn.Linear(256, 64))
    assert state.forward(torch.randn(int8.FEWEST_ROWS - 1, 256)) is None
    with torch.enable_grad():
        assert state.forward(torch.randn(200, 256)) is None


def test_siblings_round_a_shared_input_once_and_notice_a_change_to_it():
    q, k, v = members = [forced(nn.Linear(256, 64)) for _ in range(3)]
    x, alone = torch.randn(200, 256), copy.deepcopy(members)
    group = Siblings(members)
    with counting("round") as rounding:
        outs = [member.forward(x) for member in members]
    assert [len(call.args[1]) for call in rounding.call_args_list] == [200, 64, 64, 64]
    assert all(torch.equal(out, member.forward(x)) for out, member in zip(outs, alone, strict=True))
    assert group.latest is None
    q.forward(x)
    assert torch.equal(k.forward(x.neg_()), alone[1].forward(x))
    assert torch.equal(v.forward(x * 2), alone[2].forward(x * 2))


def test_the_ops_describe_themselves_to_the_compiler():
    members, x = [forced(adopt(nn.Linear(64, 16))) for _ in range(2)], torch.randn(40, 2, 64).transpose(0, 1)
    Siblings(members)
    handle, checks = members[0].handle, ("test_schema", "test_faketensor")
    torch.library.opcheck(int8.round_input, (x, handle), test_utils=checks)
    torch.library.opcheck(int8.int8_linear, (x, handle, 16, True, None, None), test_utils=checks)
    torch.library.opcheck(torch.ops.lightx2v_xpu.linear.default, (x, members[0].layer.handle, 16), test_utils=checks)
