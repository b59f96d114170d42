"""Check that the DLLs in Intel's Windows wheels of the SYCL runtime export every function that a launch calls."""

import argparse
import subprocess
import sys
import tempfile
import zipfile
from pathlib import Path

from lightx2v_xpu.backends.xe import sycl
from tools.xe import SYCL_VERSIONS
from tools.xe.as_torch import SYCL


def faults(version: str) -> list[str]:
    with tempfile.TemporaryDirectory() as folder:
        pip = [sys.executable, "-m", "pip", "download", "--quiet", "--no-deps", "--only-binary=:all:"]
        subprocess.run([*pip, "--platform", "win_amd64", "--dest", folder, f"{SYCL}=={version}"], check=True)
        with zipfile.ZipFile(next(Path(folder).glob("*.whl"))) as wheel:
            if not (library := next(filter(sycl.LIBRARY.search, wheel.namelist()), None)):
                return ["its DLL"]
            exported = subprocess.check_output(["objdump", "-p", wheel.extract(library, folder)], text=True).split()
    return [name for name in sycl.MICROSOFT if name not in exported]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("versions", nargs="*", default=SYCL_VERSIONS, help=f"default: {' '.join(SYCL_VERSIONS)}")
    lacking = {version: faults(version) for version in parser.parse_args().versions}
    for version, names in lacking.items():
        print(f"{SYCL} {version}:", f"lacks {', '.join(names)}" if names else f"all {len(sycl.MICROSOFT)} found")
    sys.exit(any(lacking.values()))


if __name__ == "__main__":
    main()
