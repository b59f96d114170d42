from fractions import Fraction

import numpy as np
import pytest

from lightx2v_xpu.errors import UserError
from lightx2v_xpu.generation import Video, check_output, save_video
from lightx2v_xpu.generation.files import write_whole
from tests import tiny

COLOURS = np.array([(255, 0, 0), (0, 255, 0), (0, 0, 255), (0, 0, 0), (255, 255, 255)], np.uint8)
VIDEO = Video(np.tile(COLOURS[:, None, None], (1, 32, 48, 1)), {"fps": 12.5, "prompt": '猫 "runs";\n=#\\'})


def test_frames_colours_rate_and_metadata_survive(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "take:1").mkdir()
    frames, rate, metadata = tiny.read_mp4(save_video(VIDEO, "take:1/%d 猫.mp4").absolute())
    assert np.abs(frames.astype(int) - VIDEO.frames).max() <= 4
    assert (rate, metadata) == (Fraction(25, 2), {"format": 1, **VIDEO.metadata})


@pytest.mark.parametrize(("name", "saved"), [("a.gif", "a.gif.mp4"), ("a", "a.mp4"), ("a.MP4", "a.MP4")])
def test_the_name_says_that_the_file_is_an_mp4(tmp_path, name, saved):
    assert [save_video(VIDEO, tmp_path / name)] == list(tmp_path.iterdir()) == [tmp_path / saved]


def test_a_file_that_appeared_meanwhile_is_kept_and_so_is_the_video(tmp_path):
    (taken := tmp_path / "a.mp4").write_text("mine")
    assert save_video(VIDEO, taken) == tmp_path / "a-2.mp4"
    assert taken.read_text() == "mine"
    assert save_video(VIDEO, taken, overwrite=True) == taken
    assert len(tiny.read_mp4(taken)[0]) == len(COLOURS)


@pytest.mark.parametrize(
    ("fault", "raised"), [(KeyboardInterrupt(), KeyboardInterrupt), (OSError(28, "Full"), UserError)]
)
def test_a_failed_write_leaves_nothing_and_harms_nothing(tmp_path, fault, raised):
    def write(scratch):
        scratch.write_text("half")
        raise fault

    (old := tmp_path / "a.mp4").write_text("mine")
    with pytest.raises(raised):
        write_whole(old, write, overwrite=True)
    assert [(each.name, each.read_text()) for each in tmp_path.iterdir()] == [("a.mp4", "mine")]


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("a.mp4", "exists"),
        ("a.gif", r"\.mp4"),
        ("", r"\.mp4"),
        ("absent/a.mp4", "Cannot write"),
        ("a" * 300 + ".mp4", "Cannot write"),
    ],
    ids=["taken", "suffix", "folder", "no folder", "too long"],
)
def test_an_output_that_cannot_be_written(tmp_path, name, message):
    (tmp_path / "a.mp4").touch()
    with pytest.raises(UserError, match=message):
        check_output(tmp_path / name)
