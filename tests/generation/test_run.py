import numpy as np
import pytest
import torch
from PIL import Image

import lightx2v_xpu
from lightx2v_xpu import families
from lightx2v_xpu.errors import UserError
from lightx2v_xpu.generation import Settings, compare, decode_latents, generate, psnr
from tests import tiny


def test_it_is_the_video_that_diffusers_makes():
    pipe = tiny.load()
    video = tiny.run(pipe, negative_prompt="a dog", seed=3, guidance=2.5, steps=3, width=48)
    arguments = {"negative_prompt": "a dog", "guidance_scale": 2.5, "num_inference_steps": 3, **tiny.SIZE, "width": 48}
    expected = pipe("a cat runs", **arguments, generator=torch.Generator().manual_seed(3)).frames[0]
    assert np.array_equal(video.frames, (expected * 255).round())
    assert not np.array_equal(
        video.frames, tiny.run(pipe, negative_prompt="a dog", guidance=2.5, steps=3, width=48).frames
    )


def test_the_metadata_counts_this_videos_attention_alone():
    pipe = tiny.load()
    assert tiny.run(pipe).metadata["backend"] == "stock"
    pipe.enable_xpu_sdp(backend="torch")
    layers, passes = 3 * 2, 2 * 2
    for _ in range(2):
        assert tiny.run(pipe).metadata["backend"] == {"torch": layers * passes}


def test_one_ltx_pipeline_does_both_tasks():
    pipe = tiny.load("ltx")
    pipe.enable_xpu_sdp(backend="torch")
    red, blue = (tiny.run(pipe, image=Image.new("RGB", (64, 32), colour)) for colour in ("red", "blue"))
    assert not np.array_equal(red.frames, blue.frames)
    assert red.metadata["backend"] == tiny.run(pipe).metadata["backend"] != "stock"


@pytest.mark.parametrize("has_callback", [True, False])
def test_nan_stops_the_run_and_names_the_step(monkeypatch, has_callback):
    pipe, seen = tiny.load(), []
    if not has_callback:  # As HunyuanVideo 1.5.
        known = {name: each for name, each in families.parameters(pipe).items() if "callback" not in name}
        monkeypatch.setattr(families, "parameters", lambda _: known)
    pipe.transformer.register_forward_hook(lambda _, __, out: (out[0] * torch.nan,) if seen[-1] == (2, 5) else None)
    with pytest.raises(UserError, match="NaN or infinite at step 3 of 5"):
        generate(pipe, Settings("a cat", steps=5), lambda *step: seen.append(step))
    assert seen == [(0, 5), (1, 5), (2, 5)]
    assert "step" not in vars(pipe.scheduler)


def test_a_familys_own_rule_is_a_user_error():
    pipe = tiny.load()
    pipe.vae_scale_factor_spatial = 4  # So that 24 passes our check, and not the pipeline's.
    with pytest.raises(UserError, match="divisible by 16"):
        tiny.run(pipe, height=24)


def test_a_decode_that_runs_out_of_memory_is_tiled():
    pipe, size = tiny.load(), {"height": 32, "width": 288, "frames": 1}
    expected = tiny.run(tiny.load(tile_vae=True), **size).frames

    def small_card(_, inputs):
        if inputs[0].shape[-1] > 32:
            raise torch.OutOfMemoryError("XPU out of memory")

    pipe.vae.decoder.register_forward_pre_hook(small_card)
    assert np.array_equal(tiny.run(pipe, **size).frames, expected)


def out_of_memory(*_):
    raise torch.OutOfMemoryError("XPU out of memory")


@pytest.mark.parametrize(
    ("family", "fault"),
    [
        ("wan", out_of_memory),
        ("ltx", out_of_memory),
        ("cogvideox", out_of_memory),
        ("hunyuan", lambda _, __, out: out * torch.nan),
    ],
)
def test_latents_that_cannot_be_decoded_are_saved_for_later(tmp_path, monkeypatch, family, fault):
    monkeypatch.chdir(tmp_path)
    pipe = tiny.load(family)
    expected = tiny.run(pipe)
    pipe.vae.decoder.register_forward_hook(fault)
    with pytest.raises(UserError, match=r"latents\.safetensors.*--latents"):
        tiny.run(pipe)
    video = decode_latents("latents.safetensors", tiny.folder(family), "cpu", torch.bfloat16)
    assert np.array_equal(video.frames, expected.frames)
    assert video.metadata == expected.metadata
    with pytest.raises(UserError, match=f"from tiny-{family}"):
        decode_latents("latents.safetensors", tiny.folder("wan" if family == "ltx" else "ltx"), "cpu")


def test_weights_are_not_taken_for_latents():
    with pytest.raises(UserError, match="does not hold latents"):
        decode_latents(next(tiny.folder().glob("vae/*.safetensors")), tiny.folder(), "cpu")


def test_psnr():
    black = np.zeros((2, 4, 4, 3), np.uint8)
    assert psnr(black, black) == np.inf
    assert psnr(black, black + 255) == 0
    assert psnr(black, black + 1) == psnr(black + 1, black) == pytest.approx(48.13, abs=0.01)


def test_a_comparison_charges_first_use_to_neither_side(monkeypatch):
    pipe, clock, used = tiny.load(), [0.0], set()
    monkeypatch.setattr("lightx2v_xpu.generation.run.time", type("Clock", (), {"perf_counter": lambda: clock[0]}))

    def spend(name, seconds):
        clock[0] += seconds + (1000 if name not in used else 0)
        used.add(name)

    def step(*_):
        spend(*(("ours", 1) if lightx2v_xpu.report(pipe).layers else ("stock", 3)))

    pipe.transformer.register_forward_hook(step)
    pipe.vae.post_quant_conv.register_forward_hook(lambda *_: spend("decode", 4))
    result = compare(pipe, Settings("a cat", steps=4, guidance=1), backend="torch", on_step=lambda *_: None)
    assert (result.stock.seconds, result.accelerated.seconds, result.speedup) == (16, 8, 2)
    assert result.stock.metadata["backend"] == "stock"
    assert result.accelerated.metadata["backend"] == lightx2v_xpu.report(pipe).calls == {"torch": 24}
    assert result.psnr > 40
    assert "2.00x" in str(result)
