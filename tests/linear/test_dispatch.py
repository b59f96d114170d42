from unittest import mock

import pytest
import torch
from torch import nn

from lightx2v_xpu.backends.int8 import Reference, Rounded
from lightx2v_xpu.choice import TORCH, chooser, contest
from lightx2v_xpu.linear import dispatch
from lightx2v_xpu.linear.dispatch import INT8, Kind, Variant
from lightx2v_xpu.linear.int8 import Int8State

CPU = torch.device("cpu")


class Truncates(Reference):
    def round(self, x, peak=127.0):
        values, scales = super().round(x, peak)
        return Rounded(values - (values > 0).to(torch.int8), scales)


class DropsBias(Reference):
    def multiply(self, x, w, bias, gelu, dtype):
        return super().multiply(x, w, None, gelu, dtype)


class DropsTheLastRow(Reference):
    def multiply(self, *arguments):
        out = super().multiply(*arguments)
        out[-1] = torch.nan
        return out


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32])
@pytest.mark.parametrize(
    ("kernel", "fault"),
    [
        (Reference, None),
        (Truncates, "it rounded wrongly"),
        (DropsBias, "it gave wrong values"),
        (DropsTheLastRow, "it gave wrong values"),
    ],
)
def test_the_check(kernel, fault, dtype):
    assert INT8.check(kernel(), Variant(dtype, 192), CPU).fault == fault


@pytest.mark.parametrize("stored", [False, True])
def test_the_race_times_a_right_kernel_against_the_exact_product(stored, monkeypatch):
    monkeypatch.setattr(contest, "BUDGET", 0)
    standings = dispatch.race(Kind(Variant(torch.bfloat16, 256), 32, 7, True, stored, 1), 70, CPU, ["reference", TORCH])
    assert (set(standings.seconds), standings.faults) == ({"reference", TORCH}, {})


@pytest.mark.parametrize(("seconds", "served"), [(0.6, True), (1.2, False)])
def test_a_layer_uses_int8_only_where_that_is_faster(seconds, served, monkeypatch, tmp_path):
    monkeypatch.setenv("LIGHTX2V_XPU_CACHE", str(tmp_path))
    monkeypatch.setattr(dispatch, "CANDIDATES", {"cpu": ("reference",)})
    monkeypatch.setattr(contest, "times", lambda *_: {"reference": seconds, TORCH: 1.0})
    layer, x = nn.Linear(64, 16).requires_grad_(False), torch.randn(70, 64)
    state = Int8State(layer)
    with mock.patch.dict(chooser._choices, clear=True), mock.patch.dict(chooser._choosers, clear=True):
        assert torch.equal(state.forward(x), layer(x)) != served
    assert state.reason == (None if served else f"reference: {chooser.SLOWER}")
