import diffusers
import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import save_file

from lightx2v_xpu import families
from lightx2v_xpu.generation import SCHEDULERS, Lora, schedulers
from lightx2v_xpu.loading.loras import lora_weights
from tests import tiny


def passes(pipe, **settings):
    """The expert, the timestep and the LoRA weights of each forward pass."""
    seen = []
    for number, model in enumerate(families.denoisers(pipe).values(), 1):

        def note(_, __, inputs, number=number):
            seen.append((number, round(float(inputs["timestep"].max()), 1), *lora_weights(pipe)))

        model.register_forward_pre_hook(note, with_kwargs=True)
    tiny.run(pipe, **settings)
    return seen


@pytest.fixture
def lora(tmp_path):
    factors = {"lora_A": torch.randn(2, 64), "lora_B": torch.randn(64, 2)}
    file = tmp_path / "a.safetensors"
    save_file({f"transformer.blocks.0.attn1.to_v.{key}.weight": each for key, each in factors.items()}, file)
    return file


@pytest.mark.parametrize(
    ("loaded", "settings", "expected"),
    [
        ({}, {}, [(1, 1000), (1, 937.5), (2, 833.3), (2, 625)]),
        ({}, {"shift": 9}, [(1, 1000), (1, 964.3), (2, 900), (2, 750)]),
        ({"shift": 9}, {"steps": 2}, [(1, 1000), (2, 900)]),
        ({}, {"sigmas": (1, 0.5, 0.25, 0)}, [(1, 1000), (1, 500), (2, 250)]),
    ],
)
def test_the_distilled_recipe_and_what_overrides_it(loaded, settings, expected):
    pipe = tiny.load("wan_experts", **loaded)
    assert passes(pipe, recipe="wan-4step", **settings) == expected
    assert (pipe.config.boundary_ratio, type(pipe.scheduler)) == (0.875, diffusers.UniPCMultistepScheduler)


def test_lightning_opens_guided_and_without_its_loras(lora):
    pipe = tiny.load("wan_experts", loras=[Lora(lora, 0.8)])
    high, low = [947.4, 882.5, 800.3], [692.8, 546.3, 334.9, 3]
    expected = [(1, 1000, 0)] * 2 + [(1, each, 0.8) for each in high] + [(2, each, 0.8) for each in low]
    assert passes(pipe, recipe="wan-lightning") == expected
    assert lora_weights(pipe) == [0.8]


def test_distilled_ltx2_takes_one_pass_at_each_of_its_sigmas():
    from diffusers.pipelines.ltx2.utils import DISTILLED_SIGMA_VALUES

    pipe, batches = tiny.load("ltx2"), set()
    pipe.transformer.register_forward_hook(lambda _, __, out: batches.add(len(out[0])))
    seen = [timestep / 1000 for _, timestep in passes(pipe, recipe="ltx2-distilled")]
    assert (seen, batches) == (pytest.approx(DISTILLED_SIGMA_VALUES, abs=1e-4), {1})


@pytest.mark.parametrize(("guidance", "experts"), [((3.5, 1), [1, 1, 2]), ((1, 3.5), [1, 2, 2])])
def test_each_expert_has_its_guidance_and_no_needless_pass(guidance, experts):
    pipe = tiny.load("wan_experts", dtype=torch.float32)
    scales = {"guidance_scale": guidance[0] + 1e-9, "guidance_scale_2": guidance[1]}
    generator = torch.Generator().manual_seed(0)
    expected = pipe("a cat runs", **tiny.SIZE, num_inference_steps=2, **scales, generator=generator).frames[0]
    assert np.abs(tiny.run(pipe, guidance=guidance).frames - expected * 255).max() < 0.51
    assert [expert for expert, _ in passes(pipe, guidance=guidance)] == experts


def test_lora_weights_hold_for_one_video(lora):
    pipe = tiny.load(loras=[Lora(lora)])
    full, half = tiny.run(pipe), tiny.run(pipe, lora_weights=[0.5])
    assert np.array_equal(half.frames, tiny.run(tiny.load(loras=[Lora(lora, 0.5)])).frames)
    assert not np.array_equal(half.frames, full.frames)
    assert np.array_equal(tiny.run(pipe).frames, full.frames)
    assert half.metadata["loras"] == [{"source": "a.safetensors", "weight": 0.5, "target": None}]


@pytest.mark.parametrize(("family", "own"), [("wan", "unipc"), ("hunyuan", "euler"), ("ltx2", "euler")])
def test_a_scheduler_changes_the_solver_and_not_the_noise_levels(family, own):
    pipe = tiny.load(family, dtype=torch.float32)
    plain = tiny.run(pipe, steps=4).frames
    videos = {name: tiny.run(pipe, steps=4, scheduler=name).frames for name in SCHEDULERS}
    assert [name for name, frames in videos.items() if np.array_equal(frames, plain)] == [own]
    assert np.array_equal(tiny.run(pipe, steps=4, scheduler="lcm").frames, videos["lcm"])


@given(st.sampled_from([None, *SCHEDULERS]), st.sets(st.integers(1, 100), min_size=1, max_size=20))
def test_every_solver_reaches_the_picture_that_a_perfect_model_points_to(name, hundredths):
    levels = sorted((each / 100 for each in hundredths), reverse=True)
    scheduler = schedulers.solver(diffusers.UniPCMultistepScheduler(**schedulers.FLOW, flow_shift=3), name, levels)
    scheduler.set_timesteps(50)
    assert scheduler.timesteps.tolist() == pytest.approx([each * 1000 for each in levels], abs=1.001)
    picture, sample = torch.randn(2, 1, 2, 1, 2, 2)
    for level, timestep in zip(levels, scheduler.timesteps, strict=True):
        sample = scheduler.step((sample - picture) / level, timestep, sample, return_dict=False)[0]
    torch.testing.assert_close(sample, picture, atol=1e-4, rtol=0)
