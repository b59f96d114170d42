"""What a layer tells attention: the tolerance, the grid and where the video starts."""

import copy

import diffusers
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from lightx2v_xpu import enable_xpu_sdp, report
from lightx2v_xpu.attention.layer_state import Budget
from lightx2v_xpu.integration import running, watch
from lightx2v_xpu.integration.hooks import find
from lightx2v_xpu.integration.targets import attention_modules
from tests.integration.checks import error
from tests.integration.families import FAMILIES, GRID, TEXT, TOKENS, build, latents, wan_call, wan_pipeline
from tests.integration.plain import Plain, qkv

VIDEO = Budget(0.05, GRID)
SPECIAL = {
    "cogvideox": {VIDEO._replace(start=TEXT)},
    "easyanimate": {VIDEO._replace(start=TEXT)},
    "skyreels": {Budget(0.05, (6, *GRID[1:]))},
    "sana_video": set(),  # only its cross-attention uses SDPA
    "sana_wm": set(),
    "cosmos_3": {Budget(0.05)},
    "consisid": {VIDEO._replace(start=TEXT)},
    "framepack": {Budget(0.05, (1, 1, TOKENS + 30 + 9 + 4))},  # history joins the video outside the processor
    "minimax_h3": {Budget(0.05)},  # and so do text and audio here
    "latte": set(),  # no layer sees the whole video
}


@pytest.mark.parametrize("family", FAMILIES)
def test_the_video_is_found_and_all_else_is_exact(family, budgets):
    tiny = build(family)
    enable_xpu_sdp(tiny.model, tolerance=0.05, backend="cpu")
    tiny.run()
    assert {budget for *_, budget in budgets if budget.tolerance} == SPECIAL.get(family, {VIDEO})
    video = 0 if find(tiny.model, watch.Watch).grid is None else TOKENS
    for queries, keys, budget in budgets:
        assert bool(budget.tolerance) == (queries == keys >= video)


def test_the_grid_follows_each_forward_and_positional_arguments(budgets):
    tiny = build("wan", num_layers=1)
    enable_xpu_sdp(tiny.model, tolerance=0.05, backend="cpu")
    for frames in (4, 2):  # the first is also the number of channels
        tiny.model(latents(frames=frames).bfloat16(), tiny.inputs["timestep"], tiny.inputs["encoder_hidden_states"])
        assert budgets[-2][-1].grid == (frames, *GRID[1:])


def test_text_stays_exact_around_a_video_of_unknown_shape(budgets):
    def joint(*pieces):
        x = torch.cat(pieces, dim=-2)
        return torch.nn.functional.scaled_dot_product_attention(x, x, x)

    layer = Plain(joint)
    enable_xpu_sdp(layer, tolerance=0.05, backend="cpu")
    layer(*(qkv((1, 2, tokens, 64))[0] for tokens in (5, 40, 3)))
    assert budgets == [(48, 48, Budget(0.05, (1, 1, 40), 5))]


@pytest.mark.parametrize("family", ["cogvideox", "hunyuan"])
def test_a_joint_sequence_spends_its_budget_on_the_video_alone(family, small_calls_gain):
    """The layer's own processor, given tokens that attend to their neighbours in the video."""
    grid, tiny = (4, 16, 32), build(family)
    attention = next(module for name, module in attention_modules(tiny.model).items() if name.startswith("transformer"))
    for suffix in ("weight", "bias"):
        getattr(attention.to_k, suffix).copy_(getattr(attention.to_q, suffix))
    attention.norm_q.weight.fill_(2)
    position = torch.cartesian_prod(*map(torch.arange, grid)).float()
    width = attention.to_q.in_features
    video = (position @ torch.randn(3, width) / 4 + 6 * torch.rand(width)).sin()[None].bfloat16()
    prompt = torch.randn(1, TEXT, width).bfloat16()
    enable_xpu_sdp(tiny.model, backend="cpu")
    exact = attention(video, prompt)

    enable_xpu_sdp(tiny.model, backend="cpu", tolerance=0.1)
    find(tiny.model, watch.Watch).grid = grid
    ours = attention(video, prompt)
    (layer,) = (layer for layer in report(tiny.model).layers if layer.calls)
    assert layer.density < 0.8
    assert 0 < layer.error <= 0.1
    assert 0 < error(ours[0], exact[0]) <= 0.1
    assert error(ours[1], exact[1]) < torch.finfo(torch.bfloat16).eps / 2


@pytest.fixture
def spent(budgets, monkeypatch):
    """Generates, and tells for each step whether it was given the budget. A quarter of the steps are early."""
    monkeypatch.setattr("lightx2v_xpu.attention.layer.EXACT_SHARE", 0.25)

    def generate(pipe, count, stop=None, **changes):
        history = []

        def end_step(pipe, step, timestep, tensors):
            (tolerance,) = {budget.tolerance for queries, keys, budget in budgets if queries == keys}
            history.append(int(tolerance > 0))
            budgets.clear()
            pipe._interrupt = step == stop
            return tensors

        pipe(**wan_call((1, 2, 2), num_inference_steps=count, callback_on_step_end=end_step, **changes))
        return history

    return generate


def enabled(**options):
    pipe = wan_pipeline(**options)
    pipe.enable_xpu_sdp(tolerance=0.05, backend="cpu")
    return pipe


EIGHT = [0, 0, 1, 1, 1, 1, 1, 1]


@pytest.mark.parametrize("guidance", [1.0, 5.0])
@pytest.mark.parametrize("two_transformers", [False, True])
def test_early_steps_are_exact_in_every_generation(guidance, two_transformers, spent):
    pipe = enabled(two_transformers=two_transformers)
    for expected in (EIGHT, EIGHT, [0, 1, 1, 1], [0], [0, 1]):
        assert spent(pipe, len(expected), guidance_scale=guidance) == expected
    assert report(pipe).reasons["early steps run exact"]


def test_an_interrupted_generation_leaves_nothing_behind(spent):
    pipe = enabled()
    for stop in (0, 3):
        spent(pipe, 8, stop)
        assert spent(pipe, 8) == EIGHT


def test_a_step_cache_does_not_shift_the_steps(spent):
    pipe = enabled()
    pipe.transformer.enable_cache(diffusers.FirstBlockCacheConfig(threshold=10))
    assert spent(pipe, 8) == EIGHT


def test_a_scheduler_set_after_enabling(spent):
    pipe = enabled()
    pipe.scheduler = diffusers.UniPCMultistepScheduler(prediction_type="flow_prediction", use_flow_sigmas=True)
    assert spent(pipe, 8) == EIGHT


def test_copies_and_siblings_of_a_pipeline(spent):
    pipe = enabled()
    spent(pipe, 2)
    for other in (copy.deepcopy(pipe), diffusers.WanPipeline(**pipe.components)):
        assert spent(other, 8) == EIGHT


def test_steps_are_those_of_the_running_pipelines_scheduler(spent):
    pipe = enabled()
    other = diffusers.WanPipeline(**pipe.components | {"scheduler": copy.deepcopy(pipe.scheduler)})
    other.enable_xpu_sdp(tolerance=0.05, backend="cpu")
    assert spent(pipe, 8) == EIGHT
    assert spent(other, 4) == [0, 1, 1, 1]
    assert spent(pipe, 8) == EIGHT
    duplicate = copy.deepcopy(pipe)
    duplicate.scheduler = type(pipe.scheduler).from_config(pipe.scheduler.config)
    assert spent(duplicate, 12) == [0] * 3 + [1] * 9


class Pipeline:
    def __init__(self):
        self.scheduler = diffusers.DDIMScheduler()


@given(
    runs=st.lists(st.integers(1, 60), min_size=1, max_size=3),
    forwards=st.integers(1, 3),
    scale=st.sampled_from([1.0, 1e-3, -1.0]),
    clean_frames=st.integers(0, 1),
)
def test_steps_are_counted_whatever_the_timesteps_look_like(runs, forwards, scale, clean_frames):
    """Models take timesteps up to 1000, up to 1 or rising, and some give conditioning frames a timestep of 0."""
    pipe = Pipeline()
    counter = running.Run(pipe)
    for count in runs:
        pipe.scheduler.set_timesteps(count)
        for step, timestep in enumerate(pipe.scheduler.timesteps):
            for batch in range(1, forwards + 1):
                counter.advance(torch.tensor([[0.0] * clean_frames + [timestep * scale]] * batch))
                assert counter.index == step
                assert counter.steps == count
