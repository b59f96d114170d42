"""Python started in a clone imports the clone's package, whatever is installed."""

import os
import subprocess
import sys
import sysconfig
from pathlib import Path


def test_a_clone_that_is_not_installed_finds_its_model_and_kernels():
    # Without `site`, Python finds the libraries but not an editable installation.
    program = "from lightx2v_xpu import assets, csrc; print(assets.MODEL, *csrc.__path__, sep='\\n')"
    root = Path(__file__).parents[1]
    environment = os.environ | {"PYTHONPATH": sysconfig.get_path("platlib")}
    found = subprocess.check_output([sys.executable, "-S", "-c", program], cwd=root, env=environment, text=True)
    assert [Path(line) for line in found.splitlines()] == [root / "assets/shapes", root / "csrc"]
