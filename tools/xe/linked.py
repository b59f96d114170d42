"""Check the shipped SPIR-V on the CPU, linked with the software built-ins of csrc/xe/software.h."""

import argparse
import subprocess
import sys
import tempfile
from ctypes import c_void_p
from functools import cache

import torch

from lightx2v_xpu.attention.dispatch import kinds
from lightx2v_xpu.attention.dispatch.check import ATTENTION
from lightx2v_xpu.backends.xe import XeBackend, twin
from lightx2v_xpu.backends.xe.engine import Engine
from lightx2v_xpu.backends.xe.variants import VARIANTS, Variant
from tools.xe import spirv

BY_NAME = {variant.name: variant for variant in VARIANTS}
# Calls that would become instructions again, and software.h's names for them, of the same length.
RENAMED = {b"intel_sub_group_block_": b"local_sub_group_block_", b"sub_group_barrier": b"lock_step_barrier"}


def link(variant: Variant) -> bytes:
    """Through LLVM, because Debian 12's spirv-link does not know the bfloat16 instructions."""
    bitcode = subprocess.check_output([spirv.TRANSLATOR, "-r", "--spirv-target-env=CL2.0", variant.spirv, "-o", "-"])
    for name, in_software in RENAMED.items():
        bitcode = bitcode.replace(name, in_software)
    with tempfile.NamedTemporaryFile(buffering=0) as shipped:
        shipped.write(bitcode)
        with_shipped = ("-Xclang", "-mlink-bitcode-file", "-Xclang", shipped.name)
        return spirv.translate("software.h", [*variant.options, *with_shipped])


class LinkedTwin(twin.Twin):
    def build(self, variant: Variant) -> c_void_p:
        return self.launcher.build(self.queue(), link(variant), "")


class LinkedBackend(XeBackend):
    def engine(self, device: torch.device) -> Engine:
        return _engine()


_engine = cache(LinkedTwin)


def fault(backend: XeBackend, variant: Variant) -> str | None:
    """The first failure among the checks that a GPU must pass, with each kind of mask and with block lists."""
    plain = kinds.Variant(variant.dtype, variant.head_dim, int8=variant.int8)
    for features in (
        plain,
        plain._replace(listed=True),
        plain._replace(mask=torch.bool),
        plain._replace(mask=torch.float32, dense=True),
        plain._replace(mask=variant.dtype, dense=True, causal=True),
    ):
        if found := ATTENTION.check(backend, features, torch.device("cpu")).fault:
            return f"{features}: {found}"
    return None


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=BY_NAME, default=BY_NAME, metavar="VARIANT")
    names = parser.parse_args().only
    if reason := spirv.missing() or twin.missing():
        sys.exit(reason)
    faults = []
    for name in names:
        faults.append(fault(LinkedBackend(BY_NAME[name].family), BY_NAME[name]))
        print(f"{name:<28}{faults[-1] or 'passed'}", flush=True)
    sys.exit(any(faults))


if __name__ == "__main__":
    main()
