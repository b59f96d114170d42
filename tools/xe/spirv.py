"""Build the shipped SPIR-V from its source."""

import argparse
import shutil
import subprocess
import sys
from collections.abc import Sequence

from lightx2v_xpu.backends.xe.modules import MODULES, SOURCES, Module
from tools.xe import add_selection, selected

# Debian 12's packages of the same names. Other builds of them may give other bytes.
CLANG, TRANSLATOR = "clang-15", "llvm-spirv-15"
# The driver optimises, for the device in hand.
FRONT_END = ("-target", "spir64", "-c", "-emit-llvm", "-O2", "-Xclang", "-disable-llvm-passes", "-Werror")
EXTENSIONS = "--spirv-ext=+SPV_INTEL_subgroups,+SPV_INTEL_bfloat16_conversion"


def missing() -> str | None:
    if all(map(shutil.which, (CLANG, TRANSLATOR))):
        return None
    return f"the SPIR-V is built with Debian 12's packages: apt-get install {CLANG} {TRANSLATOR}"


def translate(source: str, options: Sequence[str]) -> bytes:
    """SPIR-V for a file in csrc/xe. The name is relative because it ends up in the module."""
    command = [CLANG, *FRONT_END, *options, "-x", "cl", source, "-o", "-"]
    bitcode = subprocess.check_output(command, cwd=SOURCES)
    return subprocess.check_output([TRANSLATOR, EXTENSIONS, "-", "-o", "-"], input=bitcode)


def build(module: Module) -> bytes:
    return translate(f"{module.kernel}.cl", module.options)


def main() -> None:
    add_selection(parser := argparse.ArgumentParser(description=__doc__))
    modules = selected(parser.parse_args().only)
    if reason := missing():
        sys.exit(reason)
    fresh = {module.spirv: build(module) for module in modules}
    for path in set(SOURCES.glob("spirv/*")) - {module.spirv for module in MODULES}:
        path.unlink()
    for path, spirv in fresh.items():
        path.write_bytes(spirv)
    print(f"Built {len(fresh)} SPIR-V modules")


if __name__ == "__main__":
    main()
