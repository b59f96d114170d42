"""A stand-in for torch.xpu on the real SYCL runtime: in-order queues and events, made as c10/xpu makes them."""

import ctypes
import hashlib
import shutil
import subprocess
from collections.abc import Iterator
from contextlib import contextmanager
from ctypes import c_void_p
from functools import cache
from importlib import metadata
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import torch

from lightx2v_xpu.backends.xe import gpu
from tools.xe import BUILD

SYCL = "intel-sycl-rt"
SOURCE = Path(__file__).with_suffix(".cpp")


def missing() -> str | None:
    if torch.version.xpu:
        return "this torch has a SYCL runtime of its own"
    if any(metadata.distributions(name=SYCL)) and shutil.which("g++"):
        return None
    return f"the stand-in for torch.xpu needs g++ and the dev extra's {SYCL}"


def built() -> Path:
    files = {file.name: Path(str(file.locate())).resolve() for file in metadata.files(SYCL) or ()}
    sycl, headers = files["libsycl.so"], files["cl.h"].parents[1]
    digest = hashlib.sha256(SOURCE.read_bytes() + bytes(sycl) + metadata.version(SYCL).encode()).hexdigest()
    if not (library := BUILD / f"as_torch-{digest[:16]}.so").exists():
        # The wheel's libsycl.so is a second copy of the library: only its soname is taken from it.
        link = [str(sycl), f"-Wl,--disable-new-dtags,-rpath,{sycl.parent}", "-shared", "-fPIC"]
        includes = [f"-I{headers}", f"-I{sycl.parents[1] / 'include'}"]
        BUILD.mkdir(exist_ok=True)
        subprocess.run(["g++", "-std=c++17", "-w", *includes, SOURCE, *link, "-o", library], check=True)
    return library


@cache
def _library() -> ctypes.CDLL:
    return ctypes.CDLL(str(built()))


def call(name: str, *arguments: int) -> int:
    function = getattr(_library(), name)
    function.restype = c_void_p
    return function(*map(c_void_p, arguments)) or 0


class Event:
    def __init__(self, sycl_event: int) -> None:
        self.sycl_event = sycl_event

    def query(self) -> bool:
        return bool(call("query", self.sycl_event))

    def __del__(self, destroy=call) -> None:  # type: ignore[no-untyped-def]  # bound early, for the interpreter's exit
        destroy("destroy", self.sycl_event)


class Stream:
    def __init__(self, on_gpu: bool) -> None:
        self.sycl_queue = call("new_queue", on_gpu)

    def record_event(self) -> Event:
        return Event(call("record", self.sycl_queue))

    def wait_event(self, event: Event) -> None:
        call("wait_event", self.sycl_queue, event.sycl_event)

    def synchronize(self) -> None:
        call("synchronize", self.sycl_queue)


@contextmanager
def current(stream: Stream) -> Iterator[None]:
    """Make it the stream of an XPU whose tensors are the CPU's."""
    memory = SimpleNamespace(device=torch.device("cpu"), data_ptr=lambda: call("allocate", stream.sycl_queue, 512))
    xpu = SimpleNamespace(
        is_available=lambda: True,
        current_stream=lambda device: stream,
        get_device_properties=lambda device: SimpleNamespace(name="The stand-in", gpu_eu_count=16),
    )
    with mock.patch.object(gpu, "torch", SimpleNamespace(xpu=xpu, empty=lambda *_, **__: memory)):
        yield
