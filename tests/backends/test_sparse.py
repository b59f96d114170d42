"""The passes around a sparse call: what the reference promises, and that Triton's kernels do the same."""

import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from lightx2v_xpu.attention.layer_state import Budget
from lightx2v_xpu.attention.sparse import check, stages
from lightx2v_xpu.attention.sparse.layout import lay_out
from lightx2v_xpu.backends.contract import Call
from lightx2v_xpu.backends.sparse import Passes
from lightx2v_xpu.backends.sparse_contract import COLUMNS, LEVELS, Curves, Draw, Limits, Plan
from lightx2v_xpu.backends.triton.sparse import TritonPasses
from tests.backends.targets import CPU, GPU

DEVICE = GPU or CPU
IMPLEMENTATIONS = [
    Passes(),
    pytest.param(TritonPasses(), marks=pytest.mark.skipif(bool(TritonPasses().missing(DEVICE)), reason="no Triton")),
]
each_implementation = pytest.mark.parametrize("passes", IMPLEMENTATIONS, ids=["reference", "triton"])


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize(
    ("dim", "int8", "keys"), [(8, True, 640), (72, True, 1100), (128, True, 300), (256, True, 300), (64, False, 700)]
)
@pytest.mark.parametrize("passes", IMPLEMENTATIONS[1:], ids=["triton"])
def test_the_fused_passes_compute_what_the_reference_does(passes, dim, int8, keys, monkeypatch):
    # A GPU pools in bf16, which the check on the user's device covers. In fp32 the bounds can be tight.
    monkeypatch.setattr(stages, "pooled_dtype", lambda _: torch.float32)
    monkeypatch.setenv("TRITON_F32_DEFAULT", "ieee")
    for name, mine, wanted in check.shadow(passes, check.Variant(torch.float16, dim, int8), DEVICE, keys):
        if wanted.dtype == torch.int8:  # Now and then a value rounds the other way.
            assert (mine - wanted).abs().max() <= 1
            assert (mine != wanted).float().mean() < 0.03
        elif name.startswith("pack") or not wanted.is_floating_point():
            torch.testing.assert_close(mine, wanted, msg=lambda text, name=name: f"{name}: {text}")
        elif name.startswith("unpack"):
            torch.testing.assert_close(
                mine, wanted, rtol=1e-3, atol=1e-5, msg=lambda text, name=name: f"{name}: {text}"
            )
        else:
            assert check.distance(mine, wanted) < 2e-3, name


@pytest.mark.parametrize("dim", [64, 72, 112])
def test_int8_scores_survive_a_large_channel(dim):
    q, k = torch.randn(2, 1, 256, 1, dim).bfloat16()
    k[..., 5] *= 30
    call = Call(q, k, k, 1.0)
    moments = stages.moments_of(call)
    packed = stages.pack(stages.Job(call, lay_out(call, Budget()), None, Passes()), moments, int8=True)
    rounded = (packed.q[0] * packed.q_scales[0, :, None]) @ (
        packed.k[0] * packed.k_scales[0].repeat_interleave(64)[:, None]
    ).T
    exact = q[0, :, 0].float() @ (k[0, :, 0].float() - moments.k_mean).T
    # Unrotated, one step of int8 would be most of an ordinary channel's size, and the error over 0.04.
    assert (rounded - exact).norm() / exact.norm() < 0.03


@each_implementation
@given(st.integers(0, 2**31), st.sampled_from([1, 5, 17]), st.floats(0.01, 0.5), st.booleans())
def test_a_plan_stays_within_its_error_and_no_head_could_go_further(passes, seed, heads, tolerance, retry):
    rng = torch.Generator().manual_seed(seed)
    table = torch.zeros(heads, LEVELS + 1, COLUMNS)
    table[:, 1:-1, 2:] = torch.rand(heads, LEVELS - 1, 2, generator=rng).cumsum(1) ** torch.tensor([1, 3]) / LEVELS
    table[:, -1] = torch.tensor([1, 1000, 0.01, 0])
    earlier = torch.randint(LEVELS, (heads,), generator=rng) if retry else torch.full((heads,), LEVELS)
    plan = Plan(torch.empty(3, heads, dtype=torch.int64, device=DEVICE), torch.empty(heads + 2, 2, device=DEVICE))
    passes.choose_levels(plan, Curves(table.to(DEVICE)), Limits(tolerance**2, 0), earlier.to(DEVICE) if retry else None)
    (levels, covered, order), (floor, good) = plan.levels.cpu(), plan.figures[-2].tolist()
    errors, skipped = table[range(heads), levels, 3] / (1000 * heads), table[range(heads), levels, 2]
    assert good
    assert torch.equal(covered, earlier)
    assert (levels <= earlier).all()
    assert errors.sum() + floor <= tolerance**2 * (1 + 1e-5)
    assert skipped[order].tolist() == pytest.approx(sorted(skipped.tolist()), abs=1e-5)
    if heads == 1 and levels < min(earlier, LEVELS - 1):
        assert table[0, levels + 1, 3] / 1000 + floor > tolerance**2


@each_implementation
def test_drawn_rows_stand_for_all_and_hold_the_text_and_the_suspects(passes):
    risks = torch.rand(3, 8, 9000, device=DEVICE) ** 3
    risks[2, :, 100:110] = 1000
    draw = Draw(*(risks.new_empty(8, n, dtype=dtype) for n, dtype in ((900, torch.int64), (900, None), (3, None))))
    passes.draw_rows(draw, risks, slice(20, 9000), 0)
    assert all(len(set(rows)) == 900 and {*range(20), *range(100, 110)} <= set(rows) for rows in draw.rows.tolist())
    assert math.isclose(draw.sizes.sum(), risks[0].sum(), rel_tol=1e-4)
    assert math.isclose((risks[1].gather(1, draw.rows) / draw.chances).sum(), risks[1].sum(), rel_tol=0.03)
