"""The shipped SPIR-V modules: each is one build of a kernel in csrc/xe. All else about a call is an argument."""

from dataclasses import dataclass
from importlib import resources
from itertools import product
from pathlib import Path
from typing import ClassVar, NamedTuple

import torch

from lightx2v_xpu.backends.contract import DTYPES

SOURCES = Path(str(resources.files("lightx2v_xpu.csrc"))) / "xe"


class Family(NamedTuple):
    name: str
    lanes: int
    alignment: int
    """The rows that its kernels read start on this many bytes, and fill whole multiples of it."""
    paired: bool = False
    """Two sub-groups share each operand, as only Arc A-series can. The twin has no such build."""


SIMD16 = Family("simd16", lanes=16, alignment=64)
SIMD8 = Family("simd8", lanes=8, alignment=32)
FAMILIES = (SIMD16, SIMD8)
SIMD8_PAIRED = SIMD8._replace(name="simd8-paired", paired=True)
XMX_FAMILIES = (*FAMILIES, SIMD8_PAIRED)
VECTOR = Family("vector", lanes=16, alignment=32)
"""The passes that need no XMX engine, and so have one build for every GPU."""

HEAD_DIMS = (64, 128, 256)


@dataclass(frozen=True)
class Module:
    kernel: ClassVar[str]
    """The name of its function, and of its source file."""
    family: Family
    dtype: torch.dtype

    @property
    def name(self) -> str:
        return f"{self.kernel}-{self.family.name}-{'bf16' if self.dtype == torch.bfloat16 else 'fp16'}"

    @property
    def macros(self) -> dict[str, int]:
        return {"LANES": self.family.lanes, "PAIRED": self.family.paired, "BF16": self.dtype == torch.bfloat16}

    @property
    def options(self) -> list[str]:
        """What an OpenCL C compiler needs to build it."""
        return ["-cl-std=CL2.0", *(f"-D{name}={value:d}" for name, value in self.macros.items())]

    @property
    def driver_options(self) -> str:
        """What a GPU's driver needs."""
        return "-ze-opt-greater-than-4GB-buffer-required" + " -ze-opt-large-register-file" * (self.registers > 128)

    @property
    def registers(self) -> int:
        """Of each thread. With 256, half as many threads run."""
        return 128 if self.family == VECTOR else 256

    def serves(self, family: Family) -> bool:
        """Whether a GPU of that family runs it."""
        return self.family in (family, VECTOR)

    @property
    def spirv(self) -> Path:
        return SOURCES / "spirv" / f"{self.name}.spv"


@dataclass(frozen=True)
class Attention(Module):
    kernel = "attention"
    int8: bool
    head_dim: int
    """The largest that it serves."""

    @property
    def name(self) -> str:
        return f"{super().name}-{self.head_dim}" + "-int8" * self.int8

    @property
    def out_dim(self) -> int:
        """How many of the output's channels one work-group computes."""
        return self.head_dim if self.head_dim <= 128 else 64

    @property
    def macros(self) -> dict[str, int]:
        return super().macros | {"HEAD_DIM": self.head_dim, "OUT_DIM": self.out_dim, "INT8": self.int8}


class Product(Module):
    kernel = "product"

    @property
    def block(self) -> tuple[int, int]:
        """The tokens and the output channels of one work-group."""
        return 256, 16 * self.family.lanes

    @property
    def macros(self) -> dict[str, int]:
        return super().macros | {"TOKENS": self.block[0], "CHANNELS": self.block[1]}


class Rounding(Module):
    kernel = "rounding"


@dataclass(frozen=True)
class Pack(Module):
    kernel = "pack"
    head_dim: int
    """The largest that it serves."""

    @property
    def name(self) -> str:
        return f"{super().name}-{self.head_dim}"

    @property
    def macros(self) -> dict[str, int]:
        return super().macros | {"HEAD_DIM": self.head_dim}

    @property
    def registers(self) -> int:
        return self.head_dim


class Unpaired(Module):
    """It has too few products to need pairs."""

    def serves(self, family: Family) -> bool:
        return self.family.lanes == family.lanes


class ScoreBlocks(Unpaired):
    kernel = "score_blocks"


class Unpack(Unpaired):
    kernel = "unpack"


MODULES: tuple[Module, ...] = (
    *(Attention(*choice) for choice in product(XMX_FAMILIES, DTYPES, (False, True), HEAD_DIMS)),
    *(Product(*choice) for choice in product(XMX_FAMILIES, DTYPES)),
    *(Rounding(VECTOR, dtype) for dtype in DTYPES),
    *(Pack(VECTOR, *choice) for choice in product(DTYPES, HEAD_DIMS[1:])),
    *(kind(*choice) for kind in (ScoreBlocks, Unpack) for choice in product(FAMILIES, DTYPES)),
)
