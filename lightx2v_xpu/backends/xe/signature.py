"""A kernel's parameters, as its SPIR-V declares them.

Level Zero copies whatever bytes it is given: it notices neither a host pointer nor a long in an int's place. So every
argument is checked against the module's own types, and converted to them, here.
"""

from array import array
from collections.abc import Sequence
from ctypes import c_float, c_int32, c_int64, c_void_p
from typing import NamedTuple, Self

import torch
from torch import Tensor

from lightx2v_xpu.backends.contract import DTYPES

type Argument = Tensor | int | float | None
"""None is a null pointer."""
type Value = c_void_p | c_int32 | c_int64 | c_float

# From the SPIR-V specification.
HEADER_WORDS, LOCAL_SIZE = 5, 17
ENTRY_POINT, EXECUTION_MODE, TYPE_INT, TYPE_FLOAT, TYPE_POINTER, TYPE_FUNCTION, FUNCTION = 15, 16, 21, 22, 32, 33, 54
SCALARS = {
    (TYPE_INT, 8): "char",
    (TYPE_INT, 16): "short",
    (TYPE_INT, 32): "int",
    (TYPE_INT, 64): "long",
    (TYPE_FLOAT, 32): "float",
}
INTEGERS: dict[str, type[c_int32 | c_int64]] = {"int": c_int32, "long": c_int64}
# A `char*` takes any tensor.
POINTEES = {"short*": DTYPES, "int*": (torch.int32,), "long*": (torch.int64,), "float*": (torch.float32,)}


class Signature(NamedTuple):
    group_size: int
    parameters: tuple[str, ...]
    """Their C types, without signs."""

    @classmethod
    def of(cls, spirv: bytes) -> Self:
        words, at = array("I", spirv), HEADER_WORDS
        types: dict[int, str] = {}
        parameters = {}
        while True:
            length, opcode = divmod(words[at], 2**16)
            operands, at = words[at + 1 : at + length], at + length
            if opcode == ENTRY_POINT:
                entry = operands[1]
            elif opcode == EXECUTION_MODE and operands[1] == LOCAL_SIZE:
                group_size = operands[2]
            elif opcode in (TYPE_INT, TYPE_FLOAT):
                types[operands[0]] = SCALARS.get((opcode, operands[1]), "other")
            elif opcode == TYPE_POINTER:
                types[operands[0]] = types.get(operands[2], "other") + "*"
            elif opcode == TYPE_FUNCTION:
                parameters[operands[0]] = operands[2:]
            elif opcode == FUNCTION and operands[1] == entry:
                return cls(group_size, tuple(types[each] for each in parameters[operands[3]]))

    def values(self, arguments: Sequence[Argument], device: torch.device) -> list[Value]:
        """All but the last parameter, which is the number of a launch's first work-group."""
        return [_value(*pair, device) for pair in zip(self.parameters[:-1], arguments, strict=True)]


def _value(kind: str, argument: Argument, device: torch.device) -> Value:
    if isinstance(argument, Tensor):
        if argument.device == device and (kind == "char*" or argument.dtype in POINTEES.get(kind, ())):
            return c_void_p(argument.data_ptr())
        raise TypeError(f"the kernel takes {kind} on {device}, not a tensor of {argument.dtype} on {argument.device}")
    if argument is None:
        if kind.endswith("*"):
            return c_void_p()
    elif kind == "float":
        return c_float(argument)
    elif kind in INTEGERS and isinstance(argument, int) and (value := INTEGERS[kind](argument)).value == argument:
        return value
    raise TypeError(f"the kernel takes {kind}, not {argument}")
