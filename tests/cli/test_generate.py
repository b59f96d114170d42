import argparse
import errno
import io
import re
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from PIL import Image

from lightx2v_xpu import backends, generation
from lightx2v_xpu.cli import bench, generate, main, model_options
from lightx2v_xpu.cli.options import BACKENDS
from lightx2v_xpu.generation import pipeline, progress
from lightx2v_xpu.placement import planning
from lightx2v_xpu.presets import PRESETS
from tests import tiny
from tests.cli.commands import command, files

pytestmark = pytest.mark.usefixtures("empty_folder")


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
    record = generation.read_record("out.mp4")
    assert record.items() >= {**settings, "prompt": "a 猫", "model": "tiny-wan", "preset": "exact"}.items()
    assert record.keys() - metadata.keys() == {"prompt", "negative_prompt", "paths", "seconds"}
    printed = capsys.readouterr()
    assert printed.out == "out.mp4\n"
    assert "3/3" in printed.err
    assert re.findall(r"(\w+) [\d.]+ s\b", printed.err) == ["load", "prompt", "steps", "decode", "save"]


def test_a_preset_and_the_options_that_override_it():
    assert main(command("a cat", "--preset", "fastest", "--tolerance", "0", "--no-compile", "--embed-prompt")) == 0
    expected = {"preset": "fastest", "tolerance": 0, "step_cache": PRESETS["fastest"].step_cache, "compile": False}
    assert tiny.read_mp4("video.mp4")[2].items() >= {**expected, "int8_products": True, "prompt": "a cat"}.items()


def test_a_comparison_on_the_users_own_model(capsys):
    assert main(command("a cat", "--compare", "--preset", "fast", "--recipe", "wan-4step", "--no-compile")) == 0
    assert re.search(r"preset fast.*Stock .*Accelerated .*PSNR", capsys.readouterr().err, re.DOTALL)
    assert generation.read_record("video.mp4").items() >= {"preset": "fast", "steps": 4}.items()


def test_a_video_whose_folder_has_gone_is_kept_and_the_command_fails(monkeypatch, capsys):
    Path("drive").mkdir()
    real = generation.generate
    monkeypatch.setattr(generation, "generate", lambda *a, **k: Path("drive").rmdir() or real(*a, **k))
    assert main(command("a cat", "-o", "drive/a.mp4")) == 1
    assert f"saved as {Path('a.mp4').absolute()}" in capsys.readouterr().err
    assert (len(tiny.read_mp4("a.mp4")[0]), generation.read_record("a.mp4")["prompt"]) == (9, "a cat")


def test_with_no_room_anywhere_it_waits_for_the_user(monkeypatch):
    def free_some_space():
        full.undo()
        return "\n"

    def fsync(_):
        raise OSError(errno.ENOSPC, "No space left on device")

    arguments, full = command("a cat"), pytest.MonkeyPatch()
    monkeypatch.setattr("sys.stdin", SimpleNamespace(isatty=lambda: True, readline=free_some_space))
    full.setattr("os.fsync", fsync)
    try:
        assert main(arguments) == 0
    finally:
        full.undo()
    assert files() == ["video.json", "video.mp4"]


def test_a_name_that_a_windows_pipe_cannot_encode(monkeypatch):
    monkeypatch.setattr("sys.stdout", pipe := io.TextIOWrapper(io.BytesIO(), "cp1252", newline=""))
    assert main(command("a cat", "-o", "猫.mp4")) == 0
    assert pipe.buffer.getvalue() == b"\\u732b.mp4\n"


def test_the_preview_file_follows_the_steps(monkeypatch):
    seen, real = [], progress.Progress._stepped
    monkeypatch.setattr(progress.Progress, "_stepped", lambda *a: seen.append(Path("p.png").read_bytes()) or real(*a))
    assert main(command("a cat", "--preview", "p.png")) == 0
    assert len(set(seen)) == 2
    with Image.open("p.png") as image:
        assert image.size == (3 * 8, 4)
    assert main(command("a cat", "--preview", "p.png")) == 1


def test_image_to_video():
    Image.new("RGB", (40, 80), "red").save("first.webp")
    assert main(command("a cat", "--image", "first.webp", family="wan_image")) == 0
    assert tiny.read_mp4("video.mp4")[0].shape == (9, 64, 32, 3)


def test_nothing_is_overwritten_unasked():
    Path("video.mp4").write_text("mine")
    assert main(command("a cat")) == 0
    assert main(command("a cat", "-o", "video.mp4")) == 1
    assert (files(), Path("video.mp4").read_text()) == (["video-2.json", "video-2.mp4", "video.mp4"], "mine")
    assert main(command("a cat", "-o", "video.mp4", "--overwrite")) == 0
    assert np.array_equal(tiny.read_mp4("video.mp4")[0], tiny.read_mp4("video-2.mp4")[0])


def test_saved_latents_become_the_video(monkeypatch):
    assert main(command("a cat", "-o", "whole.mp4", "--dtype", "float32")) == 0
    with monkeypatch.context() as patch:
        patch.setattr("diffusers.AutoencoderKLWan.decode", lambda *_, **__: torch.empty(2**60, dtype=torch.uint8))
        assert main(command("a cat", "-o", "cat.mp4", "--dtype", "float32")) == 1
    assert files() == ["cat.latents.json", "cat.latents.safetensors", "whole.json", "whole.mp4"]
    assert main(command("--latents", "cat.latents.safetensors", "-o", "cat.mp4")) == 0
    assert np.array_equal(tiny.read_mp4("cat.mp4")[0], tiny.read_mp4("whole.mp4")[0])
    assert generation.read_record("cat.mp4")["prompt"] == "a cat"
    assert main(command("--latents", "cat.latents.safetensors", "--steps", "3")) == 1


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
        (["--guidance", "3.5,1"], "one number"),
        (["--sigmas", "1,0.5", "--shift", "3"], "no effect"),
        (["--preview", "p.txt"], ".png"),
        (["--count", "20000"], "10,000"),
        (["--from", "absent.mp4"], "absent.mp4"),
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
    assert (tuple(generation.SCHEDULERS), tuple(generation.RECIPES)) == (generate.SCHEDULERS, generate.RECIPES)


def test_help_loads_nothing_heavy():
    code = "import sys, lightx2v_xpu.cli as cli; cli.build_parser(); print(*sys.modules)"
    loaded = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout.split()
    assert "lightx2v_xpu.cli.generate" in loaded
    assert not {"torch", "diffusers", "gradio", "numpy", "av"} & set(loaded)
