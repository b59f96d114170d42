import threading

import diffusers
import numpy as np
import pytest
import torch
from PIL import Image

import lightx2v_xpu
from lightx2v_xpu import families
from lightx2v_xpu.errors import UserError
from lightx2v_xpu.generation import Cancelled, Settings, compare, decode_latents, generate, psnr
from lightx2v_xpu.generation.decoding import GuardedDecode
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
    assert type(pipe.scheduler) is diffusers.UniPCMultistepScheduler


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
        ("ltx2", out_of_memory),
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
    assert np.array_equal(video.sound.samples, expected.sound.samples) if family == "ltx2" else video.sound is None
    assert b"a cat runs" not in (tmp_path / "latents.safetensors").read_bytes()
    with pytest.raises(UserError, match=f"from tiny-{family}"):
        decode_latents("latents.safetensors", tiny.folder("wan" if family == "ltx" else "ltx"), "cpu")


@pytest.mark.parametrize("noticed", ["at once", "by the wait"])
def test_latents_outlive_their_device(tmp_path, monkeypatch, noticed):
    """Once the decode has begun, the device's memory is gone and every use of it raises."""
    pipe, decodes = tiny.load(), []
    expected = tiny.run(pipe).frames

    def lost(*_, **__):
        raise RuntimeError("level_zero backend failed with error: 20 (UR_RESULT_ERROR_DEVICE_LOST)")

    def decode(latents, **_):
        decodes.append(latents.fill_(torch.nan))
        monkeypatch.setattr(pipe, "maybe_free_model_hooks", lost)
        return lost() if noticed == "at once" else (type("Pending", (), {"aminmax": lost}),)

    monkeypatch.setattr(pipe.vae, "decode", decode)
    with pytest.raises(UserError, match=r"DEVICE_LOST.*The latents are in"):
        generate(pipe, Settings("a cat runs"), rescue=tmp_path / "a.safetensors")
    assert len(decodes) == 1
    assert np.array_equal(decode_latents(tmp_path / "a.safetensors", tiny.folder(), "cpu").frames, expected)


def test_a_failure_after_the_decode_keeps_the_latents_even_if_their_folder_is_gone(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    pipe = tiny.load()
    monkeypatch.setattr(pipe.video_processor, "postprocess_video", lambda *_, **__: out_of_memory())
    with pytest.raises(UserError, match="The latents are in"):
        generate(pipe, Settings("a cat"), rescue="gone/a.safetensors")
    assert decode_latents("a.safetensors", tiny.folder(), "cpu").metadata["prompt"] == "a cat"


@pytest.mark.parametrize("after", [1, 2])
def test_a_stop_is_heeded_between_steps_and_within_the_decode(tmp_path, after):
    pipe, stop, pieces = tiny.load(), threading.Event(), []
    expected = tiny.run(pipe).frames
    counting = pipe.vae.decoder.register_forward_hook(lambda *_: pieces.append(stop.set()))
    with pytest.raises(Cancelled):
        generate(
            pipe, Settings("a"), lambda done, _: done == after == 1 and stop.set(), rescue=tmp_path / "a", stop=stop
        )
    assert (len(pieces), list(tmp_path.iterdir())) == (after - 1, [])
    counting.remove()
    assert np.array_equal(tiny.run(pipe).frames, expected)


def test_a_model_that_makes_sound_gives_its_own():
    pipe = tiny.load("ltx2")
    arguments = {**tiny.SIZE, "num_inference_steps": 2, "max_sequence_length": 16}
    expected = pipe("a cat runs", **arguments, generator=torch.Generator().manual_seed(0)).audio[0]
    samples, rate = tiny.run(pipe).sound
    assert np.array_equal(samples, expected.float())
    assert rate == pipe.vocoder.config.output_sampling_rate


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
    monkeypatch.setattr("lightx2v_xpu.generation.progress.time", type("Clock", (), {"perf_counter": lambda: clock[0]}))

    def spend(name, seconds):
        clock[0] += seconds + (1000 if name not in used else 0)
        used.add(name)

    def step(*_):
        spend(*(("ours", 1) if lightx2v_xpu.report(pipe).layers else ("stock", 3)))

    pipe.transformer.register_forward_hook(step)
    decode = GuardedDecode.__call__
    monkeypatch.setattr(GuardedDecode, "__call__", lambda *a, **k: spend("decode", 4) or decode(*a, **k))
    settings = Settings("a cat", steps=4, guidance=1)
    result = compare(pipe, settings, backend="torch", compile=False, on_step=lambda *_: None)
    assert (result.stock.seconds, result.accelerated.seconds, result.speedup) == (16, 8, 2)
    assert result.stock.metadata["backend"] == "stock"
    assert result.accelerated.metadata["backend"] == lightx2v_xpu.report(pipe).calls == {"torch": 24}
    assert result.stock.stages == {"prompt": 0, "steps": 12, "decode": 4}
    assert (result.stock.metadata["preset"], result.accelerated.metadata["preset"]) == (None, "exact")
    assert result.psnr > 40
    assert "2.00x" in str(result)
