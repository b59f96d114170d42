"""Builds and checks the Xe kernels without an Intel GPU. csrc/xe/README.md says when to run which."""

import argparse
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from lightx2v_xpu.backends.xe import XeBackend, XeLinear
from lightx2v_xpu.backends.xe.engine import Engine
from lightx2v_xpu.backends.xe.modules import MODULES, SIMD8, SIMD8_PAIRED, SIMD16, VECTOR, Module
from lightx2v_xpu.backends.xe.sparse import XePasses

BUILD = Path(__file__).parents[2] / "build"
BY_NAME = {module.name: module for module in MODULES}
# By the names that Intel's driver and compiler give them.
GPUS = {**dict.fromkeys(["bmg-g21", "bmg-g31", "lnl-m", "ptl-h", "pvc"], SIMD16), "dg2": SIMD8_PAIRED, "arl-h": SIMD8}
LAUNCHERS = {"attention": XeBackend, "product": XeLinear, "rounding": XeLinear}
# That of torch 2.8, the last of libsycl.so.8, and the first of libsycl.so.9 and the latest that pip can install.
SYCL_VERSIONS = ("2025.1.1", "2025.3.3", "2026.0.0", "2026.2.1")


def launcher_of(module: Module, engine: Engine) -> Any:
    """One that runs `module` on `engine`, given CPU tensors."""
    family = getattr(engine, "family", SIMD16) if module.family == VECTOR else module.family
    launcher: Any = LAUNCHERS.get(module.kernel, XePasses)(family)
    launcher.engine = lambda device: engine
    return launcher


def add_selection(parser: argparse.ArgumentParser) -> None:
    text = "the modules with these names; * matches anything (default: all)"
    parser.add_argument("--only", nargs="+", default=["*"], metavar="NAME", help=text)


def selected(patterns: Sequence[str]) -> list[Module]:
    if found := [module for module in MODULES if any(Path(module.name).match(each) for each in patterns)]:
        return found
    raise SystemExit(f"No module is named {' or '.join(patterns)}")
