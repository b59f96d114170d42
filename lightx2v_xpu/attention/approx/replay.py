"""Planning is some 300 small operations, and a large NVIDIA GPU finishes them sooner than Python issues them.

When a call repeats the shapes of the one before, as a model's layers do, its stages are recorded as CUDA graphs and
replayed from then on. One call's graphs are kept, with the memory that they work in. Elsewhere, a stage simply runs.
"""

import threading
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import lru_cache, wraps
from typing import Any, NamedTuple, TypeVar

import torch

from lightx2v_xpu.attention.approx.slots import Slots, layout, leaves, size

T = TypeVar("T")
U = TypeVar("U", bound=tuple[Any, ...])

# A call's graphs hold about three times its inputs, so this limit keeps them to about 5% of the GPU's memory.
LARGEST_INPUTS = 1 / 64
# Recording is slow, and some models alternate between shapes.
REPEATS_TO_REPLACE = 16


class Graph(NamedTuple):
    replay: Callable[[], None]
    result: Any
    constants: list[Any]


class Recording(NamedTuple):
    constants: list[Any]
    branch: tuple[int, ...] = ()
    """Which function of each open `together` is running."""


class Graphs:
    """Runs the stages of one call. With no `stream` they simply run."""

    def __init__(self, stream: torch.cuda.Stream | None = None) -> None:
        self._stream = stream
        self._stages: dict[Callable[[Any], Any], tuple[Slots, Graph]] = {}

    def run(self, function: Callable[[U], T], inputs: U) -> T:
        """`function(inputs)`, which must never wait for the device. The result lasts until it is run again."""
        if function in self._stages:
            slots, graph = self._stages[function]
            slots.fill(inputs)
        elif self._stream is not None and _is_alone() and _caches_memory(self._stream):
            lasting = {id(leaf) for _, earlier in self._stages.values() for leaf in leaves(earlier.result)}
            slots = Slots(inputs, self._stream.device, lasting)
            slots.fill(inputs)
            graph = _record(function, slots.stand_in(inputs), self._stream)
            self._stages[function] = slots, graph
        else:
            return function(inputs)
        graph.replay()
        result: T = graph.result
        return result


class Store:
    """The graphs of one call, and when to record another's. A call in progress takes them out."""

    def __init__(self) -> None:
        self._idle: dict[Hashable, Graphs] = {}
        self._latest: Hashable = None
        self._repeats = 0

    def take(self, key: Hashable) -> Graphs | None:
        self._latest, self._repeats = key, self._repeats + 1 if key == self._latest else 0
        return self._idle.pop(key, None)

    def put(self, key: Hashable, graphs: Graphs) -> None:
        self._idle = {key: graphs}

    def due(self) -> bool:
        return self._repeats >= (REPEATS_TO_REPLACE if self._idle else 1)


_store = Store()
_streams: dict[Hashable, torch.cuda.Stream] = {}
_recording: ContextVar[Recording | None] = ContextVar("recording", default=None)


def constant(make: Callable[..., T]) -> Callable[..., T]:
    """Cache a function's tensors. A graph that reads them keeps them after the cache has let them go."""
    cached = lru_cache(maxsize=16)(make)

    @wraps(make)
    def get(*arguments: Hashable) -> T:
        value = cached(*arguments)
        if (recording := _recording.get()) is not None:
            recording.constants.append(value)
        return value

    return get


def together(*functions: Callable[[], Any]) -> tuple[Any, ...]:
    """Their results. In a graph they run side by side, and the first, which should be the largest, gives way."""
    if (recording := _recording.get()) is None:
        return tuple(function() for function in functions)
    main = torch.cuda.current_stream()
    branches = [(*recording.branch, i) for i in range(len(functions))]
    streams = [main, *(_side_stream(main.device, branch) for branch in branches[1:])]
    for fork in streams[1:]:
        fork.wait_stream(main)
    results = []
    try:
        for function, branch, stream in zip(functions, branches, streams, strict=True):
            _recording.set(recording._replace(branch=branch))
            with torch.cuda.stream(stream):
                results.append(function())
    finally:
        _recording.set(recording)
        for fork in streams[1:]:
            main.wait_stream(fork)
    return tuple(results)


@contextmanager
def graphs_for(inputs: tuple[Any, ...], device: torch.device) -> Iterator[Graphs]:
    """The graphs of a call whose stages are fixed by the layout of its `inputs`."""
    if (stream := _stream_for(device)) is None:
        yield Graphs()
        return
    key = (stream, torch.is_inference_mode_enabled(), *map(layout, leaves(inputs)))
    graphs = _store.take(key)
    if graphs is None and _store.due() and size(inputs) <= LARGEST_INPUTS * _memory(device):
        graphs = Graphs(stream)
    yield graphs or Graphs()
    if graphs is not None:
        _store.put(key, graphs)


def _stream_for(device: torch.device) -> torch.cuda.Stream | None:
    return torch.cuda.current_stream(device.index) if device.type == "cuda" and not torch.version.hip else None


def _memory(device: torch.device) -> int:
    return torch.cuda.get_device_properties(device).total_memory


def _is_alone() -> bool:
    """Another thread's work on the GPU could break a recording."""
    return all(thread.daemon or thread is threading.current_thread() for thread in threading.enumerate())


def _caches_memory(stream: torch.cuda.Stream) -> bool:
    """A graph needs torch's caching allocator, which a user may replace, or switch off so that it counts nothing."""
    return torch.cuda.get_allocator_backend() == "native" and torch.cuda.memory_allocated(stream.device) > 0


def _record(function: Callable[[Any], Any], inputs: Any, stream: torch.cuda.Stream) -> Graph:
    graph, constants, side = torch.cuda.CUDAGraph(), list[Any](), _side_stream(stream.device, ())
    side.wait_stream(stream)
    token = _recording.set(Recording(constants))
    try:
        with torch.cuda.stream(side):
            function(inputs)  # Kernels compile, and libraries set the streams up, before the recording.
            with torch.cuda.graph(graph, stream=side, capture_error_mode="thread_local"):
                result = function(inputs)
    finally:
        _recording.reset(token)
    return Graph(graph.replay, result, constants)


def _side_stream(device: torch.device, branch: tuple[int, ...]) -> torch.cuda.Stream:
    """The same for all recordings, because cuBLAS keeps a workspace for every stream that it meets."""
    while (device, branch) not in _streams:
        # torch deals its streams from a ring, and two branches on one stream would share its memory.
        if (stream := torch.cuda.Stream(device, priority=-sum(map(bool, branch)))) not in _streams.values():
            _streams[device, branch] = stream
    return _streams[device, branch]
