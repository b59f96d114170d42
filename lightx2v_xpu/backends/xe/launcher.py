"""Compiles csrc/xe/launcher.cpp against the SYCL runtime that came with torch, and calls it.

That runtime's ABI changes from year to year, so no launcher built in advance would fit every torch.
"""

import ctypes
import logging
import os
import shlex
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from ctypes import c_char_p, c_float, c_int, c_int32, c_int64, c_size_t, c_void_p
from functools import cache
from importlib import metadata
from pathlib import Path
from typing import Any, NamedTuple

import torch

from lightx2v_xpu.backends.xe import builds
from lightx2v_xpu.backends.xe.variants import SOURCES

logger = logging.getLogger(__name__)

SYCL = "intel-sycl-rt"
WINDOWS = sys.platform == "win32"


class Arguments(NamedTuple):
    """The kernel's parameters, in order. The launch adds the number of its first work-group to `ints`."""

    pointers: Sequence[int]
    longs: Sequence[int]
    ints: Sequence[int]
    scale: float


@cache
def version_of(distribution: str) -> str | None:
    try:
        return metadata.version(distribution)
    except metadata.PackageNotFoundError:
        return None


@cache
def file_of(distribution: str, pattern: str) -> Path:
    for file in metadata.files(distribution) or ():
        if file.match(pattern):
            return Path(str(file.locate())).resolve()
    raise RuntimeError(f"{distribution} has no {pattern}; reinstall it")


def compiler() -> list[str]:
    named = os.environ.get("CXX") or ("cl" if WINDOWS else "c++")
    return [named] if WINDOWS else shlex.split(named)


@cache
def missing() -> str | None:
    """Why the launcher cannot be built or loaded, if so."""
    installed = version_of(SYCL)
    year = str(torch.version.xpu or "")[:4]
    if installed is None or not installed.startswith(year):
        wanted = f"{SYCL}=={year}.*" if year else SYCL
        found = f"this torch needs the {year} SYCL runtime, not {installed}" if installed else "no SYCL runtime"
        return f'{found}: pip install "{wanted}"'
    if shutil.which(compiler()[0]) is None:
        fix = "install Visual Studio Build Tools and use its x64 Native Tools prompt" if WINDOWS else "install g++"
        return f"no C++ compiler ({compiler()[0]}) to build the launcher with: {fix}, or set CXX"
    return None


def compile_command(source: Path, output: str, libraries: Sequence[Path]) -> list[str]:
    includes = [f"-I{file_of(SYCL, header).parents[1]}" for header in ("sycl/sycl.hpp", "CL/cl.h")]
    sycl = file_of(SYCL, "sycl.lib" if WINDOWS else "libsycl.so")
    inputs = [*compiler(), *includes, *map(str, (source, sycl, *libraries))]
    if WINDOWS:
        return [*inputs, "/nologo", "/std:c++17", "/Zc:__cplusplus", "/EHsc", "/MD", "/O2", "/w", "/LD", f"/Fe{output}"]
    # The loader reuses the runtime that torch has loaded; the search path serves when there is none, and with
    # the old tag it also serves Intel's libraries that have no path of their own.
    search = ["-Wl,--disable-new-dtags", "-Xlinker", "-rpath", "-Xlinker", str(sycl.parent)]
    return [*inputs, *search, "-std=c++17", "-O2", "-w", "-fPIC", "-shared", "-o", output]


class Launcher:
    def __init__(self, source: str = "launcher.cpp", libraries: Sequence[Path] = ()) -> None:
        output = Path(source).with_suffix(".dll" if WINDOWS else ".so").name
        command = compile_command(SOURCES / source, output, libraries)

        def build() -> bytes:
            logger.info("Compiling the Xe kernel's launcher for SYCL %s, once", version_of(SYCL))
            with tempfile.TemporaryDirectory() as folder:
                done = subprocess.run(command, cwd=folder, capture_output=True, text=True, errors="replace")
                if done.returncode:
                    raise RuntimeError(f"{command[0]} could not build the Xe launcher: {done.stderr or done.stdout}")
                return Path(folder, output).read_bytes()

        self._library = ctypes.CDLL(str(builds.built(output, [str(version_of(SYCL)), *command], build)))

    def call(self, name: str, *arguments: Any) -> None:
        function = getattr(self._library, name)
        function.restype = c_char_p
        if (error := function(*arguments)) is not None:
            raise RuntimeError(f"{name}: {error.decode(errors='replace')}")

    def create(self, name: str, *arguments: Any) -> c_void_p:
        """Call a function whose last parameter receives a new object."""
        created = c_void_p()
        self.call(name, *arguments, ctypes.byref(created))
        return created

    def build(self, queue: c_void_p, spirv: bytes, options: str) -> c_void_p:
        return self.create("xe_build", queue, spirv, c_size_t(len(spirv)), options.encode())

    def launch(self, queue: c_void_p, kernel: c_void_p, groups: range, group_size: int, arguments: Arguments) -> None:
        lists = (
            (c_void_p, arguments.pointers),
            (c_int64, arguments.longs),
            (c_int32, (*arguments.ints, groups.start)),
        )
        arrays = [part for kind, values in lists for part in ((kind * len(values))(*values), c_int(len(values)))]
        sizes = c_size_t(len(groups)), c_size_t(group_size)
        self.call("xe_launch", queue, kernel, *sizes, *arrays, c_float(arguments.scale))
