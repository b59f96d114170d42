import json
import tempfile
from argparse import Namespace
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from lightx2v_xpu import generation
from lightx2v_xpu.cli import batch, main
from lightx2v_xpu.generation import Settings, Video, read_record, save_video
from tests.cli.commands import command, files

pytestmark = pytest.mark.usefixtures("empty_folder")


def made(name="prompt", folder=Path()):
    return {file.stem: read_record(file)[name] for file in sorted(folder.glob("*.mp4"))}


def resume(prompts, folder=Path(), count=1, seed=None, **settings):
    """Plan a batch, and save a blank clip with its record for each job."""
    args = Namespace(count=count, seed=seed, resume=True, overwrite=False, prompts=True, output=None)
    jobs = batch.plan(args, Settings("", seed=seed or 0, **settings), prompts, folder / "clip.mp4")
    for file, each in jobs.items():
        assert save_video(Video(np.zeros((1, 16, 16, 3), np.uint8), vars(each) | {"fps": 8}), file) == file
    return [each.prompt for each in jobs.values()]


def test_an_interrupted_batch_keeps_its_videos_and_resumes(monkeypatch, capsys):
    Path("prompts.txt").write_bytes("a cat\r\n\r\na dog\r\na red cat".encode("utf-8-sig"))
    begun, real = [], generation.generate

    def interrupted_once(pipe, settings, **options):
        begun.append(settings.prompt)
        if len(begun) == 2:
            raise KeyboardInterrupt
        return real(pipe, settings, **options)

    monkeypatch.setattr(generation, "generate", interrupted_once)
    arguments = command("--prompts", "prompts.txt", "-o", "clip.mp4", "--sigmas", "1,.5,0", "--guidance", "2")
    assert main(arguments) == 130
    assert files() == ["clip-001.json", "clip-001.mp4", "prompts.txt"]
    assert main(arguments) == 1
    for left in (2, 0):
        assert main([*arguments, "--resume"]) == 0
        assert f"left to make: {left} of 3" in capsys.readouterr().err
    assert begun == ["a cat", "a dog", "a dog", "a red cat"]
    assert made() == {"clip-001": "a cat", "clip-002": "a dog", "clip-003": "a red cat"}


@given(
    st.lists(st.sampled_from("abcd"), min_size=1, max_size=4), st.lists(st.sampled_from("abcd"), min_size=1, max_size=4)
)
def test_however_the_prompts_are_edited_each_line_has_one_video(before, after):
    with tempfile.TemporaryDirectory() as name:
        resume(before, folder := Path(name))
        old = made(folder=folder)
        resume(after, folder)
        now = made(folder=folder)
        assert now.items() >= old.items()
        assert all(list(now.values()).count(each) == max(before.count(each), after.count(each)) for each in "abcd")
        assert resume(after, folder) == []


def test_only_a_whole_video_with_its_record_counts_and_nothing_is_replaced():
    resume(list("abcd"))
    Path("clip-001.mp4").unlink()
    Path("clip-002.mp4").write_bytes(b"")
    Path("clip-003.json").unlink()
    assert resume(list("abcd")) == list("abc")
    assert json.loads(Path("clip-001.json").read_bytes())["prompt"] == "a"
    assert [read_record(f"clip-00{number}.mp4")["prompt"] for number in (4, 5, 6, 7)] == list("dabc")


def test_a_video_with_other_settings_than_those_given_does_not_count():
    resume(["a"], steps=4, seed=5)
    assert resume(["a"]) == resume(["a"], steps=4, seed=5) == []
    assert resume(["a"], steps=50) == resume(["a"], seed=6) == ["a"]
    assert resume(["a"], steps=4, seed=5, count=2) == ["a"]


def test_several_random_seeds_from_one_load(capsys):
    for _ in range(2):
        assert main(command("a cat", "--count", "2", "--seed", "random")) == 0
    said, seeds = capsys.readouterr().err, made("seed")
    assert list(seeds) == ["video-001", "video-002", "video-003", "video-004"]
    assert len(set(seeds.values())) == 4
    assert all(f"Seed {seed} for {name}.mp4" in said for name, seed in seeds.items())
    assert said.count("Times: load") == 2
