"""Build the shipped SPIR-V from its source."""

import shutil
import subprocess
import sys
from array import array
from collections.abc import Sequence

from lightx2v_xpu.backends.xe.variants import SOURCES, VARIANTS, Variant

# Debian 12's packages of the same names. Other builds of them may give other bytes.
CLANG, TRANSLATOR = "clang-15", "llvm-spirv-15"
# The driver optimises, for the device in hand.
FRONT_END = ("-target", "spir64", "-c", "-emit-llvm", "-O2", "-Xclang", "-disable-llvm-passes", "-Werror")
EXTENSIONS = "--spirv-ext=+SPV_INTEL_subgroups,+SPV_INTEL_bfloat16_conversion"
# From the SPIR-V specification.
HEADER_WORDS, OP_ENTRY_POINT, OP_DECORATE, USER_SEMANTIC = 5, 15, 71, 5635


def missing() -> str | None:
    if all(map(shutil.which, (CLANG, TRANSLATOR))):
        return None
    return f"the SPIR-V is built with Debian 12's packages: apt-get install {CLANG} {TRANSLATOR}"


def translate(source: str, options: Sequence[str]) -> bytes:
    """SPIR-V for a file in csrc/xe. The name is relative because it ends up in the module."""
    command = [CLANG, *FRONT_END, *options, "-x", "cl", source, "-o", "-"]
    bitcode = subprocess.check_output(command, cwd=SOURCES)
    return subprocess.check_output([TRANSLATOR, EXTENSIONS, "-", "-o", "-"], input=bitcode)


def build(variant: Variant) -> bytes:
    return _with_large_register_file(translate("attention.cl", variant.options))


def _with_large_register_file(module: bytes) -> bytes:
    """Ask for it in the module too, since some SYCL runtimes drop build options.

    OpenCL C has an attribute for this, but the translator makes an invalid module of it.
    """
    words, at = array("I", module), HEADER_WORDS
    while (opcode := words[at] % 2**16) != OP_DECORATE:
        if opcode == OP_ENTRY_POINT:
            kernel = words[at + 2]
        at += words[at] >> 16
    operands = [kernel, USER_SEMANTIC, *array("I", b"num-thread-per-eu 4\0")]
    words[at:at] = array("I", [(1 + len(operands)) << 16 | OP_DECORATE, *operands])
    return words.tobytes()


def main() -> None:
    if reason := missing():
        sys.exit(reason)
    fresh = {variant.spirv: build(variant) for variant in VARIANTS}
    for path in set(SOURCES.glob("spirv/*")) - set(fresh):
        path.unlink()
    for path, module in fresh.items():
        path.write_bytes(module)
    print(f"Built {len(fresh)} SPIR-V modules")


if __name__ == "__main__":
    main()
