import json
import shutil
import tempfile

import numpy as np
import pathvalidate
import pytest
from hypothesis import given
from hypothesis import strategies as st

from lightx2v_xpu.generation import Comparison, Settings, Video

pytest.importorskip("gradio")

from lightx2v_xpu.ui import views
from lightx2v_xpu.ui.gallery import Gallery


def video(prompt="a cat", shade=0):
    record = {"prompt": prompt, "seed": 1, "fps": 8, "frames": 1, "width": 16, "height": 16}
    return Video(np.full((1, 16, 16, 3), shade, np.uint8), record, stages={"steps": 1.0})


def add(gallery, made, stock=None):
    return gallery.add(made, Settings(""), "the report", stock and Comparison(stock, made))


@given(st.text(max_size=300) | st.sampled_from(["../..", "CON", "猫" * 300, "\U00020000" * 300, "a_stock"]))
def test_any_prompt_gives_a_name_that_every_system_takes(prompt):
    with tempfile.TemporaryDirectory() as folder:
        gallery = Gallery(folder)
        name = add(gallery, video(prompt))
        assert pathvalidate.is_valid_filename(name, platform="universal")
        assert [entry.record["prompt"] for entry in gallery.entries()] == [prompt]


def test_comparisons_of_one_second_keep_their_own_sides(tmp_path, monkeypatch):
    monkeypatch.setattr("time.strftime", lambda *_: "now")
    gallery = Gallery(tmp_path)
    for shade in (0, 1):
        add(gallery, video(), video(shade=shade))
    pairs = {entry.path.name: gallery.stock_of(entry).path.name for entry in gallery.entries()}
    assert len(pairs) == len(set(pairs.values())) == 2
    assert {entry.record["psnr"] is None for entry in gallery.entries()} == {True, False}


def test_files_that_are_foreign_damaged_or_deleted_do_no_harm(tmp_path):
    gallery = Gallery(tmp_path / "videos")
    bare, damaged, gone = (gallery.folder / add(gallery, video(prompt)) for prompt in ("bare", "damaged", "gone"))
    assert len(gallery.entries()) == 3
    (gallery.folder / "holiday.mp4").write_bytes(b"not ours")
    bare.with_suffix(".json").unlink()
    record = damaged.with_suffix(".json")
    record.write_text(json.dumps(json.loads(record.read_text()) | {"seconds": "long"}))
    gone.unlink()
    (entry,) = gallery.entries()
    assert f"<h2>{bare.name}</h2>" in views.render("viewer", entry, None)

    shutil.rmtree(gallery.folder)
    assert gallery.entries() == []
    assert gallery.find(add(gallery, video()))
