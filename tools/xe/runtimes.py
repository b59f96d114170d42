"""Launch on simulated GPUs through each SYCL runtime that a supported torch may bring."""

import argparse
import os
import subprocess
import sys
import sysconfig
from pathlib import Path

from tools.xe import BUILD, SYCL_VERSIONS
from tools.xe.as_torch import SYCL

# One for each way in which the runtime drives a queue.
SIMULATE = ("-m", "tools.xe.simulate", "--gpus", "bmg-g21", "dg2", "arl-h", "--only", "product-*-bf16")


def install(version: str) -> Path:
    """A folder for PYTHONPATH that puts this runtime ahead of the environment's own."""
    prefix = BUILD / f"sycl-{version}"
    if not (done := prefix / "installed").exists():
        pip = [
            sys.executable,
            "-m",
            "pip",
            "install",
            "--quiet",
            "--ignore-installed",
            "--no-warn-conflicts",
            "--prefix",
            str(prefix),
        ]
        subprocess.run([*pip, f"{SYCL}=={version}"], check=True)
        done.touch()
    return Path(sysconfig.get_path("purelib", "posix_prefix", {"base": prefix}))


def passes(version: str) -> bool:
    print(f"SYCL runtime {version}", flush=True)
    environment = os.environ | {"PYTHONPATH": str(install(version))}
    return subprocess.run([sys.executable, *SIMULATE], env=environment).returncode == 0


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("versions", nargs="*", default=SYCL_VERSIONS, help=f"default: {' '.join(SYCL_VERSIONS)}")
    if failed := [version for version in parser.parse_args().versions if not passes(version)]:
        sys.exit(f"Failed on {', '.join(failed)}")


if __name__ == "__main__":
    main()
