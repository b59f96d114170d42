"""The five C++ functions, of the SYCL runtime that torch has loaded, that lead to Level Zero's handles and back.

None of them submits work, so a full or lost device cannot make them throw, which would end the process.
"""

import ctypes
import re
import sys
from ctypes import c_bool, c_char, c_void_p
from functools import cache
from typing import Any, NamedTuple

import psutil

WINDOWS = sys.platform == "win32"
# Those of 2025 and 2026. In both, a context and an event are one std::shared_ptr each.
LIBRARY = re.compile(r"[/\\](libsycl\.so\.[89](\.\d+)*|sycl[89]\.dll)$", re.IGNORECASE)
SharedPointer = c_void_p * 2
BACKEND = 2  # sycl::backend::ext_oneapi_level_zero


class Symbols(NamedTuple):
    get_context: str
    native_context: str
    native_event: str
    make_event: str
    move_event: str


ITANIUM = Symbols(
    "_ZNK4sycl3_V15queue11get_contextEv",
    "_ZNK4sycl3_V17context9getNativeEv",
    "_ZNK4sycl3_V15event9getNativeEv",
    "_ZN4sycl3_V16detail10make_eventEmRKNS0_7contextEbNS0_7backendE",
    # The event's own assignment is inline here. That of every shared_ptr is the same code, and libstdc++ exports one.
    "_ZNSt12__shared_ptrINSt10filesystem4_DirELN9__gnu_cxx12_Lock_policyE2EEaSEOS4_",
)
MICROSOFT = Symbols(
    "?get_context@queue@_V1@sycl@@QEBA?AVcontext@23@XZ",
    "?getNative@context@_V1@sycl@@AEBA_KXZ",
    "?getNative@event@_V1@sycl@@AEBA_KXZ",
    "?make_event@detail@_V1@sycl@@YA?AVevent@23@_KAEBVcontext@23@_NW4backend@23@@Z",
    "??4event@_V1@sycl@@QEAAAEAV012@$$QEAV012@@Z",
)


@cache
def functions() -> list[Any]:
    """In the order of `Symbols`. A second copy of the runtime would not know torch's objects, so none is loaded."""
    for mapped in psutil.Process().memory_maps():
        if LIBRARY.search(mapped.path):
            library = ctypes.CDLL(mapped.path)
            every = [library[name] for name in (MICROSOFT if WINDOWS else ITANIUM)]
            for function in every:
                function.restype = c_void_p
            return every
    raise OSError("it is not that of 2025 or 2026")


class Context:
    """The context of the `sycl::queue` at an address. It is kept until the process ends."""

    def __init__(self, queue: int) -> None:
        get_context, native_context, self._native_event, self._make_event, self._move_event = functions()
        self._context = SharedPointer()
        # A method returns an object through a hidden pointer, which the two ABIs put on either side of `this`.
        get_context(*((c_void_p(queue), self._context) if WINDOWS else (self._context, c_void_p(queue))))
        self.handle = c_void_p(native_context(self._context))

    def handle_of(self, event: int) -> c_void_p:
        """The driver's event behind the `sycl::event` at an address, for as long as that lives."""
        return c_void_p(self._native_event(c_void_p(event)))

    def assign(self, event: int, handle: c_void_p) -> None:
        """Make the `sycl::event` at an address stand for one of the driver's, which stays the caller's to destroy."""
        self._make_event(made := SharedPointer(), handle, self._context, c_bool(True), c_char(BACKEND))
        self._move_event(c_void_p(event), made)
