"""A build of the CPU kernel for tests, in which software stands in for the AMX instructions."""

import os
import subprocess
from pathlib import Path

HERE = Path(__file__).resolve().parent
COMPILER = os.environ.get("CXX", "g++")


def build(folder: Path, *flags: str) -> Path:
    """Compile into `folder` with GCC's flags, and return the library."""
    library = folder / "cpu_kernel.so"
    sources = sorted((HERE.parents[1] / "csrc" / "cpu").glob("*.cpp"))
    common = ("-std=c++17", "-O1", "-fopenmp", "-fno-strict-aliasing", "-fPIC", "-shared")
    subprocess.run(
        [COMPILER, *common, *flags, "-include", HERE / "software_tiles.h", *sources, "-o", library], check=True
    )
    return library
