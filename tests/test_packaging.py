"""A wheel built from the sdist, on a machine with no compiler. `make install-check` is the slow, full version."""

import os
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest
import torch

from lightx2v_xpu.backends import cpu

ROOT = Path(__file__).parents[1]
HOMES = {"lightx2v_xpu": "lightx2v_xpu", "assets": "lightx2v_xpu/assets", "csrc": "lightx2v_xpu/csrc"}
BUILT = shutil.ignore_patterns("__pycache__", "*.so", "*.pyd")

WITHOUT_THE_KERNEL = """
import torch, lightx2v_xpu
print(lightx2v_xpu.__file__)
q = torch.ones(1, 8, 1, 64, dtype=torch.bfloat16)
assert torch.equal(lightx2v_xpu.sdp(q, q, q), q)
lightx2v_xpu.sdp(q, q, q, backend="cpu")
"""


def files(folder):
    return {path.relative_to(folder) for path in folder.rglob("*") if path.is_file()}


@pytest.mark.skipif(not any(cpu.LIBRARY.parent.glob("_cpu_kernel*")), reason="the CPU kernel was not built")
def test_a_kernel_that_was_built_loads():
    reason = cpu.CpuBackend().missing(torch.device("cpu"))
    assert reason is None or "this processor" in reason


@pytest.mark.skipif(sys.platform != "linux", reason="hides the compiler through CC and CXX")
def test_without_a_compiler_all_else_installs_and_the_kernel_says_why(tmp_path):
    source, site = tmp_path / "source", tmp_path / "site"
    for folder in HOMES:
        shutil.copytree(ROOT / folder, source / folder, ignore=BUILT)
    for name in ("pyproject.toml", "setup.py", "MANIFEST.in", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, source)
    expected = {home / path for folder, home in HOMES.items() for path in files(source / folder)}

    build = [sys.executable, "-m", "build", "--no-isolation", "--outdir", tmp_path, source]
    subprocess.run(build, env=os.environ | {"CC": "false", "CXX": "false"}, check=True)
    with zipfile.ZipFile(next(tmp_path.glob("*.whl"))) as wheel:
        wheel.extractall(site)
        assert "-py3-none-" in wheel.filename
    assert {path for path in files(site) if path.parts[0] == "lightx2v_xpu"} == expected

    run = subprocess.run([sys.executable, "-c", WITHOUT_THE_KERNEL], cwd=site, capture_output=True, text=True)
    assert Path(run.stdout.strip()).is_relative_to(site)
    assert "install a C++ compiler" in run.stderr or "is for x86-64" in run.stderr
