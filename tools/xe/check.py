"""Compile every shipped module for each GPU that runs it, and hold the result to its limits."""

import argparse
import os
import sys
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

from lightx2v_xpu.backends.xe.modules import Attention, Module, Product
from tools.xe import GPUS, add_selection, selected
from tools.xe.assembly import usual_path
from tools.xe.ocloc import Compiled, Ocloc, from_sid

# By a part of the names of its built-ins. The compiler accepts some of them for GPUs that lack them.
EXTENSIONS = {
    b"_matrix_mad_": "cl_intel_subgroup_matrix_multiply_accumulate",
    b"_split_matrix_mad_": "cl_intel_subgroup_split_matrix_multiply_accumulate",
    b"_2d_block_": "cl_intel_subgroup_2d_block_io",
    b"SPV_INTEL_subgroups": "cl_intel_subgroup_local_block_io",
    b"SPV_INTEL_bfloat16_conversion": "cl_intel_bfloat16_conversions",
}
# The most, for each dpas on the usual path, by module and GPU.
BUDGETS: dict[str, dict[str, float]] = {
    "attention-simd16-bf16-128/bmg-*": {"others": 4, "loads": 0.3},
    "attention-simd8-paired-bf16-128/dg2": {"others": 6},
    "attention-simd8-paired-*-128-int8/dg2": {"others": 8},
    "product-*/bmg-*": {"others": 2},
}
ROW = "{:<38}{:<9}{:>10}{:>7}{:>10}{:>6}{:>8}{:>7}"


class Measurement(NamedTuple):
    module: Module
    gpu: str
    registers: int
    spilled_bytes: int
    local_bytes: int
    others: float
    loads: float
    unfused: bool
    unresolved: list[str]
    unsupported: list[str]

    def faults(self) -> Iterator[str]:
        module = self.module
        yield from (f"unresolved symbol {name}" for name in self.unresolved)
        yield from (f"the GPU lacks {name}" for name in self.unsupported)
        if module.registers > 128 and self.registers != module.registers:  # a GPU may give a small kernel fewer
            yield f"{self.registers} registers, not {module.registers}"
        if self.spilled_bytes:
            yield f"{self.spilled_bytes} bytes spilled"
        if self.unfused and module.family.paired:
            yield "the compiler unfused the vector engines, which dpasw needs fused"
        for pattern, budget in BUDGETS.items():
            for name, most in budget.items():
                if Path(module.name, self.gpu).match(pattern) and getattr(self, name) > most:
                    yield f"{getattr(self, name):.3f} {name} for each dpas, past the budget of {most}"

    def __str__(self) -> str:
        sizes = self.registers, self.spilled_bytes, self.local_bytes // 1024
        counts = (count, f"{self.others:.2f}", f"{self.loads:.3f}") if (count := products(self.module)) else "---"
        return ROW.format(self.module.name, self.gpu, *sizes, *counts)


def products(module: Module) -> int:
    """The dpas of a sub-group in one turn of the module's loop; 0 for a pass whose speed is that of memory."""
    if isinstance(module, Attention):  # 8 keys by 32 bytes of K in each, or 16 keys by 8 channels of V
        keys = 64 if module.family.lanes == 8 else 32
        return keys // 8 * module.head_dim * (1 if module.int8 else 2) // 32 + keys // 16 * module.out_dim // 8
    return 32 * isinstance(module, Product)


def measure(module: Module, gpu: str, compiled: Compiled, extensions: set[str]) -> Measurement:
    facts, spirv, count = compiled.environment, module.spirv.read_bytes(), products(module)
    path = usual_path(compiled.assembly, count) if count and not compiled.unresolved else []
    return Measurement(
        module,
        gpu,
        registers=int(facts["grf_count"]),
        spilled_bytes=int(facts.get("spill_size", 0)) + int(facts.get("private_size", 0)),
        local_bytes=int(facts.get("slm_size", 0)),
        others=sum(not instruction.is_product for instruction in path) / max(count, 1),
        loads=sum(instruction.is_load for instruction in path) / max(count, 1),
        unfused="require_disable_eufusion" in facts,
        unresolved=compiled.unresolved,
        unsupported=[name for mark, name in EXTENSIONS.items() if mark in spirv and name not in extensions],
    )


def main() -> None:
    add_selection(parser := argparse.ArgumentParser(description=__doc__))
    parser.add_argument("--gpus", nargs="+", choices=GPUS, default=GPUS)
    parser.add_argument("--ocloc", help="the compiler to use (default: Debian sid's, unpacked into build/)")
    args = parser.parse_args()
    ocloc = Ocloc([args.ocloc]) if args.ocloc else from_sid()
    extensions = {gpu: ocloc.extensions(gpu) for gpu in args.gpus}

    def build(module: Module, gpu: str) -> Measurement:
        return measure(module, gpu, ocloc.compile(module, gpu), extensions[gpu])

    print(f"ocloc {ocloc.run('--version')}. The last three columns count one turn of the loop on its usual path:")
    print("its dpas, and for each of those the other instructions and the load messages.\n")
    print(ROW.format("module", "GPU", "registers", "spill", "local KB", "dpas", "others", "loads"))
    builds = [(module, gpu) for module in selected(args.only) for gpu in args.gpus if module.serves(GPUS[gpu])]
    faults = []
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        for found in pool.map(lambda pair: build(*pair), builds):
            print(found, flush=True)
            faults += [f"{found.module.name} on {found.gpu}: {fault}" for fault in found.faults()]
    if faults:
        sys.exit("\n".join(["", *faults]))
    print(f"\nAll {len(builds)} builds are within their limits.")


if __name__ == "__main__":
    main()
