"""Planning is some 250 small operations, and a large NVIDIA GPU finishes them sooner than Python issues them.

When a call repeats the shapes of the one before, as a model's layers do, its planning is recorded as a CUDA graph
and replayed from then on. One graph is kept, with the memory that it works in. Everywhere else, planning simply runs.
"""

import threading
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import lru_cache, wraps
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor
from torch.utils import _pytree as pytree

T = TypeVar("T")
U = TypeVar("U")

# A graph holds up to four times its inputs, so this limit keeps it within 2.5% of the GPU's memory.
LARGEST_INPUTS = 1 / 160
# Recording is slow, and some models alternate between shapes.
REPEATS_TO_REPLACE = 16


class Graph(NamedTuple):
    replay: Callable[[], None]
    staged: Any
    result: Any
    constants: list[Any]


class Recording(NamedTuple):
    constants: list[Any]
    depth: int = 0
    """How many side streams are taken."""


class Store:
    """The one graph, and when to record another. A call in progress takes the graph out."""

    def __init__(self) -> None:
        self._idle: dict[Hashable, Graph] = {}
        self._latest: Hashable = None
        self._repeats = 0

    def take(self, key: Hashable) -> Graph | None:
        self._latest, self._repeats = key, self._repeats + 1 if key == self._latest else 0
        return self._idle.pop(key, None)

    def put(self, key: Hashable, graph: Graph) -> None:
        self._idle = {key: graph}

    def due(self) -> bool:
        """Another thread's work on the GPU could break a recording, so only a thread that is alone makes one."""
        alone = all(thread.daemon or thread is threading.current_thread() for thread in threading.enumerate())
        return alone and self._repeats >= (REPEATS_TO_REPLACE if self._idle else 1)


_store = Store()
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


def together(first: Callable[[], T], second: Callable[[], U]) -> tuple[T, U]:
    """Both results. In a graph the two run side by side, so that small operations hide behind large ones."""
    if (recording := _recording.get()) is None:
        return first(), second()
    main = torch.cuda.current_stream()
    fork = _side_stream(main.device, recording.depth + 1)
    fork.wait_stream(main)
    with torch.cuda.stream(fork):
        other = second()
    token = _recording.set(recording._replace(depth=recording.depth + 1))
    try:
        return first(), other
    finally:
        main.wait_stream(fork)
        _recording.reset(token)


@contextmanager
def replayed(stage: Callable[..., U], function: Callable[[U], T], *arguments: Any) -> Iterator[T]:
    """`function(stage(None, *arguments))`. The result is valid inside the block only.

    Only `function` is recorded, and it must never wait for the device. With a graph, `stage` is given what the graph
    reads in place of None. It may fill those tensors; any others that it returns are copied to them.
    """
    leaves = _leaves(arguments)
    if (stream := _stream_for([leaf for leaf in leaves if isinstance(leaf, Tensor)])) is None:
        yield function(stage(None, *arguments))
        return

    shapes = ((leaf.shape, leaf.dtype) if isinstance(leaf, Tensor) else leaf for leaf in leaves)
    key = (function, stream, torch.is_inference_mode_enabled(), *shapes)
    graph = _store.take(key)
    staged = stage(graph and graph.staged, *arguments)
    if graph is not None:
        for target, source in zip(_leaves(graph.staged), _leaves(staged), strict=True):
            if isinstance(target, Tensor) and target is not source:
                target.copy_(source)
    elif _store.due() and _can_record(stream):
        graph = _record(function, staged)
    else:
        yield function(staged)
        return
    del staged
    graph.replay()
    yield graph.result
    _store.put(key, graph)


def _leaves(x: Any) -> list[Any]:
    """The GPU waits for this, and pytree takes several times as long."""
    return [leaf for item in x for leaf in _leaves(item)] if isinstance(x, tuple) else [x]


def _stream_for(inputs: list[Tensor]) -> torch.cuda.Stream | None:
    """The stream that a graph of these inputs would run on, or None if they are not worth one."""
    device = inputs[0].device
    if device.type != "cuda" or torch.version.hip:
        return None
    small = sum(x.nbytes for x in inputs) <= LARGEST_INPUTS * torch.cuda.get_device_properties(device).total_memory
    return torch.cuda.current_stream(device) if small else None


def _can_record(stream: torch.cuda.Stream) -> bool:
    """A graph needs torch's caching allocator, which a user may replace, or switch off so that it counts nothing."""
    return torch.cuda.get_allocator_backend() == "native" and torch.cuda.memory_allocated(stream.device) > 0


def _record(function: Callable[[Any], Any], staged: Any) -> Graph:
    staged = pytree.tree_map_only(Tensor, lambda x: x.clone(memory_format=torch.contiguous_format), staged)
    device = next(leaf.device for leaf in _leaves(staged) if isinstance(leaf, Tensor))
    graph, constants, side = torch.cuda.CUDAGraph(), list[Any](), _side_stream(device, 0)
    side.wait_stream(torch.cuda.current_stream(device))
    token = _recording.set(Recording(constants))
    try:
        with torch.cuda.stream(side):
            function(staged)  # Kernels compile, and libraries set the streams up, before the recording.
            with torch.cuda.graph(graph, stream=side, capture_error_mode="thread_local"):
                result = function(staged)
    finally:
        _recording.reset(token)
    return Graph(graph.replay, staged, result, constants)


@lru_cache
def _side_stream(device: torch.device, depth: int) -> torch.cuda.Stream:
    """The same for all recordings, because cuBLAS keeps a workspace for every stream that it meets."""
    return torch.cuda.Stream(device, priority=-depth)
