"""What the xe back end does on the host. The kernel itself is in test_kernels.py and test_xe_binary.py."""

from types import SimpleNamespace
from unittest import mock

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from lightx2v_xpu import sdp
from lightx2v_xpu.backends.contract import QUERY_BLOCK, BlockList, Call
from lightx2v_xpu.backends.xe import FAMILIES, XeBackend, builds, engine, gpu, launcher, twin
from lightx2v_xpu.backends.xe.backend import MAX_EXTENT, in_rows
from lightx2v_xpu.backends.xe.variants import SIMD8, SIMD8_PAIRED, SIMD16, VARIANTS
from lightx2v_xpu.cache import FOLDER_VARIABLE
from tests.backends.targets import CPU, Target

XPU = torch.device("xpu", 0)
needs_twin = pytest.mark.skipif(bool(twin.missing()), reason=str(twin.missing()))


@given(
    dtype=st.sampled_from([torch.bfloat16, torch.int8]),
    channels=st.integers(1, 32).map(lambda n: 8 * n),
    offset=st.sampled_from([0, 1, 8, 16, 32, 64]),
    gap=st.sampled_from([0, 1, 8, 32, 64]),
    family=st.sampled_from(FAMILIES),
)
def test_rows_are_aligned_and_keep_their_values(dtype, channels, offset, gap, family):
    x = torch.randint(1, 99, (2, 5, 3, offset + channels + gap)).to(dtype)[..., offset : offset + channels]
    rows = in_rows(x, family.alignment)
    sizes = (rows.data_ptr(), *(n * rows.element_size() for n in (*rows.stride()[:3], rows.shape[3])))
    assert not any(size % family.alignment for size in sizes)
    assert torch.equal(rows[..., :channels], x)
    assert not rows[..., channels:].any()


@pytest.mark.parametrize("dim", [64, 96, 128])
def test_the_layouts_of_real_models_are_read_in_place(dim):
    fused = torch.zeros(2, 9, 3, 4, dim, dtype=torch.bfloat16)
    pool = fused[:1, :, 0].expand(5, -1, -1, -1)
    for x in (fused[:, :, 1], torch.zeros(2, 4, 9, dim, dtype=torch.bfloat16).transpose(1, 2), pool):
        assert in_rows(x, SIMD16.alignment) is x


def test_a_pool_of_pages_that_needs_padding_is_copied_once_for_the_batch():
    assert in_rows(torch.zeros(1, 64, 2, 72).half().expand(5, -1, -1, -1), SIMD16.alignment).stride(0) == 0


def test_too_many_keys_are_refused_before_anything_is_copied():
    q, k = (torch.zeros(1).half().expand(1, tokens, 4096, 64) for tokens in (1, MAX_EXTENT + 1))
    with pytest.raises(ValueError, match=f"at most {MAX_EXTENT} tokens"):
        XeBackend().run(Call(q, k, k, 1.0))


@given(st.integers(1, 10**5), st.integers(2**21, 2**36), st.sampled_from(VARIANTS), st.integers(16, 1024))
def test_launches_cover_each_group_once(groups, flop, variant, vector_engines):
    parts = engine.launches(groups, flop, variant, vector_engines)
    assert [part.start for part in parts] + [groups] == [0] + [part.stop for part in parts]
    assert all(0 < len(part) * QUERY_BLOCK < 2**31 for part in parts)


def planned_flop(call, vector_engines):
    """The size of each launch of `call`, which holds no data."""
    backend, planner = XeBackend(), mock.Mock()
    with mock.patch.object(backend, "engine", return_value=planner):
        backend.run(call)
    variant, groups, flop, _ = planner.run.call_args.args
    return [len(part) * flop for part in engine.launches(groups, flop, variant, vector_engines)]


@pytest.mark.parametrize("vector_engines", [64, 160, 512])
def test_a_long_call_is_split_far_below_the_watchdog(vector_engines):
    q = torch.empty(1, 75_600, 40, 128, dtype=torch.bfloat16, device="meta")
    flop = planned_flop(Call(q, q, q, 1.0), vector_engines)
    assert sum(flop) == pytest.approx(4 * 75_600**2 * 40 * 128, rel=0.01)
    assert max(flop) / (vector_engines * 128 * 2e9) < 0.05


def test_launches_are_sized_by_the_block_list_and_not_the_pool():
    q, pool = (torch.empty(1, tokens, 1, 128, dtype=torch.bfloat16, device="meta") for tokens in (128, 640))
    blocks = BlockList(*(torch.zeros(1, 1, 1, n, dtype=torch.int32) for n in (1000, 2)))
    assert planned_flop(Call(q, pool, pool, 1.0, blocks=blocks), 64) == [4 * 128 * 64_000 * 128]


@needs_twin
@pytest.mark.parametrize("family", FAMILIES, ids=lambda family: family.name)
def test_a_split_call_gives_the_same_bits(family):
    target = Target(XeBackend(family), CPU, torch.bfloat16)
    q, k, v = target.qkv(300, 70, batch=2, heads=3)
    whole = target.check(q, k, v)
    with (
        mock.patch.object(engine, "FLOP_PER_VECTOR_ENGINE", 1),
        mock.patch.object(launcher.Launcher, "launch", autospec=True, side_effect=launcher.Launcher.launch) as launch,
    ):
        assert torch.equal(target.sdp(q, k, v), whole)
    assert launch.call_count > 2


def intel_gpu(architecture, xmx=False, block_io=False, lanes=16):
    properties = SimpleNamespace(
        architecture=architecture,
        has_subgroup_matrix_multiply_accumulate=xmx,
        has_subgroup_2d_block_io=block_io,
        sub_group_sizes=[lanes, 32],
    )
    return mock.patch.multiple(
        torch.xpu,
        is_available=lambda: True,
        get_device_properties=lambda device: properties,
        get_device_name=lambda device: "Intel(R) Graphics",
    )


UNKNOWN = 0x99 - 256 << 56
# The numbers are those of SYCL's device_architecture.def.
GPUS = {
    "Arc A770": (intel_gpu(0x30DC00800), SIMD8_PAIRED),
    "Arc A380": (intel_gpu(0x30E000500), SIMD8_PAIRED),
    "Arrow Lake-H": (intel_gpu(0x312800400), SIMD8),
    "Data Center Max": (intel_gpu(0x30F000700), SIMD16),
    "Arc B580": (intel_gpu(0x500400400), SIMD16),
    "Lunar Lake": (intel_gpu(0x501000400), SIMD16),
    "Panther Lake": (intel_gpu(0x780000400), SIMD16),
    "unknown, 16 lanes": (intel_gpu(UNKNOWN, xmx=True, block_io=True), SIMD16),
    "unknown, 8 lanes": (intel_gpu(UNKNOWN, xmx=True, lanes=8), SIMD8),
}


@pytest.mark.parametrize(("machine", "family"), GPUS.values(), ids=GPUS)
def test_each_gpu_gets_its_family(machine, family):
    with machine:
        assert XeBackend().describe(XPU) == family.name


def test_meteor_lake_is_out():
    with intel_gpu(0x311C00400, lanes=8):
        assert gpu.missing(XPU) == "Intel(R) Graphics has no XMX engines"


@pytest.mark.parametrize(
    ("built_with", "installed", "compiler", "advice"),
    [
        ("20250101", None, "c++", 'no SYCL runtime: pip install "intel-sycl-rt==2025.*"'),
        ("20250101", "2026.1.2", "c++", 'needs the 2025 SYCL runtime, not 2026.1.2: pip install "intel-sycl-rt==2025'),
        ("20260100", "2026.1.2", "no-such-compiler", "no C++ compiler (no-such-compiler)"),
    ],
)
def test_what_the_launcher_lacks_is_named(monkeypatch, built_with, installed, compiler, advice):
    monkeypatch.setattr(torch.version, "xpu", built_with)
    monkeypatch.setattr(launcher, "version_of", lambda name: installed)
    monkeypatch.setenv("CXX", compiler)
    assert advice in launcher.missing.__wrapped__()


@needs_twin
def test_a_compiler_error_is_passed_on(tmp_path):
    (source := tmp_path / "broken.cpp").write_text("#error on purpose\n")
    with pytest.raises(RuntimeError, match=r"could not build the Xe launcher: .*on purpose"):
        launcher.Launcher(str(source))


@needs_twin
def test_a_runtime_error_is_raised_in_python():
    host = XeBackend().engine(CPU)
    with pytest.raises(RuntimeError, match="xe_build: "):
        host.launcher.build(host.queue(), b"not SPIR-V", "")


@needs_twin
def test_a_tolerance_is_served_with_int8_and_block_lists():
    """Keys that resemble only their own neighbourhood's queries, so that most blocks can be skipped."""
    places = torch.randn(1, 32, 1, 64).repeat_interleave(128, dim=1)
    q, k = ((1.2 * places + 0.3 * torch.randn(places.shape)).bfloat16() for _ in range(2))
    v = torch.randn(places.shape).bfloat16()
    exact = sdp(q.float(), k.float(), v.float(), backend="torch")
    with mock.patch.object(XeBackend, "run", autospec=True, side_effect=XeBackend.run) as run:
        out = sdp(q, k, v, tolerance=0.1, backend="xe")
    assert (out - exact).norm() <= 0.1 * exact.norm()
    assert any(call.blocks and call.scales for _, call in (each.args for each in run.call_args_list))


@pytest.mark.parametrize("damage", [lambda data: b"", lambda data: data[:-9], lambda data: b"x" + data[1:]])
def test_a_damaged_build_is_made_again(tmp_path, monkeypatch, damage):
    monkeypatch.setenv(FOLDER_VARIABLE, str(tmp_path))
    build = mock.Mock(return_value=b"library")
    path = builds.built("a.so", ["2026"], build)
    assert (builds.built("a.so", ["2026"], build), build.call_count) == (path, 1)
    path.write_bytes(damage(path.read_bytes()))
    assert (builds.contents(builds.built("a.so", ["2026"], build)), build.call_count) == (b"library", 2)
    assert builds.built("a.so", ["2025"], build) != path


def test_a_cache_that_cannot_be_written_costs_one_build(tmp_path, monkeypatch):
    (tmp_path / "file").touch()  # Unlike permissions, this stops root too.
    monkeypatch.setenv(FOLDER_VARIABLE, str(tmp_path / "file"))
    build = mock.Mock(return_value=b"library")
    assert [builds.contents(builds.built("b.so", [], build)) for _ in range(2)] == [b"library"] * 2
    assert build.call_count == 1
