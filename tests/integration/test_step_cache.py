import json

import diffusers
import pytest
import torch
from diffusers.models.embeddings import TimestepEmbedding

import lightx2v_xpu
from lightx2v_xpu import families
from lightx2v_xpu.integration import step_cache
from lightx2v_xpu.integration.parallel import split_across_ranks
from lightx2v_xpu.placement.place import place
from lightx2v_xpu.presets import Options
from tests import tiny
from tests.integration.ranks import launch

STEPS = 20
LIMIT = Options(step_cache=0.2)


def build(family="wan", smooth=True):
    """Trained models vary slowly with the timestep. Random ones follow the fastest waves of its embedding."""
    pipe = tiny.build(family)
    for model in families.denoisers(pipe).values() if smooth else ():
        for module in model.modules():
            if isinstance(module, TimestepEmbedding):
                module.linear_1.weight.data *= 0.01
    pipe.set_progress_bar_config(disable=True)
    return pipe


def run(pipe, steps=STEPS, prompt="a cat runs", **options):
    options = {"height": 32, "width": 32, "num_frames": 9, "max_sequence_length": 8, "guidance_scale": 3.0} | options
    rng = torch.Generator().manual_seed(0)
    return pipe(prompt=prompt, num_inference_steps=steps, generator=rng, output_type="latent", **options)[0]


def details(pipe):
    return step_cache.describe(pipe).details


def error(latents, stock):
    return float((latents - stock).norm() / stock.norm())


def count_passes(model):
    passes = []
    model.proj_out.register_forward_hook(lambda *_: passes.append(None))
    return passes


SCHEDULERS = {
    "euler": lambda _: diffusers.FlowMatchEulerDiscreteScheduler(shift=5.0),
    "unipc": lambda own: own,
    "dpm++": lambda own: diffusers.DPMSolverMultistepScheduler.from_config(own.config),
}


@pytest.mark.parametrize("scheduler", SCHEDULERS)
def test_a_guided_batch_skips_whole_steps_and_off_is_stock(scheduler):
    pipe, prompts = build(), ["a cat runs", "a red dog sleeps"]
    pipe.scheduler = SCHEDULERS[scheduler](pipe.scheduler)
    stock, passes = run(pipe, prompt=prompts), count_passes(pipe.transformer)
    step_cache.enable(pipe, LIMIT)
    assert error(run(pipe, prompt=prompts), stock) < 0.03
    skipped = details(pipe)["skipped"]
    assert len(skipped) >= 8
    assert not {0, STEPS - 1} & {*skipped}
    assert len(passes) == 2 * (STEPS - len(skipped)) == details(pipe)["passes"]
    step_cache.enable(pipe, Options())
    assert torch.equal(run(pipe, prompt=prompts), stock)


@pytest.mark.parametrize("family", ["hunyuan", "cogvideox", "ltx"])
def test_other_families(family):
    pipe, options = (
        build(family),
        {"prompt_template": {"template": "{}", "crop_start": 0}} if family == "hunyuan" else {},
    )
    if family == "cogvideox":
        pipe.scheduler = diffusers.CogVideoXDDIMScheduler(prediction_type="v_prediction", clip_sample=False)
    stock = run(pipe, **options)
    step_cache.enable(pipe, LIMIT)
    assert error(run(pipe, **options), stock) < 0.05
    assert details(pipe)["steps"] == STEPS
    assert details(pipe)["skipped"]


def test_a_model_that_cannot_be_guessed_keeps_every_step():
    pipe = build(smooth=False)
    stock = run(pipe)
    step_cache.enable(pipe, Options(step_cache=0.03))
    assert torch.equal(run(pipe), stock)
    assert "within 0.03" in step_cache.describe(pipe).summary


def test_a_new_expert_starts_afresh():
    pipe = build("wan_experts")
    stock = run(pipe, 30)
    step_cache.enable(pipe, LIMIT)
    assert error(run(pipe, 30), stock) < 0.03
    change, skipped = int((pipe.scheduler.timesteps >= 875).sum()), details(pipe)["skipped"]
    assert min(skipped) < change < max(skipped)
    assert not {change, change + 1} & {*skipped}


def test_a_run_that_starts_partway_computes_its_last_step():
    pipe = diffusers.WanVideoToVideoPipeline(**tiny.wan_parts())
    step_cache.enable(pipe, Options(step_cache=0.9))
    pipe(latents=torch.randn(1, 4, 1, 4, 4), prompt="a cat", height=32, width=32, strength=0.5, output_type="latent")
    assert details(pipe)["steps"] == 25
    assert 12 < max(details(pipe)["skipped"]) < 24


def test_four_steps_are_all_computed_and_the_report_says_why():
    pipe = build()
    stock = run(pipe, 4)
    step_cache.enable(pipe, Options(step_cache=0.9))
    assert torch.equal(run(pipe, 4), stock)
    assert not step_cache.describe(pipe).active
    assert "too short" in step_cache.describe(pipe).summary


def test_nothing_carries_over_from_another_video_or_an_interrupted_one():
    pipe = build()
    step_cache.enable(pipe, LIMIT)
    first = run(pipe)

    def interrupt(_pipe, step, _timestep, tensors):
        if step == 9:
            raise KeyboardInterrupt
        return tensors

    with pytest.raises(KeyboardInterrupt):
        run(pipe, prompt="a dog", callback_on_step_end=interrupt)
    assert torch.equal(run(pipe), first)
    run(pipe, 12, width=64)
    assert torch.equal(run(pipe), first)


@pytest.mark.parametrize("plan", ["model-offload", "block-offload"])
def test_offloading(plan):
    pipe = build()
    step_cache.enable(pipe, LIMIT)
    resident, skipped = run(pipe), details(pipe)["skipped"]
    place(pipe, "cpu", dtype=torch.float32, plan=plan)
    for _ in range(2):
        assert error(run(pipe), resident) < 1e-5
        assert details(pipe)["skipped"] == skipped


def test_the_report_has_the_steps_and_their_errors():
    pipe = build()
    lightx2v_xpu.enable_xpu_acceleration(pipe, step_cache=0.2, compile=False)
    run(pipe)
    found = json.loads(json.dumps(details(pipe), allow_nan=False))
    assert 0 < found["median_error"] <= found["worst_error"] < 0.4
    assert f"skipped {len(found['skipped'])} of the last video's {STEPS} steps" in str(lightx2v_xpu.report(pipe))


def on_each_rank(world):
    """The second rank is stricter, as if its own measurements had come out worse."""
    pipe = build()
    split_across_ranks(pipe, world)
    lightx2v_xpu.enable_xpu_sdp(pipe)
    step_cache.enable(pipe, Options(step_cache=(0.5, 0.05)[world.rank]))
    return run(pipe), details(pipe)["skipped"]


def test_ranks_decide_alike(tmp_path):
    codes, (first, second) = launch(on_each_rank, 2, tmp_path)
    assert codes == [0, 0], (first, second)
    assert first[1] == second[1] != []
    assert error(first[0], second[0]) < 0.01
