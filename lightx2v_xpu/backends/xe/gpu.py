"""Runs the shipped SPIR-V on an Intel GPU, in order with torch's current stream."""

from collections import deque
from collections.abc import Sequence
from ctypes import c_void_p
from typing import NamedTuple

import torch

from lightx2v_xpu.backends.xe import level_zero, sycl
from lightx2v_xpu.backends.xe.engine import Engine
from lightx2v_xpu.backends.xe.modules import SIMD8, SIMD8_PAIRED, SIMD16, Family, Module
from lightx2v_xpu.backends.xe.signature import Value

# By IP version. Every other GPU with XMX engines has 16 lanes and 2D block loads, and later ones are taken to.
EIGHT_LANES = {
    **dict.fromkeys([(12, 55), (12, 56), (12, 57)], SIMD8_PAIRED),  # Arc A-series
    (12, 74): SIMD8,  # Arrow Lake-H
}


def missing() -> str | None:
    """Why no GPU can be opened, if so."""
    if not torch.xpu.is_available():
        return "this torch sees no Intel GPU: install its XPU build, and Intel's graphics driver"
    try:
        level_zero.library()
    except OSError:
        return f"{level_zero.LOADER} is missing: {level_zero.UPDATE}"
    try:
        sycl.functions()
    except (OSError, AttributeError) as error:
        return f"xe cannot use the SYCL runtime of this torch ({error}): upgrade lightx2v-xpu"
    return None


class Pending(NamedTuple):
    passed: torch.xpu.Event
    """Complete once the stream is past the call, and so nothing waits for the other two."""
    before: torch.xpu.Event
    done: c_void_p


class Gpu(Engine):
    """Launches go to a command list of our own. It waits for an event of the stream, which then waits for one of its.

    The stream's own list will not do. On Arc A-series under Windows, and Arrow Lake, there is none, since the queue
    batches; elsewhere the runtime may order it by events that would leave us out, and other threads write to it.
    """

    def __init__(self, device: torch.device) -> None:
        self._properties = torch.xpu.get_device_properties(device)
        memory = torch.empty(1, device=device)
        super().__init__(memory.device, self._properties.gpu_eu_count)
        self._context = sycl.Context(torch.xpu.current_stream(device).sycl_queue)
        self._driver = level_zero.Driver(self._context.handle, memory.data_ptr())
        self._pending: deque[Pending] = deque()
        # The driver is asked, since torch knows no GPU newer than itself, and no XMX engine without Intel's `ocloc`.
        self.family: Family | None = None
        if self._driver.has_xmx():
            self.family = EIGHT_LANES.get(self._driver.ip_version(), SIMD16)

    def missing(self) -> str | None:
        if self.family is None:
            return f"{self._properties.name} has no XMX engines; if it is an Arc card, {level_zero.UPDATE}"
        return None

    def build(self, module: Module) -> c_void_p:
        return self._driver.build(module.spirv.read_bytes(), module.kernel, module.driver_options)

    def submit(self, kernel: c_void_p, group_size: int, parts: Sequence[range], values: Sequence[Value]) -> None:
        # torch 2.8 has no graphs.
        if getattr(torch.xpu, "is_current_stream_capturing", bool)():
            raise RuntimeError('an XPU graph cannot record the xe kernels: capture it with backend="torch"')
        while self._pending and self._pending[0].passed.query():
            self._driver.release(self._pending.popleft().done)

        stream = torch.xpu.current_stream(self.device)
        before, joined = stream.record_event(), stream.record_event()
        # The query also makes a queue that batches submit what it holds.
        after = None if before.query() else self._context.handle_of(before.sycl_event)
        try:
            done = self._driver.launch(kernel, group_size, parts, values, after)
            self._context.assign(joined.sycl_event, done)
            stream.wait_event(joined)
        except BaseException:
            self._driver.finish()  # or torch would reuse the memory that the launches so far still write to
            raise
        self._pending.append(Pending(stream.record_event(), before, done))
