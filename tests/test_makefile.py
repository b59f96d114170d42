"""Which torch the Makefile takes, with a stand-in for Python whose pip reaches only some indexes."""

import shutil
import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = pytest.mark.skipif(sys.platform != "linux" or not shutil.which("make"), reason="needs Linux and make")

PYTHON = """#!/bin/sh
case $1 in
    -I) echo "{gpu}" ;;
    -m) mkdir -p "$3/bin" && cp "$0.pip" "$3/bin/pip" ;;
esac
"""
PIP = """#!/bin/sh
case "$*" in
    *+*--index-url*) {pytorch_index} || exit 1 ;;
    *+*) exit 1 ;;
esac
echo "$3" >"$(dirname "$0")/../installed"
"""


@pytest.mark.parametrize(
    ("gpu", "pytorch_index", "build"),
    [("", True, "+cpu"), ("", False, ""), ("Arc B-series", True, "+xpu"), ("Arc B-series", False, None)],
)
def test_only_a_machine_without_an_intel_gpu_settles_for_pypis_build(tmp_path, gpu, pytorch_index, build):
    for name, text in {"python": PYTHON, "python.pip": PIP}.items():
        (tmp_path / name).write_text(text.format(gpu=gpu, pytorch_index=str(pytorch_index).lower()))
        (tmp_path / name).chmod(0o755)
    command = ["make", "torch", f"PYTHON={tmp_path}/python", f"VENV={tmp_path}/env", "TORCH_VERSION=9", "PYPI_FITS="]
    run = subprocess.run(command, cwd=Path(__file__).parents[1], env={"PATH": "/usr/bin:/bin"}, capture_output=True)
    if build is None:
        assert run.returncode
        assert b"Only torch's XPU build sees an Intel GPU" in run.stderr
        assert [path.name for path in (tmp_path / "env").iterdir()] == ["bin"]
    else:
        assert (run.returncode, (tmp_path / "env/installed").read_text()) == (0, f"torch==9{build}\n")


def test_the_probe_for_a_gpu_needs_no_library():
    probe = Path(__file__).parents[1] / "lightx2v_xpu/placement/pci.py"
    assert subprocess.run([sys.executable, "-I", "-S", probe], capture_output=True).stderr == b""
