import json
import shutil
from pathlib import Path

import huggingface_hub
import numpy as np
import pytest
import torch
from PIL import Image
from safetensors.torch import save_file

from lightx2v_xpu import assets
from lightx2v_xpu.cli import main
from lightx2v_xpu.generation import pipeline, read_record, save_video
from lightx2v_xpu.generation.remake import locate
from tests import tiny
from tests.cli.commands import command, files

pytestmark = pytest.mark.usefixtures("empty_folder")


def edit(**changes):
    Path("a.json").write_text(json.dumps(json.loads(Path("a.json").read_bytes()) | changes))


def test_the_same_file_from_the_record_alone():
    Path("inputs").mkdir()
    for name in ("red", "blue"):
        Image.new("RGB", (80, 40), name).save(f"inputs/{name}.png")
    factors = {"lora_A": torch.randn(2, 64), "lora_B": torch.randn(64, 2)}
    save_file(
        {f"transformer.blocks.0.attn1.to_v.{key}.weight": each for key, each in factors.items()}, "inputs/l.safetensors"
    )
    options = "--image inputs/red.png --last-image inputs/blue.png --lora-low-noise inputs/l.safetensors:0.5 --int8"
    options += " --seed random --guidance 3,1 --negative-prompt dog --scheduler lcm --shift 4 --steps 3 --tile-vae"
    options += " --preset fast --step-cache 0.2 --backend torch --dtype float16 -o a.mp4"
    assert main(command("a cat", *options.split(), family="wan_image_experts")) == 0
    assert main(["generate", "--from", "a.mp4"]) == 0
    assert Path("video.mp4").read_bytes() == Path("a.mp4").read_bytes()
    Image.new("RGB", (80, 40), "green").save("inputs/red.png")
    assert main(["generate", "--from", "a.mp4"]) == 1
    assert main(["generate", "--from", "a.mp4", "--image", "inputs/red.png"]) == 0


@pytest.mark.parametrize("attention", [False, True])
def test_a_video_made_in_python_without_a_preset(attention):
    pipe = tiny.load(shift=7)
    if attention:
        pipe.enable_xpu_sdp(backend="torch")
    save_video(tiny.run(pipe), "a.mp4")
    assert main(["generate", "--from", "a.json"]) == 0
    assert np.array_equal(tiny.read_mp4("video.mp4")[0], tiny.read_mp4("a.mp4")[0])
    assert tiny.read_mp4("video.mp4")[2] == tiny.read_mp4("a.mp4")[2]


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        (["a dog", "--seed", "4"], {"prompt": "a dog", "seed": 4, "sigmas": [1, 0.6, 0.3], "tolerance": 0.02}),
        (["--steps", "2"], {"steps": 2, "sigmas": None, "negative_prompt": "dog"}),
        (["--recipe", "wan-4step"], {"steps": 4, "guidance": 1, "negative_prompt": None, "seed": 9}),
        (["--preset", "fast"], {"preset": "fast", "tolerance": 0.05}),
    ],
)
def test_options_override_the_record_and_what_depends_on_them(options, expected):
    made = ["--sigmas", "1,.6,.3", "--negative-prompt", "dog", "--seed", "9", "--tolerance", "0.02"]
    assert main(command("a cat", *made, "-o", "a.mp4")) == 0
    assert main(["generate", "--from", "a.mp4", *options]) == 0
    assert read_record("video.mp4").items() >= expected.items()


@pytest.fixture
def record(empty_folder):
    save_video(tiny.run(tiny.load()), "a.mp4")


@pytest.mark.usefixtures("record")
@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"model": "someone/model", "paths": {}}, "To download it, name it with --model"),
        ({"model": "elsewhere", "paths": {}}, "Give it with --model"),
        ({"loras": [{"source": "someone/repository/a.safetensors", "weight": 1, "target": None}]}, "with --lora"),
        ({"transformer": ["someone/repository/a.safetensors"]}, "with --transformer"),
        ({"vae_file": "a.safetensors"}, "with --vae"),
        ({"image": True}, "with --image"),
        ({"prompt": None}, "Give the prompt"),
        ({"prompt": ["a"]}, "must be text"),
        ({"frames": 10**9}, "Frames must be"),
        ({"loras": 7}, "the record in a.json"),
        ({"preset": "quick"}, "unknown preset"),
    ],
)
def test_a_strangers_record_gets_one_line_and_no_download(monkeypatch, capsys, changes, message):
    edit(**changes)
    monkeypatch.delattr(pipeline, "load")
    for name in ("hf_hub_download", "get_hf_file_metadata"):
        monkeypatch.setattr(huggingface_hub, name, lambda *_, **__: pytest.fail("It went to the Hub."))
    capsys.readouterr()
    assert main(["generate", "--from", "a.json"]) == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert message in line


@pytest.mark.usefixtures("record")
def test_a_record_chooses_no_output_and_loads_offline(monkeypatch):
    edit(output="mine.mp4", overwrite=True, preview="mine.png", device="xpu:7", compile=True)
    offline, real = [], pipeline.outline
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", False)
    monkeypatch.setattr(pipeline, "outline", lambda *a: offline.append(huggingface_hub.is_offline_mode()) or real(*a))
    assert main(["generate", "--from", "a.json"]) == 0
    assert main(command("--from", "a.json", "--no-compile")) == 0
    assert offline == [True, False]
    assert files() == ["a.json", "a.mp4", "video-2.json", "video-2.mp4", "video.json", "video.mp4"]


@pytest.mark.usefixtures("record")
def test_a_model_of_which_only_the_index_is_here_is_not_completed(tmp_path, monkeypatch, capsys):
    repository, commit = tmp_path / "hub" / "models--someone--model", "0" * 40
    (snapshot := repository / "snapshots" / commit).mkdir(parents=True)
    (repository / "refs").mkdir()
    (repository / "refs" / "main").write_text(commit)
    shutil.copy(tiny.folder() / "model_index.json", snapshot)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(repository.parent))
    monkeypatch.setattr("socket.socket.connect", lambda *_: pytest.fail("It went to the network."))
    edit(model="someone/model", paths={})
    assert main(["generate", "--from", "a.json"]) == 1
    assert "only if --model names it" in capsys.readouterr().err


def test_single_files_with_no_model():
    def save(name):
        (file,) = (assets.MODEL / name).glob("*.safetensors")
        return [f"--{name.replace('_', '-')}", str(shutil.copy(file, f"{name}.safetensors"))]

    options = [each for name in ("transformer", "text_encoder", "vae") for each in save(name)]
    small = ["--height", "32", "--width", "32", "--frames", "5", "--steps", "2", "--device", "cpu"]
    assert main(["generate", "a red ball", *options, *small, "-o", "a.mp4"]) == 0
    assert main(["generate", "--from", "a.mp4"]) == 0
    assert Path("video.mp4").read_bytes() == Path("a.mp4").read_bytes()
    assert read_record("a.mp4")["vae_file"] == "vae.safetensors"


def test_a_file_is_found_where_it_was_or_beside_the_record_but_never_on_a_share(tmp_path):
    Path("records").mkdir()
    (file := tmp_path / "records" / "a.png").touch()
    assert locate("a.png", "/gone/a.png", file.parent) == locate("b.png", str(file), Path()) == file
    assert locate("b.png", f"/{file}", Path()) is None
    shutil.move(file, "a.png")
    assert locate("../../a.png", None, file.parent) == Path("a.png")
