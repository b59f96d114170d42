"""When planning is recorded and replayed. Without CUDA, a stand-in that recomputes in place takes the graph's part."""

import threading
from unittest import mock

import pytest
import torch

from lightx2v_xpu import sdp
from lightx2v_xpu.attention.approx import replay
from lightx2v_xpu.bench.workload import video_qkv


@pytest.fixture
def record(device):
    def stand_in(run, inputs):
        inputs = [x.clone() for x in inputs]
        result = run(inputs)
        return replay.Graph(lambda: result.copy_(run(inputs)), inputs, result, [])

    real = device.type == "cuda"
    with (
        mock.patch.object(replay, "_store", replay.Store()),
        mock.patch.object(replay, "_stream_for", replay._stream_for if real else lambda _: "stream"),
        mock.patch.object(replay, "_record", wraps=replay._record if real else stand_in) as record,
        mock.patch.object(threading, "enumerate", return_value=[threading.main_thread()]),
    ):
        yield record


def check(size, device, factor=2):
    x = torch.randn(size, device=device)
    with replay.replayed(torch.mul, x, factor) as result:
        assert torch.equal(result, x * factor)


def test_a_repeated_shape_is_recorded_once_and_sees_new_values(record, device):
    check(3, device)
    assert record.call_count == 0
    for _ in range(4):
        check(3, device)
    assert record.call_count == 1


def test_other_arguments_never_meet_the_graph_and_replace_it_only_if_they_last(record, device):
    for size, factor in [(3, 2), (3, 2), (4, 2), (4, 2), (3, 5), (3, 5)] * 3:
        check(size, device, factor)
    assert record.call_count == 1
    for _ in range(replay.REPEATS_TO_REPLACE + 3):
        check(4, device)
    assert record.call_count == 2


def test_a_result_in_use_is_not_overwritten(record, device):
    x = torch.ones(3, device=device)
    check(3, device)
    with replay.replayed(torch.mul, x, 2) as result:
        check(3, device)
        assert result.eq(2).all()


def test_nothing_is_recorded_beside_another_thread(record, device):
    threading.enumerate.return_value.append(threading.Thread())
    for _ in range(3):
        check(3, device)
    assert record.call_count == 0


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs CUDA graphs")
def test_replayed_planning_gives_the_same_bits(record, small_calls_gain):
    grid = (5, 18, 25)
    cases = [(video_qkv(grid, 4, 64, seed=seed, device="cuda"), seed / 20) for seed in (1, 2, 3)]

    def outputs():
        return [sdp(*inputs, tolerance=tolerance, grid=grid, backend="triton") for inputs, tolerance in cases]

    with mock.patch.object(replay, "LARGEST_INPUTS", 0):
        expected = outputs()
    assert all(map(torch.equal, outputs() + outputs(), expected * 2))
    assert record.call_count == 1
