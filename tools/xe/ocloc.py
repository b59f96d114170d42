"""Intel's offline compiler, which turns SPIR-V into a GPU's own code as the driver would."""

import re
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from lightx2v_xpu.backends.xe.modules import Module
from tools.xe import sid


class Compiled(NamedTuple):
    assembly: str
    environment: dict[str, str]
    """What the kernel asks of the device, such as `grf_count` and `spill_size`."""
    unresolved: list[str]
    """ocloc reports success even when it does not know a built-in."""


class Ocloc(NamedTuple):
    command: Sequence[str]

    def run(self, *arguments: str | Path, folder: str | None = None) -> str:
        done = subprocess.run([*self.command, *arguments], cwd=folder, capture_output=True, text=True)
        if done.returncode:
            sys.exit(f"ocloc {' '.join(map(str, arguments))} failed:\n{done.stdout}{done.stderr}")
        return done.stdout.strip()

    def extensions(self, device: str) -> set[str]:
        with tempfile.TemporaryDirectory() as folder:  # it also writes the answer to a file
            return set(self.run("query", "CL_DEVICE_EXTENSIONS", "-device", device, folder=folder).split())

    def compile(self, module: Module, device: str) -> Compiled:
        with tempfile.TemporaryDirectory() as folder:
            source = ("-spirv_input", "-file", module.spirv, "-options", module.driver_options)
            self.run("compile", "-device", device, *source, "-output", "kernel", "-output_no_suffix", folder=folder)
            self.run("disasm", "-device", device, "-file", "kernel.bin", "-dump", "parts", folder=folder)
            symbols = subprocess.check_output(["readelf", "--syms", "--wide", "kernel.bin"], cwd=folder, text=True)
            return Compiled(
                Path(folder, f"parts/.text.{module.kernel}.asm").read_text(),
                dict(re.findall(r"(\w+): +(\w+)$", Path(folder, "parts/.ze_info").read_text(), re.MULTILINE)),
                re.findall(r" UND (?!__INTEL_PATCH)(\S+)", symbols),  # the driver fills those in
            )


def from_sid() -> Ocloc:
    return Ocloc([*sid.runner(), str(min(sid.ROOT.glob("usr/bin/ocloc*")))])
