"""Python started in a clone imports the clone's package, whatever is installed."""

import os
import subprocess
import sys
import sysconfig
from pathlib import Path


def test_a_clone_that_is_not_installed_says_how_to_install_it():
    # Without `site`, Python finds the libraries but not an editable installation.
    run = subprocess.run(
        [sys.executable, "-S", "-m", "lightx2v_xpu", "--help"],
        cwd=Path(__file__).parents[1],
        env=os.environ | {"PYTHONPATH": sysconfig.get_path("platlib")},
        capture_output=True,
        text=True,
    )
    assert "pip install -e ." in run.stderr.splitlines()[-1]
