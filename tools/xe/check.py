"""Compile every shipped variant for each GPU that runs it, and hold the result to its limits."""

import argparse
import os
import sys
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

from lightx2v_xpu.backends.xe.gpu import DRIVER_OPTIONS
from lightx2v_xpu.backends.xe.variants import SIMD8, SIMD8_PAIRED, SIMD16, VARIANTS, Variant
from tools.xe.assembly import usual_path
from tools.xe.ocloc import Compiled, Ocloc, from_sid

TARGETS = {
    SIMD16: ("pvc", "bmg-g21", "bmg-g31", "lnl-m", "ptl-h"),
    SIMD8: ("arl-h",),
    SIMD8_PAIRED: ("dg2",),
}
# By a part of the names of its built-ins. The compiler accepts some of them for GPUs that lack them.
EXTENSIONS = {
    b"_matrix_mad_": "cl_intel_subgroup_matrix_multiply_accumulate",
    b"_split_matrix_mad_": "cl_intel_subgroup_split_matrix_multiply_accumulate",
    b"_2d_block_": "cl_intel_subgroup_2d_block_io",
    b"SPV_INTEL_subgroups": "cl_intel_subgroup_local_block_io",
    b"SPV_INTEL_bfloat16_conversion": "cl_intel_bfloat16_conversions",
}
# The most, for each dpas on the usual path.
BUDGETS: dict[tuple[str, str], dict[str, float]] = {
    ("simd16-bf16-128", "bmg-g21"): {"others": 4, "loads": 0.3},
    ("simd16-bf16-128", "bmg-g31"): {"others": 4, "loads": 0.3},
    ("simd8-paired-bf16-128", "dg2"): {"others": 8},
}
REGISTERS = 256
LARGEST_TUNED_HEAD_DIM = 128
ROW = "{:<28}{:<9}{:>10}{:>7}{:>10}{:>6}{:>8}{:>7}"


class Measurement(NamedTuple):
    variant: Variant
    target: str
    registers: int
    spilled_bytes: int
    local_bytes: int
    others: float
    loads: float
    unfused: bool
    unresolved: list[str]
    unsupported: list[str]

    def faults(self) -> Iterator[str]:
        yield from (f"unresolved symbol {name}" for name in self.unresolved)
        yield from (f"the GPU lacks {name}" for name in self.unsupported)
        if self.registers != REGISTERS:
            yield f"{self.registers} registers, not {REGISTERS}"
        if self.spilled_bytes and self.variant.head_dim <= LARGEST_TUNED_HEAD_DIM:
            yield f"{self.spilled_bytes} bytes spilled"
        if self.unfused and self.variant.family.paired:
            yield "the compiler unfused the vector engines, which dpasw needs fused"
        for name, most in BUDGETS.get((self.variant.name, self.target), {}).items():
            if getattr(self, name) > most:
                yield f"{getattr(self, name):.3f} {name} for each dpas, past the budget of {most}"

    def __str__(self) -> str:
        sizes = self.registers, self.spilled_bytes, self.local_bytes // 1024, products(self.variant)
        return ROW.format(self.variant.name, self.target, *sizes, f"{self.others:.2f}", f"{self.loads:.3f}")


def products(variant: Variant) -> int:
    """The dpas that a sub-group needs for 32 keys: 8 keys by 32 bytes of K in each, or 16 keys by 8 channels of V."""
    return 4 * variant.head_dim * (1 if variant.int8 else 2) // 32 + 2 * variant.out_dim // 8


def measure(variant: Variant, target: str, compiled: Compiled, extensions: set[str]) -> Measurement:
    facts, spirv, count = compiled.environment, variant.spirv.read_bytes(), products(variant)
    path = [] if compiled.unresolved else usual_path(compiled.assembly, count)
    return Measurement(
        variant,
        target,
        registers=int(facts["grf_count"]),
        spilled_bytes=int(facts.get("spill_size", 0)) + int(facts.get("private_size", 0)),
        local_bytes=int(facts["slm_size"]),
        others=sum(not instruction.is_product for instruction in path) / count,
        loads=sum(instruction.is_load for instruction in path) / count,
        unfused="require_disable_eufusion" in facts,
        unresolved=compiled.unresolved,
        unsupported=[name for mark, name in EXTENSIONS.items() if mark in spirv and name not in extensions],
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ocloc", help="the compiler to use (default: Debian sid's, unpacked into build/)")
    parser.add_argument("--options", default=DRIVER_OPTIONS, help="for the compiler (default: the launcher's)")
    args = parser.parse_args()
    ocloc = Ocloc([args.ocloc]) if args.ocloc else from_sid()
    extensions = {target: ocloc.extensions(target) for targets in TARGETS.values() for target in targets}

    def build(variant: Variant, target: str) -> Measurement:
        return measure(variant, target, ocloc.compile(variant.spirv, target, args.options), extensions[target])

    print(f"ocloc {ocloc.run('--version')}. The last three columns count one step of 32 keys on the usual path:")
    print("its dpas, and for each of those the other instructions and the load messages.\n")
    print(ROW.format("variant", "target", "registers", "spill", "local KB", "dpas", "others", "loads"))
    builds = [(variant, target) for variant in VARIANTS for target in TARGETS[variant.family]]
    faults = []
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        for found in pool.map(build, *zip(*builds, strict=True)):
            print(found, flush=True)
            faults += [f"{found.variant.name} on {found.target}: {fault}" for fault in found.faults()]
    if faults:
        sys.exit("\n".join(["", *faults]))
    print(f"\nAll {len(builds)} builds are within their limits.")


if __name__ == "__main__":
    main()
