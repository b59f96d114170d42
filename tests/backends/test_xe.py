"""What the xe back end does on the host. The kernels are in test_kernels.py and test_int8.py."""

import re
from ctypes import c_float, c_int32, c_int64, c_void_p
from unittest import mock

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from lightx2v_xpu import sdp
from lightx2v_xpu.backends.contract import QUERY_BLOCK, BlockList, Call
from lightx2v_xpu.backends.int8 import Reference
from lightx2v_xpu.backends.xe import FAMILIES, XeBackend, XeLinear, builds, engine, twin
from lightx2v_xpu.backends.xe.attention import MAX_EXTENT, in_rows
from lightx2v_xpu.backends.xe.modules import SIMD8, SIMD16
from lightx2v_xpu.backends.xe.signature import Signature
from lightx2v_xpu.cache import FOLDER_VARIABLE
from tests.backends.targets import CPU, Target
from tools.xe import BY_NAME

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


@given(st.integers(1, 10**8), st.integers(2**10, 2**30), st.sampled_from([64, 128, 512]), st.integers(16, 1024))
def test_launches_cover_each_group_once(groups, flop, size, vector_engines):
    parts = engine.launches(groups, flop, size, 16, vector_engines)
    assert [part.start for part in parts] + [groups] == [0] + [part.stop for part in parts]
    assert all(0 < len(part) * size < 2**31 for part in parts)


def planned_flop(call, vector_engines):
    """The size of each launch of `call`, which holds no data."""
    backend, planner = XeBackend(), mock.Mock()
    with mock.patch.object(backend, "engine", return_value=planner):
        backend.run(call)
    _, groups, flop, _ = planner.run.call_args.args
    return [len(part) * flop for part in engine.launches(groups, flop, QUERY_BLOCK, 16, vector_engines)]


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
        mock.patch.object(twin.Twin, "submit", autospec=True, side_effect=twin.Twin.submit) as submit,
    ):
        assert torch.equal(target.sdp(q, k, v), whole)
    assert len(submit.call_args.args[3]) > 2


SIGNATURE = Signature(64, ("char*", "float*", "short*", "long", "int", "float", "int"))
ARGUMENTS = [torch.zeros(1).bool(), torch.zeros(1), None, 2**40, -(2**31), 1]


def test_arguments_take_the_types_that_the_module_declares():
    rounding = Signature.of(BY_NAME["rounding-vector-bf16"].spirv.read_bytes())
    assert rounding == (64, ("char*", "char*", "float*", "long", "int", "float", "int"))
    values = SIGNATURE.values(ARGUMENTS, CPU)
    assert [type(value) for value in values] == [c_void_p, c_void_p, c_void_p, c_int64, c_int32, c_float]
    assert [value.value for value in values] == [ARGUMENTS[0].data_ptr(), ARGUMENTS[1].data_ptr(), *ARGUMENTS[2:]]


@pytest.mark.parametrize(
    ("place", "wrong"),
    [
        (0, torch.zeros(1, device="meta")),
        (0, 4096),
        (1, torch.zeros(1).half()),
        (2, torch.zeros(1)),
        (3, 2**63),
        (3, torch.zeros(1).long()),
        (4, 2**31),
        (4, 1.0),
        (4, None),
        (5, None),
    ],
)
def test_an_argument_that_the_driver_would_misread_is_refused(place, wrong):
    with pytest.raises(TypeError, match=re.escape(f"the kernel takes {SIGNATURE.parameters[place]}")):
        SIGNATURE.values([*ARGUMENTS[:place], wrong, *ARGUMENTS[place + 1 :]], CPU)


@needs_twin
def test_a_split_product_gives_the_same_bits():
    """With a whole band of blocks of tokens, and a part of one."""
    kernel = XeLinear(SIMD8)
    x, w = (kernel.round(torch.randn(rows, 64).half()) for rows in (1100, 144))
    whole = kernel.multiply(x, w, None, False, torch.float16)
    torch.testing.assert_close(whole, Reference().multiply(x, w, None, False, torch.float16))
    with mock.patch.object(engine, "FLOP_PER_VECTOR_ENGINE", 1):
        assert torch.equal(kernel.multiply(x, w, None, False, torch.float16), whole)


@needs_twin
def test_a_compiler_error_is_passed_on():
    broken = mock.Mock(kernel="no_such_file", options=[])
    with pytest.raises(RuntimeError, match=r"(?s)could not build the twin: .*no_such_file"):
        XeBackend().engine(CPU).build(broken)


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
    assert [builds.built("a.bin", ["2026"], build) for _ in range(2)] == [b"library"] * 2
    assert build.call_count == 1
    (path,) = tmp_path.glob("xe/*")
    path.write_bytes(damage(path.read_bytes()))
    assert (builds.built("a.bin", ["2026"], build), build.call_count) == (b"library", 2)
    assert (builds.built("a.bin", ["2025"], build), build.call_count) == (b"library", 3)


def test_a_cache_that_cannot_be_written_only_costs_the_build(tmp_path, monkeypatch):
    (tmp_path / "file").touch()  # Unlike permissions, this stops root too.
    monkeypatch.setenv(FOLDER_VARIABLE, str(tmp_path / "file"))
    assert builds.built("b.bin", [], lambda: b"library") == b"library"
