"""Build the launcher against each of several SYCL runtimes, and run shipped SPIR-V through it on the CPU."""

import argparse
import os
import subprocess
import sys
import sysconfig
from pathlib import Path

from lightx2v_xpu.backends.xe import launcher, twin
from tools.xe import BUILD

# That of torch 2.8, a late one with libsycl.so.8, and one with libsycl.so.9.
VERSIONS = ("2025.1.1", "2025.3.2", "2026.1.2")
VARIANTS = ("simd16-bf16-64", "simd8-fp16-64", "simd8-paired-bf16-64-int8")
# The second half says which library the process really loaded.
CHILD = """
import psutil
from tools.xe import linked
try:
    linked.main()
finally:
    print(*(each.path for each in psutil.Process().memory_maps() if "libsycl." in each.path))
"""


def install(version: str) -> Path:
    """A folder for PYTHONPATH that puts this runtime ahead of the environment's own."""
    prefix = BUILD / f"sycl-{version}"
    if not (done := prefix / "installed").exists():
        packages = (f"{name}=={version}" for name in (launcher.SYCL, twin.OPENCL))
        pip = [sys.executable, "-m", "pip", "install", "--quiet", "--ignore-installed", "--prefix", str(prefix)]
        subprocess.run([*pip, *packages], check=True)
        done.touch()
    return Path(sysconfig.get_path("purelib", "posix_prefix", {"base": prefix}))


def passes(version: str) -> bool:
    print(f"SYCL runtime {version}", flush=True)
    environment = os.environ | {"PYTHONPATH": str(install(version))}
    return subprocess.run([sys.executable, "-c", CHILD, "--only", *VARIANTS], env=environment).returncode == 0


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("versions", nargs="*", default=VERSIONS, help=f"default: {' '.join(VERSIONS)}")
    if failed := [version for version in parser.parse_args().versions if not passes(version)]:
        sys.exit(f"Failed on {', '.join(failed)}")


if __name__ == "__main__":
    main()
