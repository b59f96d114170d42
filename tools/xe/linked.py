"""Check the shipped SPIR-V on the CPU, linked with the software built-ins of csrc/xe/software.h."""

import argparse
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from ctypes import c_size_t, c_void_p
from functools import cache
from typing import Any

import torch

from lightx2v_xpu.attention.dispatch import kinds
from lightx2v_xpu.attention.dispatch.check import ATTENTION
from lightx2v_xpu.attention.sparse import check as sparse
from lightx2v_xpu.backends.xe import twin
from lightx2v_xpu.backends.xe.modules import Attention, Module, Pack, Product, Rounding
from lightx2v_xpu.choice import Operation
from lightx2v_xpu.linear import dispatch
from tools.xe import add_selection, launcher_of, selected, spirv

# Calls that would become instructions again, and software.h's names for them, of the same length.
RENAMED = {b"intel_sub_group_block_": b"local_sub_group_block_", b"sub_group_barrier": b"lock_step_barrier"}


def link(module: Module) -> bytes:
    """Through LLVM, because Debian 12's spirv-link does not know the bfloat16 instructions."""
    bitcode = subprocess.check_output([spirv.TRANSLATOR, "-r", "--spirv-target-env=CL2.0", module.spirv, "-o", "-"])
    for name, in_software in RENAMED.items():
        bitcode = bitcode.replace(name, in_software)
    with tempfile.NamedTemporaryFile(buffering=0) as shipped:
        shipped.write(bitcode)
        with_shipped = ("-Xclang", "-mlink-bitcode-file", "-Xclang", shipped.name)
        return spirv.translate("software.h", [*module.options, *with_shipped])


class LinkedTwin(twin.Twin):
    def build(self, module: Module) -> c_void_p:
        linked = link(module)
        return self.load(twin.create("clCreateProgramWithIL", self.context, linked, c_size_t(len(linked))), module)


_engine = cache(LinkedTwin)


def checks(module: Module) -> Iterator[tuple[Operation[Any, Any], Any]]:
    """Those that a GPU must pass, down each path of the module's code."""
    if isinstance(module, Attention):
        plain = kinds.Variant(module.dtype, module.head_dim, int8=module.int8)
        yield ATTENTION, plain
        yield ATTENTION, plain._replace(listed=True)
        yield ATTENTION, plain._replace(mask=torch.bool)
        yield ATTENTION, plain._replace(mask=torch.float32, dense=True)
        yield ATTENTION, plain._replace(mask=module.dtype, dense=True, causal=True)
    elif isinstance(module, Product | Rounding):
        yield from ((dispatch.INT8, dispatch.Variant(module.dtype, inputs)) for inputs in (192, 256))
    else:
        dim = module.head_dim if isinstance(module, Pack) else 72
        yield from ((sparse.SPARSE, sparse.Variant(module.dtype, dim, int8)) for int8 in (False, True))


def fault(module: Module) -> str | None:
    for operation, variant in checks(module):
        if found := operation.check(launcher_of(module, _engine()), variant, torch.device("cpu")).fault:
            return f"{variant}: {found}"
    return None


def main() -> None:
    add_selection(parser := argparse.ArgumentParser(description=__doc__))
    modules = selected(parser.parse_args().only)
    if reason := spirv.missing() or twin.missing():
        sys.exit(reason)
    faults = []
    for module in modules:
        faults.append(fault(module))
        print(f"{module.name:<38}{faults[-1] or 'passed'}", flush=True)
    sys.exit(any(faults))


if __name__ == "__main__":
    main()
