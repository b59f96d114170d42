"""Level Zero, the C interface of Intel's GPU driver, through ctypes. Numbers and layouts are those of its ze_api.h."""

import ctypes
import sys
from collections.abc import Sequence
from ctypes import byref, c_char_p, c_int32, c_size_t, c_uint32, c_uint64, c_void_p, sizeof
from functools import cache
from typing import Any

from lightx2v_xpu.backends.xe.signature import Value
from lightx2v_xpu.errors import DEVICE_LOST

LOADER = "ze_loader.dll" if sys.platform == "win32" else "libze_loader.so.1"
UPDATE = "install Intel's latest graphics driver"
ERRORS = {
    0x70000001: f"DEVICE_LOST. {DEVICE_LOST}",
    0x70000002: "out of host memory",
    0x70000003: "out of device memory",
    0x70000004: f"the driver could not build the kernel: {UPDATE}",
    0x70000006: f"DEVICE_REQUIRES_RESET. {DEVICE_LOST}",
}
# Types of structure. The last is Intel's own, from the driver's ze_intel_gpu.h.
DEVICE_PROPERTIES, MODULE_PROPERTIES, QUEUE, EVENT_POOL, EVENT, ALLOCATION = 0x3, 0x5, 0xE, 0x10, 0x11, 0x17
MODULE, KERNEL, IP_VERSION, DOT_PRODUCTS = 0x1B, 0x1D, 0x1000F, 0x30013
# Flags.
HAS_DPAS, IN_ORDER, ASYNCHRONOUS, HOST_VISIBLE, HOST_SCOPE = 2, 2, 2, 1, 4
EVENTS_PER_POOL = 64


@cache
def library() -> ctypes.CDLL:
    return ctypes.CDLL(LOADER)


def call(name: str, *arguments: Any) -> None:
    if result := getattr(library(), name)(*arguments):
        raise RuntimeError(f"Level Zero's {name} failed: {ERRORS.get(result, hex(result % 2**32))}")


def create(name: str, *arguments: Any) -> c_void_p:
    """Call a function whose last parameter receives a handle."""
    call(name, *arguments, byref(created := c_void_p()))
    return created


def structure(stype: int, *fields: Any, extension: ctypes.Structure | None = None) -> ctypes.Structure:
    """All begin with their type and a pointer to an extension. Plain numbers are 32 bits wide. The last is `last`."""
    values = [c_uint32(stype), c_void_p(ctypes.addressof(extension) if extension else None)]
    values += [c_uint32(field) if isinstance(field, int) else field for field in fields]
    names = [*map(str, range(len(values) - 1)), "last"]
    layout = list(zip(names, map(type, values), strict=True))
    made: ctypes.Structure = type("Structure", (ctypes.Structure,), {"_fields_": layout})(*values)
    return made


def unread() -> ctypes.Array[c_uint64]:
    """Room for the fields of any of the properties."""
    return (c_uint64 * 64)()


class Driver:
    """The device that holds the memory at `address`, in a context that is already open. For one thread at a time."""

    def __init__(self, context: c_void_p, address: int) -> None:
        self.context = context
        allocation = byref(structure(ALLOCATION, unread()))
        self.device = create("zeMemGetAllocProperties", context, c_void_p(address), allocation)
        self._list: c_void_p | None = None
        self._events: list[c_void_p] = []

    def ip_version(self) -> tuple[int, int]:
        """The GPU's architecture and release."""
        return divmod(self._property("zeDeviceGetProperties", DEVICE_PROPERTIES, IP_VERSION) >> 14, 256)

    def has_xmx(self) -> bool:
        return bool(self._property("zeDeviceGetModuleProperties", MODULE_PROPERTIES, DOT_PRODUCTS) & HAS_DPAS)

    def _property(self, function: str, stype: int, extension: int) -> int:
        """0 if the driver is too old to know the extension."""
        call(function, self.device, byref(structure(stype, unread(), extension=(found := structure(extension, 0)))))
        return int(found.last)

    def build(self, spirv: bytes, name: str, options: str) -> c_void_p:
        """The kernel lives until the process ends. The driver keeps what it compiles in a cache of its own."""
        source = structure(MODULE, 0, c_size_t(len(spirv)), c_char_p(spirv), c_char_p(options.encode()), c_void_p())
        call("zeModuleCreate", self.context, self.device, byref(source), byref(module := c_void_p()), None)
        return create("zeKernelCreate", module, byref(structure(KERNEL, 0, c_char_p(name.encode()))))

    def launch(
        self, kernel: c_void_p, group_size: int, parts: Sequence[range], values: Sequence[Value], after: c_void_p | None
    ) -> c_void_p:
        """Start the parts once the event `after` is signalled. The event returned is signalled when they have run."""
        if self._list is None:
            queue = structure(QUEUE, 0, 0, IN_ORDER, ASYNCHRONOUS, 0)
            self._list = create("zeCommandListCreateImmediate", self.context, self.device, byref(queue))
        call("zeKernelSetGroupSize", kernel, group_size, 1, 1)
        for place, value in enumerate(values):
            call("zeKernelSetArgumentValue", kernel, place, c_size_t(sizeof(value)), byref(value))
        done = self._event()
        for part in parts:
            call("zeKernelSetArgumentValue", kernel, len(values), c_size_t(4), byref(c_int32(part.start)))
            signal = done if part is parts[-1] else None
            wait = (1, byref(after)) if after and part is parts[0] else (0, None)
            groups = (c_uint32 * 3)(len(part), 1, 1)
            call("zeCommandListAppendLaunchKernel", self._list, kernel, groups, signal, *wait)
        return done

    def finish(self) -> None:
        if self._list is not None:
            call("zeCommandListHostSynchronize", self._list, c_uint64(-1))

    def release(self, event: c_void_p) -> None:
        """Take back an event that nothing waits for any more."""
        call("zeEventHostReset", event)
        self._events.append(event)

    def _event(self) -> c_void_p:
        if not self._events:
            kind = structure(EVENT_POOL, HOST_VISIBLE, EVENTS_PER_POOL)
            pool = create("zeEventPoolCreate", self.context, byref(kind), 1, byref(self.device))
            for index in range(EVENTS_PER_POOL):
                # At the host's scope the signal flushes the caches, as a copy engine that reads the result needs.
                self._events.append(create("zeEventCreate", pool, byref(structure(EVENT, index, HOST_SCOPE, 0))))
        return self._events.pop()
