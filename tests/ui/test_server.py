import os
import stat
import subprocess
import sys

import httpx
import pytest

from lightx2v_xpu.cli import main
from tests import tiny

pytest.importorskip("gradio")


@pytest.mark.skipif(sys.platform == "win32", reason="sends SIGTERM and reads permission bits")
def test_uploads_are_private_and_go_when_the_server_is_killed(tmp_path):
    (temporary := tmp_path / "tmp").mkdir()
    command = [sys.executable, "-m", "lightx2v_xpu", "ui", "--model", tiny.folder(), "--preset", "fast"]
    environment = os.environ | {"TMPDIR": str(temporary)}
    with subprocess.Popen(command, cwd=tmp_path, env=environment, umask=0o022, stdout=subprocess.PIPE) as server:
        try:
            url = server.stdout.readline().split()[1].decode()
            with httpx.Client(base_url=url, trust_env=False, timeout=60) as web:
                web.post("gradio_api/upload", files={"files": ("private.png", b"picture")}).raise_for_status()
                fields = {each["props"].get("label"): each["props"] for each in web.get("config").json()["components"]}
            assert fields["Preset"]["value"] == "fast"
            (upload,) = temporary.rglob("private.png")
            for folder in (temporary / upload.relative_to(temporary).parts[0], tmp_path / "videos"):
                assert stat.S_IMODE(folder.stat().st_mode) == 0o700
            server.terminate()
            assert server.wait(60) == 0
        finally:
            server.kill()
    assert not upload.exists()


def test_an_output_folder_that_cannot_be_made_is_refused_before_loading(tmp_path, capsys):
    (tmp_path / "taken").touch()
    assert main(["ui", "--model", "not/there", "--output-dir", str(tmp_path / "taken")]) == 1
    assert "Cannot keep videos in" in capsys.readouterr().err
