import json
from dataclasses import replace
from fractions import Fraction

import av
import numpy as np
import pytest

from lightx2v_xpu.errors import UserError
from lightx2v_xpu.generation import Sound, Video, read_record, save_video
from tests import tiny

COLOURS = np.array([(255, 0, 0), (0, 255, 0), (0, 0, 255), (0, 0, 0), (255, 255, 255)], np.uint8)
VIDEO = Video(np.tile(COLOURS[:, None, None], (1, 32, 48, 1)), {"fps": 12.5, "prompt": '猫 "runs";\n=#\\'})


def test_frames_colours_rate_and_metadata_survive(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "take:1").mkdir()
    frames, rate, metadata = tiny.read_mp4(save_video(VIDEO, "take:1/%d 猫.mp4").absolute())
    assert np.abs(frames.astype(int) - VIDEO.frames).max() <= 4
    assert (rate, metadata) == (Fraction(25, 2), {"format": 1, "fps": 12.5})
    assert read_record("take:1/%d 猫.mp4") == read_record("take:1/%d 猫.json") == VIDEO.metadata


@pytest.mark.parametrize(("name", "saved"), [("a.gif", "a.gif.mp4"), ("a", "a.mp4"), ("a.MP4", "a.MP4")])
def test_the_name_says_that_the_file_is_an_mp4(tmp_path, name, saved):
    assert save_video(VIDEO, tmp_path / name) == tmp_path / saved
    assert {each.name for each in tmp_path.iterdir()} == {saved, f"{saved[:-4]}.json"}


@pytest.mark.parametrize("embed", [False, True])
def test_sharing_the_mp4_shares_prompts_only_when_asked_and_folders_never(tmp_path, embed):
    private = {"prompt": "secret1", "negative_prompt": "secret2", "notes": ["secret3"], "paths": {"model": "~/secret4"}}
    data = save_video(
        replace(VIDEO, metadata={"fps": 8, **private}), tmp_path / "a.mp4", embed_prompt=embed
    ).read_bytes()
    assert [b"secret%d" % number in data for number in (1, 2, 3, 4)] == [embed, embed, False, False]
    assert json.loads((tmp_path / "a.json").read_bytes()) == {"format": 1, "fps": 8, **private}


def test_the_same_frames_give_the_same_file(tmp_path):
    noise = np.random.default_rng(0).integers(256, size=(96, 200, 3), dtype=np.uint8)
    frames = np.stack([noise[:, shift : shift + 136] for shift in range(33)])
    saved = [save_video(Video(frames, {"fps": 8}, stages={"steps": n}), tmp_path / "a.mp4") for n in range(3)]
    (data,) = {each.read_bytes() for each in saved}
    assert b" mbtree=0 " in data  # with which they differ only on some processors


@pytest.mark.parametrize(("channels", "rate"), [(1, 44_100), (2, 24_000)])
def test_sound_keeps_its_pitch_and_its_channels(tmp_path, channels, rate):
    pitches = np.array([440, 880][:channels])
    tones = np.sin(2 * np.pi * pitches[:, None] * np.arange(rate * 2 // 5) / rate).astype(np.float32) / 2
    with av.open(str(save_video(replace(VIDEO, sound=Sound(tones, rate)), tmp_path / "a.mp4"))) as container:
        assert container.streams.audio[0].rate == rate
        heard = np.hstack([piece.to_ndarray() for piece in container.decode(audio=0)])[:, : tones.shape[1]]
    assert np.abs(heard - tones).mean() < 0.01


@pytest.mark.parametrize("short_by", [1, 500, 50_000])
def test_a_disk_that_fills_at_any_point_is_noticed(tmp_path, monkeypatch, short_by):
    resource = pytest.importorskip("resource")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", str(tmp_path))
    video = Video(np.random.default_rng(0).integers(256, size=(9, 96, 128, 3), dtype=np.uint8), {"fps": 8})
    size, limits = save_video(video, "whole.mp4").stat().st_size, resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size - short_by, limits[1]))
    try:
        with pytest.raises(UserError, match=r"Cannot write a\.mp4.*Nor is there room"):
            save_video(video, "a.mp4")
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert {each.name for each in tmp_path.iterdir()} == {"whole.mp4", "whole.json"}


def test_a_record_that_belongs_to_another_video_is_passed_over(tmp_path):
    save_video(VIDEO, tmp_path / "a.mp4")
    (tmp_path / "a.json").write_text('{"format": 1, "fps": 30, "prompt": "another"}')
    assert read_record(tmp_path / "a.mp4") == {"fps": 12.5}


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_record_as_notepad_saves_it(tmp_path, encoding):
    save_video(VIDEO, tmp_path / "a.mp4")
    file = tmp_path / "a.json"
    file.write_text(file.read_text("utf-8"), encoding, newline="\r\n")
    assert read_record(tmp_path / "a.mp4") == VIDEO.metadata


@pytest.mark.parametrize(
    ("name", "data", "message"),
    [
        ("a.json", b"[" * 10**5, "no record"),
        ("a.json", b"[]", "no record"),
        ("a.json", b'{"format": 1,\n}', "not valid JSON.*line"),
        ("a.json", b'{"format": 2}', "Upgrade"),
        ("a.mp4", b"", "no record"),
        ("a.mp4", b"ffconcat version 1.0\nfile b.mp4\n", "no record"),
    ],
    ids=["deep", "list", "comma", "newer", "empty", "playlist"],
)
def test_what_is_no_record(tmp_path, name, data, message):
    save_video(VIDEO, tmp_path / "b.mp4")
    (tmp_path / name).write_bytes(data)
    with pytest.raises(UserError, match=message):
        read_record(tmp_path / name)
