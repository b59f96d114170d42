"""The CPU's fused passes, against their statement in PyTorch."""

import math
from unittest import mock

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from lightx2v_xpu import backends
from lightx2v_xpu.attention.layer_state import Budget
from lightx2v_xpu.attention.sparse import check, stages
from lightx2v_xpu.attention.sparse.layout import lay_out
from lightx2v_xpu.backends import cpu
from lightx2v_xpu.backends.contract import DTYPES, Call
from lightx2v_xpu.backends.cpu_sparse import CpuPasses
from lightx2v_xpu.backends.sparse_contract import LEVELS
from tests.backends.test_cpu import CPU, linux_only, threads

FUSED = ("pack", "sum_levels", "unpack")
# A value halfway between two of its type's may be rounded either way.
BOUNDS = {torch.float32: 1e-4, torch.float16: 1e-4, torch.bfloat16: 5e-4, torch.int8: 1e-3}


@pytest.fixture(scope="module", params=cpu.ISAS)
def passes(request):
    passes = CpuPasses(request.param)
    if reason := passes.missing(CPU):
        pytest.skip(reason)
    return passes


def make_call(queries, keys, heads=2, kv_heads=1, dim=24, dtype=torch.bfloat16, scale=0.2, seed=0):
    rng = torch.Generator().manual_seed(seed)
    shapes = ((1, queries, heads, dim), (1, keys, kv_heads, dim), (1, keys, kv_heads, dim))
    return Call(*(torch.randn(shape, generator=rng).add(0.3).to(dtype) for shape in shapes), scale)


def arguments(call, int8):
    """What each pass is given in a call that skips about half its blocks."""
    spy = mock.Mock(wraps=check.REFERENCE)
    job = stages.Job(call, lay_out(call, Budget()), backends.get("torch"), spy)
    prepared, heads = stages.prepare(job, int8), call.q.shape[2]
    levels = torch.tensor([[LEVELS // 2] * heads, [LEVELS] * heads, list(range(heads))])
    stages.unpack(job, prepared, stages.attend(job, prepared, levels))
    return {name: getattr(spy, name).call_args.args for name in FUSED}


def results(passes, given):
    """Each tensor that `passes` fills, with the reference's."""
    for name, (wanted, *rest) in given.items():
        mine = type(wanted)(*(None if x is None else torch.full_like(x, 77) for x in wanted))
        getattr(passes, name)(mine, *rest)
        yield from (
            (f"{name}'s {n}", a, b) for n, a, b in zip(wanted._fields, mine, wanted, strict=True) if b is not None
        )


def assert_close(found):
    for name, mine, wanted in found:
        if wanted.dtype == torch.int8:  # Padding repeats the last token, whose ties should count once.
            mine, wanted = torch.stack((mine, wanted)).unique_consecutive(dim=2)
            assert (mine.int() - wanted).abs().max() <= 1, name
        assert check.distance(mine, wanted) <= BOUNDS.get(wanted.dtype, 0), name


@pytest.mark.parametrize("int8", [False, True])
@pytest.mark.parametrize(("dtype", "dim"), [(torch.bfloat16, 128), (torch.float16, 72), (torch.bfloat16, 256)])
def test_they_match_the_reference_in_the_check_that_users_run(passes, dtype, dim, int8):
    assert_close(check.shadow(passes, check.Variant(dtype, dim, int8), CPU))


LAYOUTS = {
    "plain": lambda x: x,
    "heads first": lambda x: x.transpose(1, 2).contiguous().transpose(1, 2),
    "channels apart": lambda x: x.repeat_interleave(2, 3)[..., ::2],
    "odd offset": lambda x: torch.nn.functional.pad(x, (1, 2))[..., 1:-2],
    "one head": lambda x: x[:, :, :1].expand_as(x),
}


@settings(max_examples=25, deadline=None, derandomize=True)
@given(
    lengths=st.tuples(st.integers(2, 400), st.integers(65, 900)),
    heads=st.sampled_from([(1, 1), (3, 3), (4, 2)]),
    dim=st.integers(1, 32).map(lambda n: 8 * n),
    dtype=st.sampled_from(DTYPES),
    sign=st.sampled_from([1, -1]),
    seed=st.integers(0, 999),
    layout=st.sampled_from(list(LAYOUTS)),
    int8=st.booleans(),
)
def test_they_match_the_reference_for_any_shape(passes, lengths, heads, dim, dtype, sign, seed, layout, int8):
    call = make_call(*lengths, *heads, dim, dtype, sign * dim**-0.5, seed)
    assert_close(results(passes, arguments(Call(*map(LAYOUTS[layout], call[:3]), call.scale), int8)))


def test_far_keys_count_in_every_part_of_a_long_row(passes):
    call = make_call(200, 64 * 101, scale=0.5)
    assert_close(results(passes, arguments(call, int8=True)))


@pytest.mark.parametrize("int8", [False, True])
@pytest.mark.parametrize("masked", [False, True])
@pytest.mark.parametrize("which", range(3))
def test_nan_goes_where_the_reference_takes_it(passes, which, masked, int8):
    call = make_call(700, 700, kv_heads=2)
    call[which][0, 601, 1, 5] = math.nan
    if masked:
        call = call._replace(mask=(torch.arange(700) < 570).expand(1, 2, 700, 700))
    found = list(results(passes, arguments(call, int8)))
    assert any(wanted.isnan().any() for *_, wanted in found)
    for name, mine, wanted in found:
        assert torch.equal(mine.isnan(), wanted.isnan()), name
    assert_close((name, mine.nan_to_num(), wanted.nan_to_num()) for name, mine, wanted in found)


def test_the_loops_give_the_same_bits_however_threads_share_them(passes):
    given = arguments(make_call(900, 900, 3), int8=True)
    with threads(3), mock.patch.object(torch, "get_num_threads", return_value=1):
        alone = list(results(passes, given))
    for parallel_for in (cpu._parallel_for(), 0):
        with threads(3), mock.patch.object(cpu, "_parallel_for", return_value=parallel_for):
            for (name, mine, _), (_, first, _) in zip(results(passes, given), alone, strict=True):
                assert torch.equal(mine, first), name


@linux_only
def test_tokens_may_lie_beyond_32_bits_of_address(passes):
    call, stride = make_call(70, 70), 2**25 + 8
    memory = torch.empty(70 * stride, dtype=call.q.dtype)  # Only the pages that hold tokens are ever touched.
    spread = (memory.as_strided(x.shape, (0, stride, 24, 1), 48 * i).copy_(x) for i, x in enumerate(call[:3]))
    packed, _, *rest = arguments(call, int8=False)["pack"]
    assert_close(results(passes, {"pack": (packed, Call(*spread, call.scale), *rest)}))


def test_a_library_from_older_source_is_left_out(passes, monkeypatch):
    given = arguments(make_call(70, 70), int8=False)
    monkeypatch.setattr(passes._backend, "_library", object())
    assert "reinstall" in passes.missing(CPU)
    with pytest.raises(RuntimeError, match="reinstall"):
        next(results(passes, given))
