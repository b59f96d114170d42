"""Run the CPU kernel's tests under AddressSanitizer and UBSan, AMX included. Needs Linux and GCC.

Usage, from the repository's root: python -m tools.cpu.sanitize [PYTEST OPTIONS]
"""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

from tools.cpu.testbuild import COMPILER, build

FLAGS = ("-g1", "-fsanitize=address,undefined", "-fno-sanitize-recover=all")
LIBRARY_VARIABLE = "SANITIZED_CPU_KERNEL"
TESTS = (*(f"tests/backends/test_{name}.py" for name in ("kernels", "cpu", "cpu_sparse")), "-k", "cpu-a or test_cpu")


def pytest_load_initial_conftests() -> None:
    """This module is also the pytest plugin that swaps the library, before any back end is made."""
    from lightx2v_xpu.backends import cpu

    cpu.LIBRARY = Path(os.environ[LIBRARY_VARIABLE])


def main() -> int:
    # Python was not built with the sanitizer, whose runtime must load first and find C++'s.
    runtimes = [
        subprocess.check_output([COMPILER, f"-print-file-name={name}"], text=True).strip()
        for name in ("libasan.so", "libstdc++.so")
    ]
    with tempfile.TemporaryDirectory() as folder:
        environment = {
            LIBRARY_VARIABLE: str(build(Path(folder), *FLAGS)),
            "LD_PRELOAD": " ".join(runtimes),
            "ASAN_OPTIONS": "detect_leaks=0",  # Python and torch keep memory until exit
        }
        # Reports go to the real stderr, which pytest's default capture would swallow when the process aborts.
        pytest = [sys.executable, "-m", "pytest", "-p", "tools.cpu.sanitize", "--capture=sys", *TESTS, *sys.argv[1:]]
        return subprocess.run(pytest, env=os.environ | environment).returncode


if __name__ == "__main__":
    sys.exit(main())
