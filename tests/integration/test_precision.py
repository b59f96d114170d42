"""The CPU plays a device with no float64. The meta device plays one beside a host that has it."""

import copy

import diffusers
import numpy as np
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from lightx2v_xpu import enable_xpu_sdp
from lightx2v_xpu.integration import precision
from lightx2v_xpu.integration.precision import SinglePrecision, avoid_float64
from tests.integration.checks import error
from tests.integration.families import FAMILIES, build, wan_call, wan_pipeline

CPU, META = torch.device("cpu"), torch.device("meta")
WIDE = (torch.float64, torch.complex128)


class NoFloat64(TorchDispatchMode):
    """Raises as the driver does, beneath the mechanism under test."""

    def __init__(self, device=CPU):
        super().__init__()
        self.device = device

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        out = func(*args, **(kwargs or {}))
        # lift_fresh only announces a tensor made from host memory, as by torch.from_numpy.
        for x in () if func is torch.ops.aten.lift_fresh.default else tree_leaves(out):
            if torch.is_tensor(x) and x.dtype in WIDE and x.device == self.device:
                raise RuntimeError(f"aspect fp64 is not supported: {func}")
        return out


@pytest.fixture
def no_float64(monkeypatch):
    monkeypatch.setattr(precision, "has_float64", lambda device: False)


@pytest.mark.parametrize("family", ["skyreels", "ltx_2", "motif", "anyflow"])
def test_the_guard_stops_these_families_as_they_come(family):
    tiny = build(family, torch.float32)
    with pytest.raises(RuntimeError, match="aspect fp64"), NoFloat64():
        tiny.run()


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.usefixtures("no_float64")
def test_every_family_runs(family):
    expected, tiny = build(family, torch.float32).run(), build(family, torch.float32)
    avoid_float64(tiny.model, CPU)
    enable_xpu_sdp(tiny.model)
    assert not any(buffer.dtype in WIDE for buffer in tiny.model.buffers())
    with NoFloat64():
        out = tiny.run()
    assert error(out, expected) < 1e-4  # a fortieth of bfloat16's rounding


@pytest.mark.usefixtures("no_float64")
def test_a_family_that_uses_flex_attention():
    """FlexAttention refuses to run under the guard, so this one looks at the RoPE table that the model keeps."""
    expected, tiny = build("anyflow_far", torch.float32).run(), build("anyflow_far", torch.float32)
    avoid_float64(tiny.model, CPU)
    assert error(tiny.run(), expected) < 1e-4
    assert [x.dtype for x in tree_leaves(vars(tiny.model.rope)) if torch.is_tensor(x)] == [torch.complex64]


class WideScheduler(diffusers.FlowMatchEulerDiscreteScheduler):
    """Steps in float64, as Helios's distilled scheduler does."""

    def step(self, model_output, timestep, sample, **options):
        return (super().step(model_output.double(), timestep, sample.double(), **options)[0].float(),)


@pytest.mark.usefixtures("no_float64")
def test_a_whole_pipeline_call_is_covered_and_no_other_pipeline():
    pipe, other = wan_pipeline(), wan_pipeline()
    avoid_float64(pipe, CPU)
    avoid_float64(pipe, CPU)
    pipe.scheduler, other.scheduler = WideScheduler(), WideScheduler()
    pipe.enable_xpu_sdp(backend="cpu")
    with NoFloat64():
        assert pipe(**wan_call()).frames.isfinite().all()
    with pytest.raises(RuntimeError, match="aspect fp64"), NoFloat64():
        other(**wan_call())


@pytest.mark.usefixtures("no_float64")
def test_compiled_blocks_get_no_float64():
    """AnyFlow's RoPE is complex128 inside each block."""
    torch.compiler.reset()
    tiny, graphs = build("anyflow"), []
    avoid_float64(tiny.model, CPU)
    enable_xpu_sdp(tiny.model, backend="cpu")
    eager = tiny.run()
    tiny.model.compile_repeated_blocks(fullgraph=True, backend=lambda graph, _: graphs.append(graph) or graph)
    assert torch.equal(tiny.run(), eager)
    (graph,) = graphs
    dtypes = {getattr(node.meta.get("example_value"), "dtype", None) for node in graph.graph.nodes}
    assert torch.complex64 in dtypes
    assert dtypes.isdisjoint(WIDE)


@pytest.mark.usefixtures("no_float64")
def test_a_copy_runs_on_its_own_weights():
    tiny = build("motif")
    avoid_float64(tiny.model, CPU)
    expected, twin = tiny.run(), copy.deepcopy(tiny.model)
    tiny.model.proj_out.weight.zero_()
    with NoFloat64():
        assert torch.equal(tiny.run(twin), expected)


@pytest.mark.usefixtures("no_float64")
def test_a_whole_compiled_model():
    torch.compiler.reset()
    tiny = build("motif")
    avoid_float64(tiny.model, CPU)
    enable_xpu_sdp(tiny.model, backend="cpu")
    assert torch.equal(tiny.run(torch.compile(tiny.model, fullgraph=True, backend="eager")), tiny.run())


def test_a_device_with_float64_is_left_alone():
    model = build("skyreels").model
    avoid_float64(model, CPU)
    assert "forward" not in vars(model)


@pytest.mark.parametrize(
    "operation",
    [
        lambda host, device: host.to(META),
        lambda host, device: host.to("meta"),
        lambda host, device: host.to(device="meta", non_blocking=True),
        lambda host, device: torch.polar(host, host).to(device.device),
        lambda host, device: device.double(),
        lambda host, device: device.cdouble(),
        lambda host, device: device.type(torch.float64),
        lambda host, device: device.sum(dtype=torch.float64),
        lambda host, device: device.long() * host[0],
        lambda host, device: host[0] * device[0],
        lambda host, device: torch.stack([device[0], host[0].to(META)]),
        lambda host, device: torch.arange(3, dtype=torch.float64, device=META),
        lambda host, device: torch.as_tensor(np.ones(3), device=META),
        lambda host, device: torch.from_numpy(np.ones(3)).to(META),
        lambda host, device: device.new_ones(3, dtype=torch.complex128),
    ],
)
def test_each_way_onto_the_device(operation):
    host, device = torch.ones(3, dtype=torch.float64), torch.ones(3, device=META)
    assert operation(host, device).dtype in WIDE
    with SinglePrecision("meta"):
        out = operation(host, device)
    assert out.device == META
    assert out.dtype in (torch.float32, torch.complex64)


def test_the_host_keeps_its_precision():
    with SinglePrecision("meta"):
        assert torch.linspace(0, 1, 5, dtype=torch.float64).cumprod(0).dtype == torch.float64
        assert torch.ones(2).double().dtype == torch.float64


def test_a_write_into_a_wide_tensor_is_not_lost():
    wide = torch.zeros(3, dtype=torch.float64)
    with SinglePrecision("cpu"):
        wide[0] = torch.tensor(1.0)
        wide += torch.ones(3)
        wide.mul_(torch.tensor(2.0))
    assert wide.tolist() == [4, 2, 2]
