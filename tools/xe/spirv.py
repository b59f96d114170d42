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
HEADER_WORDS, OP_FUNCTION, OP_LABEL = 5, 54, 248


def missing() -> str | None:
    if all(map(shutil.which, (CLANG, TRANSLATOR))):
        return None
    return f"the SPIR-V is built with Debian 12's packages: apt-get install {CLANG} {TRANSLATOR}"


def translate(source: str, options: Sequence[str]) -> bytes:
    """SPIR-V for a file in csrc/xe. The name is relative because it ends up in the module."""
    command = [CLANG, *FRONT_END, *options, "-x", "cl", source, "-o", "-"]
    bitcode = subprocess.check_output(command, cwd=SOURCES)
    return _declarations_first(subprocess.check_output([TRANSLATOR, EXTENSIONS, "-", "-o", "-"], input=bitcode))


def _declarations_first(module: bytes) -> bytes:
    """SPIR-V wants functions without a body before the rest, but the translator puts an annotated kernel first."""
    words = array("I", module)
    starts, defined, at = [], set(), HEADER_WORDS
    while at < len(words):
        length, opcode = divmod(words[at], 2**16)
        if opcode == OP_FUNCTION:
            starts.append(at)
        elif opcode == OP_LABEL:
            defined.add(starts[-1])
        at += length
    functions = sorted(zip(starts, [*starts[1:], at], strict=True), key=lambda span: span[0] in defined)
    return b"".join(words[start:end].tobytes() for start, end in [(0, starts[0]), *functions])


def build(variant: Variant) -> bytes:
    return translate("attention.cl", variant.options)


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
