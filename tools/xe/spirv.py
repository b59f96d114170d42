"""Build the shipped SPIR-V from its source, or check that the committed files are what the source gives."""

import argparse
import shutil
import subprocess
import sys
from collections.abc import Sequence

from lightx2v_xpu.backends.xe.variants import SOURCES, VARIANTS

# Debian 12's packages of the same names. Other builds of them may give other bytes.
CLANG, TRANSLATOR = "clang-15", "llvm-spirv-15"
# The driver optimises, for the device in hand.
FRONT_END = ("-target", "spir64", "-c", "-emit-llvm", "-O2", "-Xclang", "-disable-llvm-passes", "-Werror")
EXTENSIONS = "--spirv-ext=+SPV_INTEL_subgroups,+SPV_INTEL_bfloat16_conversion"


def translate(source: str, options: Sequence[str]) -> bytes:
    """SPIR-V for a file in csrc/xe. The name is relative because it ends up in the module."""
    if not all(map(shutil.which, (CLANG, TRANSLATOR))):
        sys.exit(f"The SPIR-V is built with Debian 12's packages: apt-get install {CLANG} {TRANSLATOR}")
    command = [CLANG, *FRONT_END, *options, "-x", "cl", source, "-o", "-"]
    bitcode = subprocess.check_output(command, cwd=SOURCES)
    return subprocess.check_output([TRANSLATOR, EXTENSIONS, "-", "-o", "-"], input=bitcode)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--check", action="store_true", help="change nothing, and fail on any difference")
    check = parser.parse_args().check

    fresh = {variant.spirv: translate("attention.cl", variant.options) for variant in VARIANTS}
    committed = {path: path.read_bytes() for path in SOURCES.glob("spirv/*")}
    stale = sorted(path for path in fresh | committed if fresh.get(path) != committed.get(path))
    if check and stale:
        names = ", ".join(path.name for path in stale)
        sys.exit(f"Not what the source gives: {names}. Run: python -m tools.xe.spirv")
    for path in stale:
        if path in fresh:
            path.write_bytes(fresh[path])
        else:
            path.unlink()
    print(f"{len(fresh)} SPIR-V modules match their source")


if __name__ == "__main__":
    main()
