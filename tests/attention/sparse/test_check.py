from unittest import mock

import pytest
import torch

from lightx2v_xpu import sdp
from lightx2v_xpu.attention.sparse import check, costs
from lightx2v_xpu.attention.sparse.check import SPARSE, Variant
from lightx2v_xpu.backends.sparse import Passes
from lightx2v_xpu.backends.triton.sparse import TritonPasses
from lightx2v_xpu.bench.workload import video_qkv
from lightx2v_xpu.cache import FOLDER_VARIABLE
from lightx2v_xpu.choice import chooser

CPU = torch.device("cpu")
PASSES = [name for name in vars(TritonPasses) if not name.startswith("_") and name != "missing"]


def idle_in(name):
    return type("Idle", (Passes,), {name: lambda *_: None})()


@pytest.fixture
def fresh(tmp_path, monkeypatch):
    monkeypatch.setenv(FOLDER_VARIABLE, str(tmp_path))
    with mock.patch.multiple(chooser, _choices={}, _choosers={}, _timings={}):
        yield


def test_the_reference_passes_its_own_check():
    assert SPARSE.check(Passes(), Variant(torch.bfloat16, 16, True), CPU).fault is None


@pytest.mark.parametrize("name", PASSES)
def test_a_pass_that_is_wrong_fails_the_check(name):
    assert f"wrong values for {name}'s" in SPARSE.check(idle_in(name), Variant(torch.bfloat16, 16, True), CPU).fault


@pytest.mark.usefixtures("fresh", "small_calls_gain")
def test_the_reference_takes_over_from_passes_that_are_wrong(caplog):
    q, k, v = video_qkv((4, 16, 16), 2, 16)
    with (
        mock.patch.dict(check.CANDIDATES, cpu={"cpu": ""}),
        mock.patch.object(check, "_load", return_value=idle_in("unpack")),
    ):
        out = sdp(q, k, v, tolerance=0.3, backend="cpu")
    exact = sdp(q, k, v).float()
    assert 0.01 < (out - exact).norm() / exact.norm() <= 0.3
    assert "Passing over the cpu sparse kernel" in caplog.text


@pytest.mark.usefixtures("fresh")
def test_costs_are_timed_once_for_each_size_and_kept_on_disk():
    q, k, v = video_qkv((4, 32, 32), 1, 16)
    with mock.patch.object(costs, "_measure", wraps=costs._measure) as measure:
        for tokens in (2048, 2050, 4096):
            sdp(q[:, :tokens], k[:, :tokens], v[:, :tokens], tolerance=0.1, backend="cpu")
        timings = list(chooser._timings.values())
        chooser._timings.clear()
        sdp(q, k, v, tolerance=0.2, backend="cpu")
    assert measure.call_count == 2
    assert list(chooser._timings.values()) == timings[1:]
    assert all(prepare > 0 and finish + blocks > 0 for prepare, finish, blocks in timings)
