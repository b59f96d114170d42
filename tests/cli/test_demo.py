import re
from pathlib import Path

import pytest

from lightx2v_xpu import assets, generation
from lightx2v_xpu.cli import main
from tests import tiny

pytestmark = pytest.mark.usefixtures("empty_folder")


def test_it_saves_the_accelerated_clip_and_prints_both_times(capsys):
    Path("demo.mp4").write_text("mine")
    assert main(["demo", "--frames", "1", "--device", "cpu", "--backend", "cpu", "--tolerance", "0.05"]) == 0
    printed = capsys.readouterr().out
    figures = {name: float(figure) for name, figure in re.findall(r"^(\w+) +(\S+) (?:s|dB)\b", printed, re.MULTILINE)}
    assert list(figures) == ["Stock", "Accelerated", "PSNR"]
    assert figures["PSNR"] > 30
    assert printed.endswith("Saved demo-2.mp4\n")
    assert Path("demo.mp4").read_text() == "mine"
    assert re.search(r"Accelerated: load .*, prompt .*, steps .*, decode .*, save ", printed)
    frames, made = tiny.read_mp4("demo-2.mp4")[0], generation.read_record("demo-2.mp4")
    assert frames.shape == (1, 256, 384, 3)
    assert (made["prompt"], made["tolerance"], list(made["backend"])) == (assets.PROMPT, 0.05, ["cpu"])


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["a purple cat"], "colours: red, orange"),
        (["--output", "absent/a.mp4"], "Cannot write"),
        (["--frames", "10"], "9 and 13"),
        (["--device", "cuda:77"], "no cuda:77"),
    ],
)
def test_a_mistake_stops_it_before_the_work(monkeypatch, capsys, arguments, message):
    monkeypatch.delattr(generation, "compare")
    assert main(["demo", *arguments]) == 1
    assert message in capsys.readouterr().err
    assert not list(Path().iterdir())


@pytest.mark.parametrize("command", ["demo", "generate", "ui"])
@pytest.mark.parametrize("tolerance", ["-0.1", "1", "nan"])
def test_a_tolerance_out_of_range(capsys, command, tolerance):
    with pytest.raises(SystemExit):
        main([command, f"--tolerance={tolerance}"])
    assert "at least 0 and below 1" in capsys.readouterr().err
