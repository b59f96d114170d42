import errno
import os
import stat
from pathlib import Path

import pytest

from lightx2v_xpu.errors import UserError
from lightx2v_xpu.generation import SavedElsewhere, check_output, files
from lightx2v_xpu.generation.files import keep, write_whole

posix = pytest.mark.skipif(os.name != "posix", reason="needs POSIX permissions")


@pytest.fixture(autouse=True)
def folders(tmp_path, monkeypatch):
    for name in ("out", "current", "home", "temporary"):
        (tmp_path / name).mkdir()
    monkeypatch.chdir(tmp_path / "current")
    monkeypatch.setattr(Path, "home", lambda: tmp_path / "home")
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path / "temporary"))


def save(path, overwrite=False):
    return keep(path, lambda scratch: scratch.write_text("video"), b"record", overwrite)


def contents(folder):
    return {each.relative_to(folder).as_posix(): each.read_text() for each in folder.rglob("*") if each.is_file()}


@pytest.mark.parametrize("name", ["a.mp4", "a.json"])
def test_a_file_that_appeared_meanwhile_is_kept_and_so_is_the_video(tmp_path, name):
    (tmp_path / name).write_text("mine")
    assert save(tmp_path / "a.mp4") == tmp_path / "a-2.mp4"
    assert contents(tmp_path) == {name: "mine", "a-2.mp4": "video", "a-2.json": "record"}
    assert save(tmp_path / "a.mp4", overwrite=True) == tmp_path / "a.mp4"
    assert contents(tmp_path) == {"a.mp4": "video", "a.json": "record", "a-2.mp4": "video", "a-2.json": "record"}


@posix
@pytest.mark.parametrize(
    ("before", "after"),
    [({"a.mp4": 0o600}, [0o600, 0o600]), ({"a.mp4": 0o664, "a.json": 0o400}, [0o664, 0o400])],
)
def test_overwriting_keeps_permissions(tmp_path, before, after):
    for name, mode in before.items():
        (tmp_path / name).touch()
        (tmp_path / name).chmod(mode)
    while_written = []
    keep(tmp_path / "a.mp4", lambda scratch: while_written.append(scratch.stat().st_mode & 0o077), b"record", True)
    assert [stat.S_IMODE((tmp_path / name).stat().st_mode) for name in ("a.mp4", "a.json")] == after
    assert while_written == [0]


@pytest.mark.parametrize("locked", ["a.mp4", "a.json"])
def test_a_file_that_is_open_on_windows_keeps_its_record_and_the_video_goes_beside_it(tmp_path, monkeypatch, locked):
    def replace(source, target):
        if locked in (source.name, target.name):
            raise PermissionError(errno.EACCES, "Access is denied")
        return real(source, target)

    real = Path.replace
    monkeypatch.setattr(Path, "replace", replace)
    for name in ("a.mp4", "a.json"):
        (tmp_path / name).write_text("old")
    with pytest.raises(SavedElsewhere, match=r"Access is denied.*a-2\.mp4"):
        save(tmp_path / "a.mp4", overwrite=True)
    assert contents(tmp_path) == {"a.mp4": "old", "a.json": "old", "a-2.mp4": "video", "a-2.json": "record"}


@pytest.mark.parametrize("full", range(1, 5))
def test_with_a_full_disk_the_video_goes_to_the_first_folder_with_room(tmp_path, full):
    order = ["out", "current", "home", "temporary"]

    def write(scratch):
        scratch.write_text("video")
        if scratch.parent.name in order[:full]:
            raise OSError(errno.ENOSPC, "No space left on device")

    with pytest.raises(UserError, match="No space left") as failure:
        keep(tmp_path / "out/a.mp4", write, b"record")
    if full == len(order):
        assert (type(failure.value), contents(tmp_path)) == (UserError, {})
        return
    assert contents(tmp_path) == {f"{order[full]}/a.mp4": "video", f"{order[full]}/a.json": "record"}
    assert failure.value.path == tmp_path / order[full] / "a.mp4"
    assert os.name != "posix" or failure.value.path.stat().st_mode & 0o077 == 0


@pytest.mark.parametrize(
    "name", ["a" * 300, "a" * 251, "take:1", "NUL"], ids=["long", "long record", "colon", "device"]
)
def test_a_name_that_cannot_be_used_is_refused_early_and_loses_nothing_late(tmp_path, monkeypatch, name):
    monkeypatch.setattr(files, "ON_WINDOWS", len(name) < 10)
    with pytest.raises(UserError, match=r"Cannot write|Windows forbids"):
        check_output(tmp_path / f"{name}.mp4")
    with pytest.raises(SavedElsewhere) as failure:
        save(tmp_path / f"{name}.mp4")
    assert contents(tmp_path) == {failure.value.path.name: "video", f"{failure.value.path.stem}.json": "record"}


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
    assert contents(tmp_path) == {"a.mp4": "mine"}


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("a.mp4", r"a\.mp4 exists"),
        ("b.mp4", r"b\.json exists"),
        ("a.gif", r"\.mp4"),
        ("", r"\.mp4"),
        ("absent/a.mp4", "Cannot write"),
    ],
)
def test_an_output_that_cannot_be_written(tmp_path, name, message):
    (tmp_path / "a.mp4").touch()
    (tmp_path / "b.json").touch()
    with pytest.raises(UserError, match=message):
        check_output(tmp_path / name)
