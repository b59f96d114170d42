import argparse
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

from lightx2v_xpu import backends, generation
from lightx2v_xpu.cli import bench, generate, main, model_options
from lightx2v_xpu.cli.options import BACKENDS
from lightx2v_xpu.generation import pipeline
from lightx2v_xpu.placement import planning
from tests import tiny


@pytest.fixture(autouse=True)
def empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def command(*arguments, family="wan"):
    return ["generate", "--model", str(tiny.folder(family)), "--device", "cpu", "--dtype", "bfloat16", *arguments]


def files():
    return sorted(each.name for each in Path().iterdir())


def test_the_options_reach_the_video(capsys):
    settings = {
        "negative_prompt": "dog",
        "height": 48,
        "width": 32,
        "frames": 5,
        "steps": 3,
        "guidance": 2.0,
        "fps": 8.0,
    }
    settings |= {"seed": 7, "shift": 5.0, "step_cache": 0.1, "tolerance": 0.05}
    options = [f"--{name.replace('_', '-')}={value}" for name, value in settings.items()]
    assert main(command("a 猫", "--output", "out.mp4", "--backend", "cpu", *options)) == 0
    frames, rate, metadata = tiny.read_mp4("out.mp4")
    assert (frames.shape, rate, list(metadata["backend"])) == ((5, 48, 32, 3), 8, ["cpu"])
    assert metadata.items() >= {**settings, "prompt": "a 猫", "model": "tiny-wan"}.items()
    printed = capsys.readouterr()
    assert printed.out == "out.mp4\n"
    assert "3/3" in printed.err


def test_image_to_video():
    Image.new("RGB", (40, 80), "red").save("first.webp")
    assert main(command("a cat", "--image", "first.webp", family="wan_image")) == 0
    assert tiny.read_mp4("video.mp4")[0].shape == (9, 64, 32, 3)


def test_nothing_is_overwritten_unasked():
    Path("video.mp4").write_text("mine")
    assert main(command("a cat")) == 0
    assert main(command("a cat", "-o", "video.mp4")) == 1
    assert (files(), Path("video.mp4").read_text()) == (["video-2.mp4", "video.mp4"], "mine")
    assert main(command("a cat", "-o", "video.mp4", "--overwrite")) == 0
    assert np.array_equal(tiny.read_mp4("video.mp4")[0], tiny.read_mp4("video-2.mp4")[0])


def test_an_interrupted_batch_keeps_its_videos_and_resumes(monkeypatch, capsys):
    Path("prompts.txt").write_bytes("a cat\r\n\r\na dog\r\na red cat".encode("utf-8-sig"))
    made, real = [], generation.generate

    def interrupted_once(pipe, settings, **options):
        made.append(settings.prompt)
        if len(made) == 2:
            raise KeyboardInterrupt
        return real(pipe, settings, **options)

    monkeypatch.setattr(generation, "generate", interrupted_once)
    batch = command("--prompts", "prompts.txt", "-o", "clip.mp4")
    assert main(batch) == 130
    assert files() == ["clip-001.mp4", "prompts.txt"]
    assert main(batch) == 1
    for left in (2, 0):
        assert main([*batch, "--resume"]) == 0
        assert f"left to make: {left} of 3" in capsys.readouterr().err
    assert made == ["a cat", "a dog", "a dog", "a red cat"]
    assert [tiny.read_mp4(f"clip-00{n}.mp4")[2]["prompt"] for n in (1, 2, 3)] == ["a cat", "a dog", "a red cat"]


def test_saved_latents_become_the_video(monkeypatch):
    assert main(command("a cat", "-o", "whole.mp4")) == 0
    with monkeypatch.context() as patch:
        patch.setattr("diffusers.AutoencoderKLWan.decode", lambda *_, **__: torch.empty(2**60, dtype=torch.uint8))
        assert main(command("a cat", "-o", "cat.mp4")) == 1
    assert files() == ["cat.latents.safetensors", "whole.mp4"]
    assert main(command("--latents", "cat.latents.safetensors", "-o", "cat.mp4")) == 0
    assert np.array_equal(tiny.read_mp4("cat.mp4")[0], tiny.read_mp4("whole.mp4")[0])


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--model", "./absent"], "no folder"),
        (["--width", "70"], "64 and 80"),
        (["--frames", "80"], "77 and 81"),
        (["--image", "absent.png"], "absent.png"),
        (["-o", "absent/a.mp4"], "Cannot write"),
        (["--device", "tpu"], "Unknown device"),
        (["--lora", "absent.safetensors:0.5"], "no file absent.safetensors."),
        (["--backend", "cpu", "--dtype", "float32"], "bfloat16 and float16"),
        (["--resume"], "--prompts"),
        (["--ring", "2"], "ring"),
    ],
)
def test_a_mistake_gets_one_line_before_the_weights_are_loaded(monkeypatch, capsys, arguments, message):
    full = command("a cat", *arguments)
    monkeypatch.delattr(pipeline, "load")
    capsys.readouterr()
    assert main(full) == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert message in line
    assert files() == []


@pytest.mark.parametrize(
    ("text", "parsed"),
    [("a.safetensors", 1.0), ("a.safetensors:-0.5", -0.5), (r"C:\a.safetensors", 1.0), (r"C:\a.safetensors:2", 2.0)],
)
def test_a_lora_with_its_weight(text, parsed):
    assert model_options.weighted_file(text) == (text[: text.index("tensors") + 7], parsed)


@pytest.mark.parametrize("typed", ["fp16", "float16"])
@pytest.mark.parametrize(("subcommand", "parsed"), [(bench, "fp16"), (generate, "float16")])
def test_a_dtype_by_either_name(subcommand, typed, parsed):
    subcommand.configure(parser := argparse.ArgumentParser())
    assert parser.parse_args(["--dtype", typed, "quick"]).dtype == parsed


def test_every_plan_and_back_end_is_on_offer():
    assert tuple(planning.PLANS) == model_options.PLANS
    assert backends.NAMES == BACKENDS


def test_help_loads_nothing_heavy():
    code = "import sys, lightx2v_xpu.cli as cli; cli.build_parser(); print(*sys.modules)"
    loaded = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout.split()
    assert "lightx2v_xpu.cli.generate" in loaded
    assert not {"torch", "diffusers", "gradio", "numpy", "av"} & set(loaded)
