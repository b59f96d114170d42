import runpy
from pathlib import Path
from urllib.request import ProxyHandler, build_opener

import pytest
from PIL import Image

from lightx2v_xpu.generation import read_record
from tests import tiny

SCRIPTS = Path(__file__).parents[2] / "pipelines"
RUNS = [
    ("wan_t2v", "wan", []),
    ("wan_i2v", "wan_image", ["first.png"]),
    ("hunyuan_video", "hunyuan", []),
    ("cogvideox", "cogvideox", []),
    ("ltx", "ltx", []),
    ("ltx", "ltx", ["--image", "first.png"]),
]


def run(monkeypatch, script, *arguments):
    monkeypatch.setattr("sys.argv", [script, *map(str, arguments)])
    runpy.run_path(str(SCRIPTS / f"{script}.py"), run_name="__main__")


@pytest.mark.parametrize(("script", "family", "image"), RUNS)
def test_a_script_makes_a_video(script, family, image, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    Image.new("RGB", (128, 64), "red").save("first.png")
    run(monkeypatch, script, *image, "a cat runs", "--model", tiny.folder(family))
    frames, made = tiny.read_mp4(f"{script}.mp4")[0], read_record(f"{script}.mp4")
    assert frames.shape == (9, 32, 64, 3)
    assert (made["prompt"], made["image"]) == ("a cat runs", bool(image))
    assert made["backend"] != "stock"
    assert "preset exact" in capsys.readouterr().out


def test_the_launcher_serves_the_page(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    gradio = pytest.importorskip("gradio")
    pages = []

    def visit_and_stop(server):
        pages.append(build_opener(ProxyHandler({})).open(server.local_url).read().decode())
        server.close()

    monkeypatch.setattr(gradio.Blocks, "block_thread", visit_and_stop)
    run(monkeypatch, "gradio_demo", "--model", tiny.folder())
    assert "tiny-wan" in pages[0]


def test_every_script_is_run():
    assert {file.stem for file in SCRIPTS.glob("*.py")} == {"gradio_demo", *(script for script, _, _ in RUNS)}
