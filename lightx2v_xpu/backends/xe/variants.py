"""The builds of csrc/xe/attention.cl. Everything else about a call is a run-time argument."""

from importlib import resources
from itertools import product
from pathlib import Path
from typing import NamedTuple

import torch

from lightx2v_xpu.backends.contract import DTYPES

SOURCES = Path(str(resources.files("lightx2v_xpu.csrc"))) / "xe"


class Family(NamedTuple):
    name: str
    lanes: int
    alignment: int
    """Rows of Q, K, V and the output start on this many bytes, and fill whole multiples of it."""
    paired: bool = False
    """Two sub-groups share each operand, as only Arc A-series can. The twin has no such build."""


SIMD16 = Family("simd16", lanes=16, alignment=64)
SIMD8 = Family("simd8", lanes=8, alignment=32)
FAMILIES = (SIMD16, SIMD8)
SIMD8_PAIRED = SIMD8._replace(name="simd8-paired", paired=True)

HEAD_DIMS = (64, 128, 256)


class Variant(NamedTuple):
    family: Family
    dtype: torch.dtype
    int8: bool
    head_dim: int
    """The largest that it serves."""

    @property
    def name(self) -> str:
        dtype = "bf16" if self.dtype == torch.bfloat16 else "fp16"
        return f"{self.family.name}-{dtype}-{self.head_dim}" + "-int8" * self.int8

    @property
    def out_dim(self) -> int:
        """How many of the output's channels one work-group computes."""
        return self.head_dim if self.head_dim <= 128 else 64

    @property
    def options(self) -> list[str]:
        """What an OpenCL C compiler needs to build it."""
        macros = {
            "LANES": self.family.lanes,
            "PAIRED": int(self.family.paired),
            "HEAD_DIM": self.head_dim,
            "OUT_DIM": self.out_dim,
            "BF16": int(self.dtype == torch.bfloat16),
            "INT8": int(self.int8),
        }
        return ["-cl-std=CL2.0", *(f"-D{name}={value}" for name, value in macros.items())]

    @property
    def spirv(self) -> Path:
        return SOURCES / "spirv" / f"{self.name}.spv"


VARIANTS = tuple(Variant(*choice) for choice in product((*FAMILIES, SIMD8_PAIRED), DTYPES, (False, True), HEAD_DIMS))


def variant_for(family: Family, dtype: torch.dtype, int8: bool, head_dim: int) -> Variant:
    return Variant(family, dtype, int8, next(size for size in HEAD_DIMS if size >= head_dim))
