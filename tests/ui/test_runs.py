import time

import pytest

from lightx2v_xpu.errors import UserError
from lightx2v_xpu.generation import Settings
from tests import tiny

pytest.importorskip("gradio")

from lightx2v_xpu.ui import views
from lightx2v_xpu.ui.gallery import Gallery
from lightx2v_xpu.ui.progress import Progress
from lightx2v_xpu.ui.runs import MAX_WAITING, Runs

EXACT = {"preset": "exact", "compile": False}


@pytest.fixture
def runs(tmp_path):
    made = Runs(tiny.load(), Gallery(tmp_path))
    yield made
    made.close()


def finish(runs):
    while any(run.active for run in runs.listed):
        time.sleep(0.05)


def test_a_failure_is_shown_and_the_next_video_is_made(runs, gate):
    gate.close(after=0)
    runs.submit(Settings("a cat"), EXACT, False)
    failing = runs.submit(Settings("a cat"), EXACT | {"backend": "none such"}, False)
    runs.submit(Settings("a dog"), EXACT, False)
    gate.open()
    finish(runs)
    assert runs.listed == (failing,)
    assert "The terminal has the details" in views.render("queue", runs.listed, runs.time_left, False)
    assert "a-dog" in runs.newest


def test_a_model_with_no_preview_still_makes_its_video(tmp_path, monkeypatch):
    monkeypatch.setattr("lightx2v_xpu.generation.preview.is_flow", lambda _: False)
    runs = Runs(tiny.load(), Gallery(tmp_path))
    runs.submit(Settings("a cat"), EXACT, False)
    finish(runs)
    assert (runs.listed, len(list(tmp_path.glob("*.mp4")))) == ((), 1)


def test_the_queue_has_an_end(runs, gate):
    gate.close(after=0)
    runs.submit(Settings("a cat"), EXACT, False)
    gate.wait()
    waiting = [runs.submit(Settings("a cat"), EXACT, False) for _ in range(MAX_WAITING)]
    with pytest.raises(UserError, match="waiting already"):
        runs.submit(Settings("a cat"), EXACT, False)
    runs.cancel(waiting[0].id)
    assert runs.submit(Settings("a cat"), EXACT, False).state == "waiting"


@pytest.mark.parametrize(
    ("marks", "decode", "expected"),
    [
        ((0,), 5, ""),
        ((0, 30), 5, "about 2 min left"),
        ((0, 20, 30), 5, "about 31 s left"),  # the first step's 20 s do not count
        ((0, 20, 30), None, "about 26 s left, then the decode"),
        ((0, 6, 12, 18, 24, 30), 9, "about 5 s left"),
        ((0, 6, 12, 18, 24, 30), 2, ""),  # overdue
    ],
)
def test_the_time_left(monkeypatch, marks, decode, expected):
    monkeypatch.setattr("lightx2v_xpu.ui.progress.monotonic", lambda: 34)
    assert Progress("", 5, marks).time_left(decode) == expected
