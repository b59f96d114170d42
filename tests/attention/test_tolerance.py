"""`tolerance=`: the true error over all rows stays within the budget, whatever the input."""

import math
from functools import cache
from unittest import mock

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from lightx2v_xpu import backends, sdp
from lightx2v_xpu.attention.approx import (
    audit,
    control,
    forecast,
    limits,
    listing,
    packing,
    parts,
    pooling,
    probe,
    replay,
    sparse,
    sums,
    unpacking,
)
from lightx2v_xpu.attention.approx.order import compact_order, touching_blocks
from lightx2v_xpu.attention.approx.slots import InPlace
from lightx2v_xpu.attention.layer_state import Budget
from lightx2v_xpu.attention.masks import BlockMap
from lightx2v_xpu.attention.op import attend
from lightx2v_xpu.backends.contract import Call, Result
from lightx2v_xpu.bench.hard_inputs import HARD_INPUTS
from lightx2v_xpu.bench.workload import video_qkv
from tests.attention.listener import Listener

pytestmark = pytest.mark.usefixtures("small_calls_gain")
GRID = (5, 18, 25)
TOKENS = 5 * 18 * 25
# A GPU makes its estimates in bf16.
ESTIMATES = {"rtol": 2e-2, "atol": 2e-2} if torch.accelerator.is_available() else {"rtol": 2e-3, "atol": 2e-3}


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
    site = Listener(budget)
    out, _ = attend(q, k, v, backend=kernel(q), state=site, **options)
    if "mask" in options and options["mask"].is_floating_point():
        options["mask"] = options["mask"].float()
    exact = sdp(q.float(), k.float(), v.float(), backend="torch", **options)
    assert (out.shape, out.dtype) == (q.shape, q.dtype)
    assert errors(out, exact).max() <= budget.tolerance
    return out, exact, site.outcomes[0]


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_a_larger_budget_skips_more(device, dtype):
    densities = []
    for tolerance in (0.035, 0.05, 0.1, 0.3):
        out, exact, outcome = within(Budget(tolerance, GRID), *video(device, dtype=dtype))
        # The estimate is from a sample, which seldom holds one of the ten worst rows.
        by_row = (out - exact).square().sum(-1).flatten().sort().values / exact.square().sum()
        assert 0.7 * by_row[:-10].sum().sqrt() - 0.005 < outcome.error < 1.3 * by_row.sum().sqrt() + 0.005
        densities.append(outcome.density)
    # A failed audit adds blocks, as at 0.05 in int8, so budgets that are close need not be in order.
    assert densities[0] > densities[2] > densities[3]
    assert densities[-1] < 0.6


@pytest.mark.parametrize("tolerance", [0.035, 0.1])
@pytest.mark.parametrize("kind", HARD_INPUTS)
def test_hard_inputs(device, kind, tolerance):
    within(Budget(tolerance, GRID), *HARD_INPUTS[kind](*video(device), torch.Generator(device).manual_seed(0)))


def test_sinks_are_kept_where_they_matter(device):
    q, k, v = video(device)
    sinks = torch.tensor([100, 1700], device=device)
    q[..., 0], k[..., 0] = 16, 0
    k[:, sinks, :, 0] = 6
    with mock.patch.object(control, "complete", wraps=control.complete) as complete:
        assert within(Budget(0.1, GRID), q, k, v)[2].density < 0.7
    packed, chosen = complete.call_args_list[0].args[:2]
    assert chosen.skip[:, :, packed.order.argsort()[sinks] // 64].float().mean() < 0.1


def test_a_kernel_too_fast_to_gain_runs_exact(device):
    inputs = video(device)
    variant = backends.get(kernel(inputs[0])).describe(inputs[0].device)
    with mock.patch.dict(limits.MIN_TOKENS_BY_KERNEL, {(variant, torch.bfloat16): TOKENS + 1}):
        assert "too small" in within(Budget(0.1, GRID), *inputs)[2].reason
        assert within(Budget(0.1, GRID), *video(device, dtype=torch.float16))[2].reason is None


def test_the_gpu_way_of_planning(device):
    with (
        mock.patch.dict(probe.BUSY_TILES, cpu=24),
        mock.patch.dict(parts.CHUNK_ELEMENTS, cpu=2**26),
        mock.patch.object(packing, "estimating_dtype", return_value=torch.bfloat16),
        mock.patch.object(sparse, "estimating_dtype", return_value=torch.bfloat16),
    ):
        assert within(Budget(0.1, GRID), *video(device))[2].density < 0.8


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


def rosy_forecast(factor):
    def rosy(*arguments):
        found, honest = forecast.forecast(*arguments)
        return found, honest._replace(error=honest.error * factor)

    return mock.patch.object(control, "forecast", rosy)


def test_the_audit_catches_a_forecast_that_is_wrong(device):
    with rosy_forecast(1e-4):
        outcome = within(Budget(0.035, GRID), *video(device))[2]
    assert outcome.reason is None
    assert outcome.density > 0.7


def test_one_head_of_vast_scores_leaves_the_others_their_gain(device):
    q, k, v = video(device)
    q[:, :, 0] *= 64
    assert within(Budget(0.2, GRID), q, k, v)[2].density < 0.8


def test_later_rounds_of_an_audit_allow_for_the_rows_they_mend(device):
    q, k, v = video(device)
    exact = sdp(q, k, v, backend=kernel(q))
    out = exact * 1.125
    size = out[0].float().square().sum(-1).T
    risks = audit.Risks(torch.stack((size, size * 0)), None, *torch.ones(2, 4, device=device), TOKENS)
    with mock.patch.object(audit, "ROUNDS", ((1, 1e3), (2, 1e3), (4, 1e3))):
        found = audit.audit(replay.Graphs(), backends.get(kernel(q)), Call(q, k, v, 0.125), None, out, risks, 0.1)
    left = errors(out, exact).item() / 1.125
    assert left < 0.08
    assert found.error == pytest.approx(left, rel=0.05)


def test_an_error_that_more_blocks_cannot_mend_makes_the_call_exact(device):
    q, k, v = video(device, dtype=torch.float16)
    # With scores this large, packing to bf16 changes which key wins, and no forecast looks at that.
    q, k = q.float().mul(1000).half(), (k.float() * 1.001).half()
    with mock.patch.object(control, "WORTH_TRYING", 2):
        assert "failed its error check" in within(Budget(0.035, GRID), q, k, v)[2].reason


def test_a_failed_audit_adds_blocks_and_repeats_none(device):
    inputs = video(device)
    backend = backends.get(kernel(inputs[0]))
    with rosy_forecast(0.1), mock.patch.object(backend, "run", wraps=backend.run) as run:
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
    assert "too few rows" in within(Budget(0.03, GRID), q, k, v)[2].reason
    with (
        mock.patch.dict(limits.BRIEF_FLOPS, {device.type: math.inf}),
        mock.patch.object(limits, "MIN_ROWS_WORTH", 0),
        mock.patch.object(control, "forecast") as plans,
    ):
        assert torch.equal(sdp(q, k, v, tolerance=0.019, backend=name), exact)
    assert not plans.called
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
    site = Listener(Budget(0.3))
    out, _ = attend(q, k, v, backend=name, state=site)
    assert site.outcomes[0].precision == "int8"
    assert 0.005 < errors(out, sdp(q, k, v, backend="torch")) <= 0.3


@pytest.mark.parametrize(
    ("int8_error", "skipped", "precision", "runs"),
    [(0, 1, "int8", 1), (1, 1, "16-bit", 2), (1, 0, "16-bit", 1)],
    ids=["won", "the plan is 16-bit", "there is no plan"],
)
def test_starting_before_the_plan_is_read_changes_nothing(device, int8_error, skipped, precision, runs):
    def steered(*arguments):
        found, honest = forecast.forecast(*arguments)
        return found, honest._replace(int8_error=honest.int8_error + int8_error, skipped=honest.skipped * skipped)

    name = "xe" if device.type == "cpu" else "triton"
    backend = backends.get(name)
    if reason := backend.missing(device):
        pytest.skip(reason)
    q, k, v = (x[:, :1300, :1] for x in video(device))
    site, outs = Listener(Budget(0.3)), []
    for limit in (0, math.inf):
        with (
            mock.patch.dict(limits.BRIEF_FLOPS, {device.type: limit}),
            mock.patch.object(replay, "LARGEST_INPUTS", 0),
            mock.patch.object(control, "forecast", steered),
            mock.patch.object(backend, "run", wraps=backend.run) as run,
        ):
            outs.append(attend(q, k, v, backend=name, state=site)[0])
    assert torch.equal(*outs)
    assert site.outcomes[0] == site.outcomes[1]
    assert site.outcomes[0].precision == precision
    lists = [call.blocks for (call,), _ in run.call_args_list if call.blocks and call.q.shape[1] == 1300]
    assert len(lists) == runs
    assert lists[0].counts.any() == (precision == "int8")


@pytest.mark.parametrize(("scale_rows", "dim"), [(0, 8), (0, 72), (0, 128), (1, 72), (64, 72), (1, 128), (64, 256)])
def test_the_fused_pass_packs_what_pytorch_does(device, scale_rows, dim):
    pytest.importorskip("triton")
    x = InPlace(torch.randn(1, 150, 2, 3, dim, device=device).half()[:, :, :, 1])
    order = torch.randperm(150, device=device)
    centre, weights = torch.rand(2, 4, dim, device=device)
    # fp16, because Triton's interpreter gets bf16 wrong.
    plain = packing.blank(x.tensor, 4, 150, scale_rows, sketched=not scale_rows)
    plain = plain._replace(rows=plain.rows.half())
    fused = packing.Packed(*(None if part is None else torch.zeros_like(part) for part in plain))
    with mock.patch.object(packing, "rotation", return_value=packing.rotation(dim, device).half()):
        packing.fill(plain, x, order, centre, weights)
        packing.fill_fused(fused, x, order, centre, weights)
    torch.testing.assert_close(fused[:3], plain[:3])
    torch.testing.assert_close(fused.sketch, plain.sketch, **ESTIMATES)
    if scale_rows:
        # PyTorch rotates in 16 bits, and so now and then rounds the other way.
        torch.testing.assert_close(fused.scales, plain.scales, rtol=2e-3, atol=0)
        assert (fused.int8 - plain.int8).abs().max() <= 1
        assert (fused.int8 != plain.int8).float().mean() < 0.03


def test_the_fused_pass_follows_a_tensor_that_has_moved(device):
    pytest.importorskip("triton")
    moved, recorded = torch.randn(2, 1, 128, 2, 64, device=device).half()
    packed = packing.blank(moved, 2, 128, 0, sketched=False)._replace(rows=torch.zeros_like(moved[0]).view(2, 128, 64))
    shift = torch.tensor(-moved.numel(), device=device)
    packing.fill_fused(packed, InPlace(recorded, shift), torch.arange(128, device=device))
    assert torch.equal(packed.rows, moved[0].transpose(0, 1))


@pytest.mark.parametrize("dim", [64, 72, 112])
def test_int8_scores_survive_a_large_channel(device, dim):
    q, k = torch.randn(2, 1, 256, 1, dim, device=device).bfloat16()
    k[..., 5] *= 30
    packed = packing.pack_call(packing.Unread.of(Call(q, k, k, 1.0)), None, int8=True)
    rounded_q, rounded_k = (
        x.int8[0] * x.scales[0].repeat_interleave(256 // x.scales.shape[1])[:, None] for x in packed[:2]
    )
    exact = packed.q.rows[0].float() @ packed.k.rows[0].float().T
    # Unrotated, one step of int8 would be most of an ordinary channel's size, and the error over 0.04.
    assert errors((rounded_q @ rounded_k.T)[None], exact[None]) < 0.03


def both_ways(module, compute):
    """What `compute` gives in Triton, and in PyTorch."""
    pytest.importorskip("triton")
    results = []
    for fuses in (True, False):
        with mock.patch.object(module, "fuses", return_value=fuses):
            results.append(compute())
    return results


def packed_noise(device, keys, dim):
    q, k, v = (torch.randn(1, n, 3, dim, device=device).half() for n in (700, keys, keys))
    packed = packing.pack_call(packing.Unread.of(Call(q, k, v, 0.2)), None, int8=False)
    # fp16 rows, because Triton's interpreter gets bf16 wrong.
    return packing.Packing(*(x._replace(rows=x.rows.half()) for x in packed[:3]), *packed[3:]) if q.is_cpu else packed


SIZES = pytest.mark.parametrize(("keys", "dim"), [(640, 64), (1100, 72), (9000, 128), (70, 8)])


@SIZES
def test_the_fused_pass_pools_as_pytorch_does(device, keys, dim):
    packed = packed_noise(device, keys, dim)._replace(scale=-0.7)
    fused = both_ways(pooling, lambda: pooling.pooled_attention(packed))[0]
    plain = torch.empty_like(fused)
    pooling.fill(plain, packed._replace(k=packed.k._replace(means=packed.k.means.float())))
    torch.testing.assert_close(fused, plain, rtol=ESTIMATES["rtol"], atol=0)


@SIZES
def test_the_fused_passes_rehearse_as_pytorch_does(device, keys, dim):
    packed, rows = packed_noise(device, keys, dim), torch.randperm(700, device=device)[:70]
    fused = both_ways(sums, lambda: sums.block_sums(packed, rows))[0]
    in_fp32 = packed._replace(v=packed.v._replace(sketch=packed.sketch.float()))
    with mock.patch.object(sums, "fuses", return_value=False):
        torch.testing.assert_close(fused, sums.block_sums(in_fp32, rows), check_dtype=False, **ESTIMATES)

    true, guessed, tilts, importance = torch.rand(4, *fused.log_mass.shape, device=device)
    importance[..., 0] = torch.inf
    blocks = sums.Blocks(true / keys**0.5, fused.values, guessed / keys**0.5, fused.values[:, :1], tilts, importance)
    threshold = torch.rand(3, 20, device=device)
    torch.testing.assert_close(*both_ways(sums, lambda: sums.level_sums(blocks, threshold)), **ESTIMATES)


@pytest.mark.parametrize(("count", "shared"), [(5, (1, 1)), (70, (1, 4)), (1100, (3, 4))])
def test_the_fused_pass_lists_what_pytorch_does(device, count, shared):
    visited, whole = torch.rand(2, *shared, count, device=device) < 0.7
    skip = torch.rand(3, 4, count, device=device) < torch.tensor([0, 0.5, 0.9, 1], device=device)[:, None]
    call = Call(*torch.empty(3, 1, 512, 3, 8), 1.0)
    fused, plain = both_ways(listing, lambda: listing.kept_blocks(BlockMap(visited, whole & visited), skip, call))
    assert torch.equal(fused.counts, plain.counts)
    listed = torch.arange(count, device=device) < plain.counts[..., 1:]
    assert torch.equal(fused.index[listed], plain.index[listed])


def test_the_fused_pass_unpacks_what_pytorch_does(device):
    packed = packed_noise(device, 70, 72)._replace(grid=(7, 10, 10))
    kept = Result(torch.randn(1, 700, 3, 72, device=device).half(), torch.randn(1, 700, 3, device=device))
    rest = unpacking.StandIns(*(torch.randn(3, *shape, device=device) for shape in ((6, 72), (6, 72), (6,), (768,))))
    kept.out[:, 120:140], kept.lse[:, 120:140], rest.offset[:, 1] = 0, -torch.inf, -torch.inf
    fused, plain = both_ways(unpacking, lambda: unpacking.unpack(kept, rest, packed, torch.float16))
    torch.testing.assert_close(fused, plain, rtol=1e-3, atol=1e-5)


@given(st.tuples(st.integers(1, 6), st.integers(1, 20), st.integers(1, 20)))
def test_the_order_holds_every_token_once_and_a_block_touches_itself(grid):
    order = compact_order(grid, torch.device("cpu"))
    assert sorted(order.tolist()) == list(range(grid[0] * grid[1] * grid[2]))
    place = torch.arange(len(order))
    assert touching_blocks(grid, torch.device("cpu"))[place // 128, place // 64].all()


def test_blocks_are_compact_boxes():
    places = torch.stack(torch.unravel_index(compact_order((21, 30, 52), torch.device("cpu")), (21, 30, 52)))
    blocks = places[:, : 511 * 64].unflatten(1, (511, 64))
    assert (blocks.amax(2) - blocks.amin(2)).max() <= 8
