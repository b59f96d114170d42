import math
from types import SimpleNamespace

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from lightx2v_xpu.steps import Skipper, Tally


def schedule(steps, shift=3.0):
    return [shift * x / (1 + (shift - 1) * x) for x in torch.linspace(1, 0, steps + 1, dtype=torch.float64).tolist()]


def wave(level, speed=2.0):
    return torch.tensor([[math.cos(speed * level), math.sin(speed * level)]])


def run(model, steps=40, limit=0.03, shift=3.0, **options):
    """The tally, and each step's output and true output."""
    levels, tally = schedule(steps, shift), Tally()
    skipper = Skipper(levels, limit, tally, **options)
    outputs = [skipper(step, None, lambda level=level: model(level)) for step, level in enumerate(levels[:-1])]
    return tally, torch.stack(outputs), torch.stack([model(level) for level in levels[:-1]])


@given(st.integers(1, 80), st.floats(0.001, 0.9), st.floats(1, 12), st.floats(0, 6))
def test_the_ends_and_short_runs_are_computed_and_every_guess_is_measured(steps, limit, shift, speed):
    tally, outputs, truth = run(lambda level: wave(level, speed), steps, limit, shift)
    assert sorted(tally.computed + tally.skipped) == list(range(steps))
    assert {0, steps - 1} <= {*tally.computed}
    assert steps >= 10 or torch.equal(outputs, truth)
    assert len(tally.errors) == len(tally.skipped)


@pytest.mark.parametrize("limit", [0.003, 0.03, 0.08])
def test_guesses_keep_to_the_limit_and_the_tally_tells_their_error(limit):
    tally, outputs, truth = run(wave, limit=limit)
    errors = (outputs - truth).norm(dim=(1, 2))[tally.skipped]
    # The wave's curvature is 2, so a guess one step beyond two neighbours misses by 2 * 2 * step**2.
    assert len(tally.skipped) >= sum(4 * torch.tensor(schedule(40)).diff() ** 2 < limit) // 2 > 0
    assert errors.max() <= 1.1 * limit
    torch.testing.assert_close(torch.tensor(tally.errors), errors, rtol=0.1, atol=1e-5)


def test_computed_steps_make_up_for_the_guesses():
    tally, outputs, truth = run(lambda level: torch.tensor([[math.exp(level)]]))
    drift = (outputs - truth).flatten() * torch.tensor(schedule(40)).diff()
    assert drift.sum().abs() < 0.2 * drift[tally.skipped].sum().abs()


@pytest.mark.parametrize("spoiled", [lambda: torch.randn(1, 2), lambda: torch.full((1, 2), torch.nan)])
def test_one_unpredictable_sample_in_a_batch_keeps_every_step(spoiled):
    tally, *_ = run(lambda level: torch.cat([1e3 * wave(level), spoiled()]))
    assert not tally.skipped


def test_branches_keep_their_own_past_in_any_order_and_skip_together():
    levels, tally, speeds = schedule(40), Tally(), {"positive": 1.0, "negative": -6.0}
    skipper = Skipper(levels, 0.01, tally)
    for step, level in enumerate(levels[:-1]):
        for name in sorted(speeds, reverse=step % 2):
            truth = wave(level, speeds[name])
            (output,) = skipper(step, {"prompt": torch.tensor(speeds[name])}, lambda truth=truth: (truth,))
            assert (output - truth).norm() < 0.1
    assert tally.skipped
    assert tally.skipped[::2] == tally.skipped[1::2]


def test_a_new_conditioning_is_computed_at_once():
    levels, (quiet, *_) = schedule(40), run(wave)
    change, options, tally = quiet.skipped[5], {"scale": 1.0}, Tally()
    skipper = Skipper(levels, 0.03, tally)
    for step in range(change + 1):
        options["scale"] = -1.0 if step == change else 1.0
        output = skipper(step, options, lambda step=step: options["scale"] * wave(levels[step]))
    assert tally.skipped == quiet.skipped[:5]
    assert torch.equal(output, -wave(levels[change]))


@pytest.mark.parametrize(
    ("levels", "conditioning", "result"),
    [
        ([level for level in schedule(20) for _ in range(2)], None, wave(0)),
        (schedule(20), SimpleNamespace(cache=[]), wave(0)),
        (schedule(20), None, (wave(0), SimpleNamespace(cache=[]))),
    ],
    ids=["levels repeat", "state goes in", "state comes out"],
)
def test_what_cannot_be_guessed_is_computed(levels, conditioning, result):
    skipper = Skipper(levels, 0.5, Tally())
    assert all(skipper(step, conditioning, lambda: result) is result for step in range(20))


@pytest.mark.parametrize(
    "levels", [[1 - level for level in schedule(40)], [*schedule(40)[:-1], schedule(40)[-2]]], ids=["Mochi", "Cosmos"]
)
def test_levels_may_rise_or_end_where_the_last_step_starts(levels):
    skipper = Skipper(levels, 0.03, Tally())
    outputs = [skipper(step, None, lambda level=level: wave(level)) for step, level in enumerate(schedule(40)[:-1])]
    tally, usual, _ = run(wave)
    assert skipper.tally.skipped == tally.skipped
    torch.testing.assert_close(torch.stack(outputs)[:-1], usual[:-1])


def test_another_rank_can_refuse():
    tally, outputs, truth = run(wave, agree=lambda wish: False)
    assert not tally.skipped
    assert torch.equal(outputs, truth)
