"""When planning is recorded and replayed. Without CUDA, a stand-in that recomputes in place takes the graph's part."""

import ctypes
import math
import threading
import weakref
from contextlib import contextmanager
from functools import partial
from unittest import mock

import pytest
import torch
from torch.utils._pytree import tree_leaves, tree_map_only

from lightx2v_xpu import sdp
from lightx2v_xpu.attention.approx import replay
from lightx2v_xpu.attention.approx.slots import InPlace
from lightx2v_xpu.attention.layer_state import Budget
from lightx2v_xpu.attention.op import attend
from lightx2v_xpu.backends.contract import unexpanded
from lightx2v_xpu.bench.workload import video_qkv
from tests.attention.listener import Listener


def followed(recorded):
    """The tensor that a kernel would read."""
    x = recorded.tensor
    span = x.itemsize * (1 + sum((size - 1) * stride for size, stride in zip(x.shape, x.stride(), strict=True)))
    memory = (ctypes.c_char * span).from_address(x.data_ptr() + int(recorded.shift) * x.itemsize)
    return InPlace(torch.frombuffer(memory, dtype=x.dtype).as_strided(x.shape, x.stride()))


@pytest.fixture
def record(device):
    def stand_in(function, inputs, _stream):
        result = function(inputs)

        def again():
            for target, source in zip(
                tree_leaves(result), tree_leaves(function(tree_map_only(InPlace, followed, inputs))), strict=True
            ):
                if isinstance(target, torch.Tensor):
                    unexpanded(target).copy_(unexpanded(source))

        return replay.Graph(again, result, [])

    real, stream = device.type == "cuda", mock.Mock(device=device)
    with (
        mock.patch.object(replay, "_store", replay.Store()),
        mock.patch.object(replay, "_memory", return_value=2**32),
        mock.patch.object(replay, "_stream_for", replay._stream_for if real else lambda _: stream),
        mock.patch.object(replay, "_caches_memory", wraps=replay._caches_memory if real else lambda _: True),
        mock.patch.object(replay, "_record", wraps=replay._record if real else stand_in) as record,
        mock.patch.object(threading, "enumerate", return_value=[threading.main_thread()]),
    ):
        yield record


@contextmanager
def product(x, factor):
    with replay.graphs_for((x, factor), x.device) as graphs:
        yield graphs.run(math.prod, (x, factor))


def check(size, device, factor=2):
    x = torch.randn(size, device=device)
    with product(x, factor) as result:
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


def test_a_graph_holds_no_input_and_meets_none_with_other_strides(record, small_calls_gain, device):
    inputs = video_qkv((5, 18, 25), 2, 64, device=str(device))
    attention = partial(sdp, tolerance=0.2, backend="cpu" if device.type == "cpu" else "triton")
    expected = attention(*inputs)
    assert torch.equal(attention(*inputs), expected)
    assert torch.equal(attention(*(x.transpose(1, 2).contiguous().transpose(1, 2) for x in inputs)), expected)
    assert record.call_count == 2
    if device.type == "cuda":
        record.reset_mock()
        q = weakref.ref(inputs[0])
        del inputs
        assert q() is None


def test_a_result_in_use_is_not_overwritten(record, device):
    x = torch.ones(3, device=device)
    check(3, device)
    with product(x, 2) as result:
        check(3, device)
        assert result.eq(2).all()


def test_nothing_is_recorded_for_large_inputs(record, device):
    replay._memory.return_value = 100
    for _ in range(3):
        check(3, device)
    assert record.call_count == 0


def test_nothing_is_recorded_beside_another_thread(record, device):
    threading.enumerate.return_value.append(threading.Thread())
    for _ in range(3):
        check(3, device)
    assert record.call_count == 0


@pytest.mark.parametrize(("allocator", "counted"), [("native", 0), ("pluggable", 512)])
def test_nothing_is_recorded_without_the_caching_allocator(allocator, counted):
    with (
        mock.patch.object(replay, "_store", replay.Store()),
        mock.patch.object(replay, "_stream_for", return_value=mock.Mock()),
        mock.patch.object(replay, "_memory", return_value=2**32),
        mock.patch.object(replay, "_record") as record,
        mock.patch.object(threading, "enumerate", return_value=[]),
        mock.patch.multiple(torch.cuda, get_allocator_backend=lambda: allocator, memory_allocated=lambda _: counted),
    ):
        for _ in range(3):
            check(3, "cpu")
    assert not record.called


@pytest.fixture(params=[False, True], ids=["default", "deterministic algorithms"])
def algorithms(request, monkeypatch):
    monkeypatch.setenv("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
    torch.use_deterministic_algorithms(request.param)
    yield
    torch.use_deterministic_algorithms(False)


@pytest.mark.parametrize(("text", "masked"), [(0, False), (70, False), (0, True)])
def test_replayed_planning_gives_the_same_bits(record, small_calls_gain, algorithms, device, text, masked):
    grid = (5, 18, 25)

    def output(seed):
        inputs = (torch.cat((x, x[:, :text]), 1) for x in video_qkv(grid, 4, 64, seed=seed, device=str(device)))
        mask = torch.arange(2250, device=device) > 100 * seed if masked else None
        site = Listener(Budget(0.15 + seed / 20, grid))
        out, _ = attend(*inputs, mask=mask, state=site, backend="cpu" if device.type == "cpu" else "triton")
        assert site.outcomes[0].density < 1
        return out

    with mock.patch.object(replay, "_stream_for", return_value=None):
        expected = [output(seed) for seed in (1, 2, 3)]
    assert all(map(torch.equal, [output(seed) for seed in (1, 2, 3, 1)], expected * 2))
    assert record.call_count == 2  # the plan, and the audit's draw
