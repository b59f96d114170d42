"""`tolerance=`: the true error over all rows stays within the budget, whatever the input."""

import math
from functools import cache
from unittest import mock

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from lightx2v_xpu import backends, sdp
from lightx2v_xpu.attention.layer_state import Budget
from lightx2v_xpu.attention.op import attend
from lightx2v_xpu.attention.sparse import check, control, stages
from lightx2v_xpu.attention.sparse.costs import Costs
from lightx2v_xpu.bench.hard_inputs import HARD_INPUTS, distant_keys
from lightx2v_xpu.bench.workload import video_qkv
from tests.attention.listener import Listener

pytestmark = pytest.mark.usefixtures("small_calls_gain")
GRID = (5, 18, 25)
TOKENS = 5 * 18 * 25


@cache
def _video(seed, heads):
    return video_qkv(GRID, heads, 64, seed=seed)


def video(device, seed=1, heads=4, dtype=torch.bfloat16):
    return [x.to(device, dtype, copy=True) for x in _video(seed, heads)]


def kernel(x):
    return "cpu" if x.is_cpu else "triton"


def errors(out, exact):
    return (out.float() - exact.float()).flatten(1).norm(dim=1) / exact.float().flatten(1).norm(dim=1)


def within(budget, q, k, v, **options):
    """Check the budget against PyTorch in fp32; return the output, the exact output and the outcome."""
    state = Listener(budget)
    out, _ = attend(q, k, v, backend=kernel(q), state=state, **options)
    if "mask" in options and options["mask"].is_floating_point():
        options["mask"] = options["mask"].float()
    exact = sdp(q.float(), k.float(), v.float(), backend="torch", **options)
    assert (out.shape, out.dtype) == (q.shape, q.dtype)
    assert errors(out, exact).max() <= budget.tolerance
    return out, exact, state.outcomes[0]


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_a_larger_budget_skips_more(device, dtype):
    densities = []
    for tolerance in (0.02, 0.05, 0.1, 0.3):
        out, exact, outcome = within(Budget(tolerance, GRID), *video(device, dtype=dtype))
        assert outcome.error == pytest.approx(errors(out, exact).item(), rel=0.3, abs=0.005)
        densities.append(outcome.density)
    assert densities == sorted(densities, reverse=True)
    assert densities[-1] < 0.6


@pytest.mark.parametrize("tolerance", [0.02, 0.1])
@pytest.mark.parametrize("kind", HARD_INPUTS)
def test_hard_inputs(device, kind, tolerance):
    within(Budget(tolerance, GRID), *HARD_INPUTS[kind](*video(device), torch.Generator(device).manual_seed(0)))


def test_sinks_are_kept_where_they_matter(device):
    q, k, v = video(device)
    sinks = torch.tensor([100, 1700], device=device)
    q[..., 0], k[..., 0] = 16, 0
    k[:, sinks, :, 0] = 6
    with mock.patch.object(stages, "unpack", wraps=stages.unpack) as unpack:
        assert within(Budget(0.1, GRID), q, k, v)[2].density < 0.7
    job, _, attended = unpack.call_args_list[0].args
    index, counts = attended.selection[:2]
    listed = index.where(torch.arange(index.shape[3], device=device) < counts[..., 1:], -1)
    blocks = job.layout.k_order[:TOKENS].argsort()[sinks] // 64
    assert (listed[..., None] == blocks).any(3).float().mean() > 0.9


@pytest.mark.parametrize("changed", ["both", "query", "key"])
@pytest.mark.parametrize("count", [2, 16, 128])
def test_queries_that_match_a_distant_key_are_found(device, count, changed):
    inputs = distant_keys(*video(device), torch.Generator(device).manual_seed(count), count, changed=changed)
    out, exact, outcome = within(Budget(0.05, GRID), *inputs)
    # No sample can tell a call's error more finely than one spoiled row's, which counts among so few.
    true, one_row = errors(out, exact).item(), 2 / (TOKENS * 4)
    assert outcome.error == pytest.approx(true, rel=0.3) or abs(outcome.error**2 - true**2) < one_row


@pytest.mark.parametrize(("seed", "count"), [(0, 128), (1, 16), (1, 32)])
def test_distant_keys_among_tokens_that_attend_only_to_their_neighbours(device, seed, count):
    """Here nothing else is lost by skipping, so no sampled row gives a hint."""
    grid, rng = (8, 24, 24), torch.Generator().manual_seed(seed)
    places = torch.cartesian_prod(*map(torch.arange, grid)).float()
    angles = torch.einsum("nc,hcd->nhd", places, torch.randn(2, 3, 32, generator=rng) / 4)
    waves, noise = torch.cat((angles.cos(), angles.sin()), -1) * 1.9, torch.randn(3, 1, 4608, 2, 64, generator=rng)
    inputs = distant_keys(waves + 0.3 * noise[0], waves + 0.3 * noise[1], noise[2] + waves / 2, rng, count)
    out, exact, outcome = within(Budget(0.05, grid), *(x.to(device).half() for x in inputs))
    assert outcome.density < 0.7
    assert outcome.error == pytest.approx(errors(out, exact).item(), rel=0.3, abs=0.005)


def test_a_device_where_it_would_not_pay_runs_exact(device):
    with mock.patch.object(control, "timed", return_value=Costs(0.5, 0.4, 0.8)):
        assert "too small" in within(Budget(0.1, GRID), *video(device))[2].reason
    with mock.patch.object(control, "timed", return_value=Costs(0.05, 0.3, 1)):
        assert "nothing to gain" in within(Budget(0.03, GRID), *video(device))[2].reason
        assert within(Budget(0.3, GRID), *video(device))[2].reason is None


def test_a_call_with_no_room_for_the_copies_runs_exact(device):
    with mock.patch.object(stages, "pack", side_effect=torch.OutOfMemoryError):
        assert "too little memory" in within(Budget(0.1, GRID), *video(device))[2].reason


def test_planning_in_bf16_as_on_a_gpu(device):
    with (
        mock.patch.object(stages, "pooled_dtype", return_value=torch.bfloat16),
        mock.patch.object(check, "passes_for", return_value=check.REFERENCE),
    ):
        assert within(Budget(0.1, GRID), *video(device))[2].density < 0.8


def test_the_default_dtype_and_device_change_nothing(device):
    inputs = video(device)
    before = sdp(*inputs, tolerance=0.1, grid=(5, 25, 18), backend=kernel(inputs[0]))
    torch.set_default_dtype(torch.float64)
    try:
        with torch.device("meta"):
            after = sdp(*inputs, tolerance=0.1, grid=(5, 25, 18), backend=kernel(inputs[0]))
    finally:
        torch.set_default_dtype(torch.float32)
    assert torch.equal(before, after)


def test_each_sample_has_its_own_budget_and_results_repeat(device):
    alone = video(device)
    q, k, v = (torch.cat((x, torch.randn_like(x) * size)) for x, size in zip(alone, (1, 1, 1000), strict=True))
    state = torch.get_rng_state()
    out = within(Budget(0.1, GRID), q, k, v)[0]
    assert torch.equal(out[:1], sdp(*alone, tolerance=0.1, grid=GRID, backend=kernel(q)))
    assert torch.equal(state, torch.get_rng_state())


@pytest.mark.parametrize("start", [0, 70])
def test_text_rows_and_keys_stay_exact(device, start):
    def with_text(x):
        text = x[:, torch.randperm(TOKENS)[:70]]
        return torch.cat((text[:, :start], x, text[:, start:]), dim=1)

    q, k, v = map(with_text, video(device))
    text = slice(0, 70) if start else slice(TOKENS, None)
    mask = torch.ones(TOKENS + 70, dtype=torch.bool, device=device)
    mask[text][50:] = False
    v[:, ~mask] = 1e4
    out, exact, outcome = within(Budget(0.1, GRID, start), q, k, v, mask=mask)
    assert outcome.density < 0.8
    assert errors(out[:, text], exact[:, text]) < 0.004


@pytest.mark.parametrize("kind", ["padding", "block causal", "causal", "additive", "empty rows"])
def test_masks_keep_their_meaning(device, kind):
    q, k, v = video(device, dtype=torch.float16)
    frame = torch.arange(TOKENS, device=device) // 450
    allowed = frame != 3
    v[:, ~allowed] = 1 if "causal" in kind else 1e4
    options = {
        "padding": {"mask": allowed},
        "block causal": {"mask": frame[:, None] >= frame},
        "causal": {"causal": True},
        "additive": {"mask": allowed.half().log() - (frame == 1).half()},
        "empty rows": {"mask": allowed[:, None] & allowed},
    }[kind]
    out, exact, outcome = within(Budget(0.2, GRID), q, k, v, **options)
    assert outcome.density < 1
    assert out[exact.eq(0).all(-1)].eq(0).all()


def test_padding_keys_cost_no_sparsity(device):
    q, k, v = video(device)
    q *= 0.1
    padded = within(Budget(0.05), q, k, v, mask=torch.arange(TOKENS, device=device) < 2048)[2]
    assert padded.density < within(Budget(0.05), q, k[:, :2048], v[:, :2048])[2].density + 0.1


@settings(max_examples=8)
@given(st.integers(256, 900), st.integers(256, 900), st.sampled_from([8, 64, 72]), st.sampled_from([1, 2, 4]))
def test_any_shape(device, queries, keys, dim, kv_heads):
    q, k, v = (x[..., torch.arange(dim) % 64] for x in video(device))
    within(Budget(0.2), q[:, :queries], k[:, :keys, :kv_heads], v[:, :keys, :kv_heads])


def rosy_curves(factor):
    def prepare(*arguments, honest=stages.prepare):
        prepared = honest(*arguments)
        prepared.curves.table[:, :-1, 3] *= factor
        return prepared

    return mock.patch.object(stages, "prepare", prepare)


def test_the_check_catches_curves_that_are_wrong(device):
    with rosy_curves(1e-4):
        assert within(Budget(0.05, GRID), *video(device))[2].reason is None
    for tolerance in (0.03, 0.1):
        with rosy_curves(0):
            outcome = within(Budget(tolerance, GRID), *video(device))[2]
        assert (outcome.density, outcome.reason) == (pytest.approx(1), None)


def test_one_head_of_vast_scores_leaves_the_others_their_gain(device):
    q, k, v = video(device)
    q[:, :, 0] *= 64
    assert within(Budget(0.2, GRID), q, k, v)[2].density < 0.8


def test_the_estimate_allows_for_the_rows_that_the_check_mends(device):
    q, k, v = video(device)

    def unpack(*arguments, honest=stages.unpack):
        unpacked = honest(*arguments)
        unpacked.out.copy_(sdp(q, k, v, backend=kernel(q)) * 1.125)
        return unpacked

    with (
        mock.patch.object(stages, "unpack", unpack),
        mock.patch.object(stages, "CHECKED_SHARE", 0.15),
        mock.patch.object(control, "STANDARD_ERRORS", 0),
    ):
        out, exact, outcome = within(Budget(0.11, GRID), q, k, v)
    assert errors(out, exact) < 0.09
    assert outcome.error == pytest.approx(errors(out, exact).item(), rel=0.05)


def test_an_error_that_more_blocks_cannot_mend_makes_the_call_exact(device):
    def pack(*arguments, honest=stages.pack):
        packed = honest(*arguments)
        packed.v.mul_(1.3)
        return packed

    with mock.patch.object(stages, "pack", pack):
        assert "failed its error check" in within(Budget(0.1, GRID), *video(device))[2].reason


@pytest.mark.parametrize("tolerance", [0.008, 0.035])
@pytest.mark.parametrize("size", [30, 1000])
def test_scores_so_large_that_rounding_changes_which_key_wins(device, size, tolerance):
    q, k, v = video(device, dtype=torch.float16)
    within(Budget(tolerance, GRID), q.float().mul(size).half(), (k.float() * 1.001).half(), v)


def test_a_failed_check_adds_blocks_and_repeats_none(device):
    inputs = video(device)
    backend = backends.get(kernel(inputs[0]))
    with rosy_curves(0.1), mock.patch.object(backend, "run", wraps=backend.run) as run:
        outcome = within(Budget(0.1, GRID), *inputs)[2]
    lists = [call.blocks for (call,), _ in run.call_args_list if call.q.shape[1] == TOKENS]
    assert len(lists) > 1
    assert outcome.reason is None
    visits = sum(blocks.counts[..., 1].sum().item() for blocks in lists)
    assert visits / lists[0].index.numel() == pytest.approx(outcome.density, abs=0.05)


@pytest.mark.parametrize("which", range(3))
def test_nan_reaches_the_output_as_in_exact_attention(device, which):
    inputs = video(device)
    inputs[which][0, 77, 1, 3] = torch.nan
    out, exact = (sdp(*inputs, tolerance=tolerance, backend=kernel(inputs[0])) for tolerance in (0.1, 0))
    assert torch.equal(out.isnan(), exact.isnan())


def test_zeros(device):
    q = torch.zeros(1, 512, 2, 64, dtype=torch.bfloat16, device=device)
    assert sdp(q, q, q, tolerance=0.1, backend=kernel(q)).eq(0).all()


def test_calls_that_cannot_gain_are_exact(device):
    q, k, v = video(device)
    name = kernel(q)
    exact = sdp(q, k, v, backend=name)
    assert torch.equal(sdp(q, k, v, tolerance=0.001, backend=name), exact)
    assert torch.equal(sdp(q, k, v, tolerance=0.1, return_lse=True, backend=name)[0], exact)
    assert torch.equal(sdp(q[:, :128], k, v, tolerance=0.1, backend=name), exact[:, :128])
    assert torch.equal(sdp(q.requires_grad_(), k, v, tolerance=0.1, backend=name), exact)


@pytest.mark.parametrize("name", ["xe", "triton"])
def test_the_gpu_kernels_serve_a_tolerance(device, name):
    if reason := backends.get(name).missing(device):
        pytest.skip(reason)
    if name == "triton" and device.type == "cpu":
        pytest.skip("Triton's interpreter gets bf16 wrong")
    q, k, v = (x[:, :900, :1] for x in video(device))
    state = Listener(Budget(0.3))
    out, _ = attend(q, k, v, backend=name, state=state)
    assert state.outcomes[0].precision == "int8"
    assert 0.005 < errors(out, sdp(q, k, v, backend="torch")) <= 0.3


def test_inputs_that_int8_would_spoil_stay_in_16_bits(device):
    name = "xe" if device.type == "cpu" else "triton"
    if reason := backends.get(name).missing(device):
        pytest.skip(reason)
    q, k, v = (x[:, :900, :1] for x in video(device))
    # Every row attends to its own token's key and to those of its neighbours, by scores that differ little.
    wave = torch.arange(900, device=device)[None, :, None] * (math.pi / 900)
    q[..., 0], q[..., 1], k[..., 0], k[..., 1] = [400 * f(wave) for f in (torch.cos, torch.sin)] * 2
    state = Listener(Budget(0.2))
    out, _ = attend(q, k, v, backend=name, state=state)
    assert (state.outcomes[0].precision, state.outcomes[0].reason) == ("16-bit", None)
    assert errors(out, sdp(q.float(), k.float(), v.float())) <= 0.2
