"""The way to an Intel GPU, with a mock for its driver, or with OpenCL on the CPU in the driver's place."""

from ctypes import byref, c_uint32, c_void_p
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from lightx2v_xpu import errors
from lightx2v_xpu.backends.contract import Call
from lightx2v_xpu.backends.xe import XeBackend, XeLinear, engine, gpu, kernel, level_zero, sycl, twin
from lightx2v_xpu.backends.xe.modules import SIMD8, SIMD8_PAIRED, SIMD16
from tests.backends.targets import assert_accurate
from tools.xe import BY_NAME, as_torch, launcher_of

XPU = torch.device("xpu", 0)


class Library(mock.Mock):
    """Every function succeeds."""

    def _get_child_mock(self, **_):
        return mock.Mock(return_value=0)


def answer(value):
    """Fills in the one field of the extension that a query's structure points to."""

    def query(device, properties):
        c_uint32.from_address(getattr(properties._obj, "1") + 16).value = value
        return 0

    return query


@pytest.fixture
def machine(monkeypatch):
    """No compiler, and a torch that knows nothing of the GPU: it is newer than SYCL, and ocloc is not installed."""
    driver, stream = Library(), mock.Mock()
    driver.zeDeviceGetModuleProperties = answer(3)
    stream.record_event.side_effect = lambda: mock.Mock(query=mock.Mock(return_value=False))
    monkeypatch.setenv("PATH", "")
    monkeypatch.setattr(level_zero, "library", lambda: driver)
    monkeypatch.setattr(sycl, "functions", list)
    monkeypatch.setattr(sycl, "Context", lambda queue: mock.Mock(handle_of=lambda event: c_void_p(1)))
    monkeypatch.setattr(as_torch, "call", lambda *_: 512)
    kernel._gpu.cache_clear()
    with as_torch.current(stream):
        yield SimpleNamespace(driver=driver, stream=stream)
    kernel._gpu.cache_clear()


def round_rows():
    module = BY_NAME["rounding-vector-fp16"]
    launcher_of(module, XeLinear().engine(XPU)).round(torch.zeros(64, 64).half())


@pytest.mark.parametrize(
    ("architecture", "release", "family"),
    [
        pytest.param(12, 55, SIMD8_PAIRED, id="Arc A770"),
        pytest.param(12, 56, SIMD8_PAIRED, id="Arc A380"),
        pytest.param(12, 74, SIMD8, id="Arrow Lake-H"),
        pytest.param(12, 60, SIMD16, id="Data Center Max"),
        pytest.param(20, 1, SIMD16, id="Arc B580"),
        pytest.param(30, 4, SIMD16, id="Nova Lake"),
        pytest.param(40, 0, SIMD16, id="a later one"),
    ],
)
def test_each_gpu_gets_its_family_with_no_compiler(machine, architecture, release, family):
    machine.driver.zeDeviceGetProperties = answer(architecture << 22 | release << 14 | 4)
    assert (XeBackend().missing(XPU), XeLinear().describe(XPU)) == (None, family.name)
    assert XeBackend().describe(XPU) == family.name


def test_a_gpu_without_xmx_engines_is_named(machine):
    machine.driver.zeDeviceGetModuleProperties = answer(1)
    assert XeBackend().missing(XPU).startswith("The stand-in has no XMX engines")


def test_a_missing_driver_is_named(machine, monkeypatch):
    monkeypatch.setattr(level_zero, "library", mock.Mock(side_effect=OSError))
    assert XeBackend().missing(XPU) == f"{level_zero.LOADER} is missing: install Intel's latest graphics driver"


@pytest.mark.parametrize("path", ["/env/lib/libsycl.so.10.0.0", r"C:\env\Library\bin\sycl10.dll", "/lib/libsycl.so"])
def test_a_sycl_runtime_whose_layouts_are_unknown_is_not_called(monkeypatch, path):
    monkeypatch.setattr(torch.xpu, "is_available", lambda: True)
    monkeypatch.setattr(level_zero, "library", Library)
    monkeypatch.setattr(sycl, "functions", sycl.functions.__wrapped__)
    monkeypatch.setattr("psutil.Process.memory_maps", lambda _: [SimpleNamespace(path=path)])
    assert XeBackend().missing(XPU).endswith("(it is not that of 2025 or 2026): upgrade lightx2v-xpu")


@pytest.mark.parametrize("code", [0x70000001, 0x70000006])
def test_a_lost_device_gets_one_line_with_the_fix(machine, code):
    machine.driver.zeCommandListAppendLaunchKernel.return_value = code
    with pytest.raises(RuntimeError) as caught:
        round_rows()
    assert errors.explain(caught.value) == errors.DEVICE_LOST
    assert str(caught.value).endswith(errors.DEVICE_LOST)


def test_a_full_device_is_known_for_one(machine):
    machine.driver.zeModuleCreate.return_value = 0x70000003
    with pytest.raises(RuntimeError) as caught:
        round_rows()
    assert errors.is_out_of_memory(caught.value)


def test_only_an_interrupted_call_waits_for_the_device(machine):
    round_rows()
    machine.driver.zeCommandListHostSynchronize.assert_not_called()
    machine.stream.wait_event.side_effect = KeyboardInterrupt
    with pytest.raises(KeyboardInterrupt):
        round_rows()
    machine.driver.zeCommandListHostSynchronize.assert_called_once()


def test_a_split_call_waits_in_its_first_launch_and_signals_in_its_last(machine, monkeypatch):
    monkeypatch.setattr(engine, "FLOP_PER_VECTOR_ENGINE", 1)
    round_rows()
    launches = [each.args for each in machine.driver.zeCommandListAppendLaunchKernel.call_args_list]
    assert [(waits, signal is not None) for *_, signal, waits, _ in launches] == [(1, 0), (0, 0), (0, 0), (0, 1)]


def test_an_event_is_reused_only_once_the_stream_has_passed_it(machine):
    for _ in range(level_zero.EVENTS_PER_POOL + 1):
        round_rows()
    assert (machine.driver.zeEventPoolCreate.call_count, machine.driver.zeEventHostReset.call_count) == (2, 0)
    XeLinear().engine(XPU)._pending[0].passed.query.return_value = True
    round_rows()
    assert machine.driver.zeEventHostReset.call_count == 1


def test_a_graph_is_refused_rather_than_left_without_the_call(machine):
    gpu.torch.xpu.is_current_stream_capturing = lambda: True
    with pytest.raises(RuntimeError, match="an XPU graph cannot record"):
        round_rows()


class OpenCl(twin.Twin):
    """`level_zero.Driver`, for a SYCL queue on the CPU."""

    def has_xmx(self):
        return False

    def launch(self, kernel, group_size, parts, values, after):
        if after:
            twin.call("clEnqueueBarrierWithWaitList", self.queue, 1, byref(after), None)
        self.enqueue(kernel, group_size, parts, values)
        twin.call("clEnqueueMarkerWithWaitList", self.queue, 0, None, byref(done := c_void_p()))
        twin.call("clFlush", self.queue)
        return done

    def release(self, event):
        twin.call("clReleaseEvent", event)


class Operations(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.names = set()

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        if not operation.is_view:
            self.names.add(operation.__name__)
        return operation(*args, **kwargs or {})


@pytest.mark.skipif(bool(twin.missing() or as_torch.missing()), reason=str(twin.missing() or as_torch.missing()))
def test_a_call_runs_between_its_streams_work_and_does_not_wait(monkeypatch):
    """The real SYCL runtime, with a kernel that really runs, while its stream is held up."""
    monkeypatch.setenv("OCL_ICD_FILENAMES", twin.runtime())
    monkeypatch.setattr(sycl, "BACKEND", 1)  # sycl::backend::opencl
    monkeypatch.setattr(level_zero, "Driver", lambda context, address: OpenCl(context))
    monkeypatch.setattr(gpu.Gpu, "build", lambda self, module: self._driver.build(module))
    first, second = as_torch.Stream(on_gpu=False), as_torch.Stream(on_gpu=False)
    q, k, v, later_v, copied = torch.randn(5, 1, 150, 2, 64).half()
    with as_torch.current(first):
        backend = launcher_of(BY_NAME["attention-simd16-fp16-64"], gpu.Gpu(XPU))
        cold = backend.run(Call(q, k, v, 0.125))
    first.synchronize()
    assert_accurate(*cold, q, k, v)

    gate = twin.create("clCreateUserEvent", backend.engine(XPU)._driver.context)
    backend.engine(XPU)._context.assign((held := second.record_event()).sycl_event, gate)
    second.wait_event(held)
    as_torch.call("copy", second.sycl_queue, v.data_ptr(), later_v.data_ptr(), v.nbytes)
    with as_torch.current(second), Operations() as operations:
        out, lse = backend.run(Call(q, k, v, 0.125))
    as_torch.call("copy", second.sycl_queue, copied.data_ptr(), out.data_ptr(), out.nbytes)
    assert not torch.equal(v, later_v), "the stream was not held up"
    twin.call("clSetUserEventStatus", gate, 0)
    second.synchronize()
    assert_accurate(copied, lse, q, k, later_v)
    assert operations.names == {"new_empty.default"}
