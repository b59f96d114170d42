"""Back ends that misbehave, and a clock that only back ends advance."""

import signal
import time
from contextlib import contextmanager
from unittest import mock

import torch

from lightx2v_xpu import backends
from lightx2v_xpu.attention.dispatch.check import CANDIDATES
from lightx2v_xpu.backends import reference
from lightx2v_xpu.backends.contract import Backend, Call, Result
from lightx2v_xpu.backends.pytorch import TorchBackend
from lightx2v_xpu.cache import FOLDER_VARIABLE
from lightx2v_xpu.choice import chooser, timing

CPU = torch.device("cpu")
PYTORCH_SECONDS = 0.03


class Clock:
    now = 0.0

    @classmethod
    def perf_counter(cls):
        return cls.now


class Right(Backend):
    name = "fake"

    def __init__(self, speed=1.5):
        self.speed, self.calls = speed, 0

    def missing(self, device):
        return None

    def takes_int8(self, device):
        return True

    def compute(self, call):
        return reference.attend(call, torch.float32)

    def run(self, call):
        self.calls += 1
        Clock.now += PYTORCH_SECONDS / self.speed
        out, lse = self.compute(call)
        return Result(out.to(call.v.dtype), lse)


class PyTorch(TorchBackend):
    def run(self, call):
        Clock.now += PYTORCH_SECONDS
        return super().run(call)


class Altered(Right):
    """Computes another call than the one it is given, or changes the result."""

    def __init__(self, call=lambda call: call, result=lambda result: result):
        super().__init__(speed=5)
        self.compute = lambda given: result(reference.attend(call(given), torch.float32))


class Raising(Right):
    def __init__(self, error):
        super().__init__()
        self.error = error

    def compute(self, call):
        raise self.error


class Crashing(Right):
    def compute(self, call):
        signal.raise_signal(signal.SIGSEGV)


class Hanging(Right):
    def compute(self, call):
        if call.q.shape[1] > 1000:  # Only once the device is full.
            time.sleep(600)
        return super().compute(call)


class Absent(Right):
    def missing(self, device):
        return "install the driver"


def doubled():
    return Altered(result=lambda result: result._replace(out=2 * result.out))


@contextmanager
def machine(cache, **kernels):
    """A fresh process, in effect, whose CPU has these kernels."""
    every = {"torch": PyTorch()} | kernels
    with (
        mock.patch.dict("os.environ", {FOLDER_VARIABLE: str(cache)}),
        mock.patch.dict(CANDIDATES, cpu=tuple(name for name in kernels if name != "torch")),
        mock.patch.object(backends, "get", every.__getitem__),
        mock.patch.object(timing, "time", Clock),
        mock.patch.multiple(chooser, _choices={}, _choosers={}, _timings={}, _ranks=None),
    ):
        yield


def make_call(queries=40, keys=50, *, batch=1, heads=2, kv_heads=None, dim=16, mask=None, **options):
    rng = torch.Generator().manual_seed(0)
    shapes = [(batch, queries, heads, dim), *[(batch, keys, kv_heads or heads, dim)] * 2]
    q, k, v = (torch.randn(shape, generator=rng).half() for shape in shapes)
    mask = None if mask is None else mask.expand(batch, heads, queries, keys)
    return Call(q, k, v, dim**-0.5, mask, **{"need_lse": False} | options)
