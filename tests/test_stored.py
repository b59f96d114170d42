"""What users stored with a release opens in every later one. stored/COMMIT has files that the release wrote."""

import shutil
from pathlib import Path

import pytest

from lightx2v_xpu import assets
from lightx2v_xpu.cli import main
from lightx2v_xpu.generation import Settings, decode_latents, psnr, read_record, resolve
from lightx2v_xpu.loading.models import outline
from tests import tiny

STORED = Path(__file__).parent / "stored" / "6943f64"
PROMPT = "a green star moving left over hills"
SETTINGS = {"prompt": PROMPT, "height": 96, "width": 128, "frames": 9, "steps": 6, "guidance": 1, "fps": 24, "seed": 41}
THROUGH_H264 = 35
"""Decibels. Another seed or prompt gives under 25."""


@pytest.fixture(autouse=True)
def empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def test_a_models_defaults():
    shutil.copytree(tiny.folder(), "model", ignore=shutil.ignore_patterns("*.safetensors"))
    shutil.copy(STORED / "generation_defaults.json", "model")
    settings = resolve(outline("model"), Settings("a"))
    assert (settings.size, settings.steps, settings.guidance, settings.fps) == ((65, 256, 384), 8, 1, 24)


def test_saved_latents():
    video = decode_latents(STORED / "clip.latents.safetensors", assets.MODEL, "cpu")
    assert video.metadata == read_record(STORED / "clip.mp4")
    assert video.metadata.items() >= SETTINGS.items()
    assert psnr(video.frames, tiny.read_mp4(STORED / "clip.mp4")[0]) > THROUGH_H264


def test_a_video_is_made_again_from_its_comment():
    assert main(["generate", "--from", str(STORED / "clip.mp4"), "--device", "cpu"]) == 0
    assert read_record("video.mp4").items() >= SETTINGS.items()
    assert psnr(tiny.read_mp4("video.mp4")[0], tiny.read_mp4(STORED / "clip.mp4")[0]) > THROUGH_H264


def test_a_batch_is_resumed():
    shutil.copy(STORED / "clip.mp4", "video-001.mp4")
    Path("prompts.txt").write_text(f"a red ball\n{PROMPT}\n")
    arguments = ["generate", "--prompts", "prompts.txt", "--resume", "--model", str(assets.MODEL), "--device", "cpu"]
    assert main([*arguments, "--height", "96", "--width", "128", "--frames", "9", "--steps", "6"]) == 0
    assert [read_record(file)["prompt"] for file in sorted(Path().glob("*.mp4"))] == [PROMPT, "a red ball"]
