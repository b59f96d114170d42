"""How a call's inputs reach a CUDA graph, which reads fixed addresses. The GPU waits for all that is done here."""

from collections.abc import Hashable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils import _pytree as pytree


@dataclass(slots=True)
class InPlace:
    """An input too large to copy. Only a kernel that adds `shift` to its address may read it."""

    tensor: Tensor
    shift: Tensor | None = None
    """In a graph: how many elements beyond `tensor` the present call's lies, which is a multiple of 16 bytes."""


@dataclass(slots=True)
class Number:
    """One that may change from call to call. A graph finds it in a tensor."""

    value: float | Tensor


class Slots:
    """The memory that a graph reads its inputs from. Tensors whose id is in `lasting` are their own slots."""

    def __init__(self, inputs: Any, device: torch.device, lasting: set[int]) -> None:
        found = dict(enumerate(leaves(inputs)))
        self._copies = {
            i: torch.empty(x.shape, dtype=x.dtype, device=device)
            for i, x in found.items()
            if isinstance(x, Tensor) and id(x) not in lasting
        }
        self._addresses = {i: x.tensor.data_ptr() for i, x in found.items() if isinstance(x, InPlace)}
        self._numbers = [i for i, x in found.items() if isinstance(x, Number)]
        # Shifts and numbers cross in one copy, with a word of eight bytes for each leaf.
        self._shifts = np.zeros(len(found), np.int64)
        self._values = self._shifts.view(np.float64)
        self._sent = torch.from_numpy(self._shifts)
        self._words = torch.empty_like(self._sent, device=device)

    def stand_in(self, inputs: Any) -> Any:
        """`inputs`, as a graph is to read them."""
        found, structure = pytree.tree_flatten(inputs)
        moved = {i: InPlace(found[i].tensor, self._words[i]) for i in self._addresses}
        numbers = {i: Number(self._words.view(torch.float64)[i]) for i in self._numbers}
        return structure.unflatten([(self._copies | moved | numbers).get(i, x) for i, x in enumerate(found)])

    def fill(self, inputs: Any) -> None:
        found = leaves(inputs)
        for i, slot in self._copies.items():
            slot.copy_(found[i])
        for i, address in self._addresses.items():
            self._shifts[i] = (found[i].tensor.data_ptr() - address) // found[i].tensor.itemsize
        for i in self._numbers:
            self._values[i] = found[i].value
        if self._addresses or self._numbers:
            self._words.copy_(self._sent, non_blocking=True)


def leaves(nested: tuple[Any, ...]) -> list[Any]:
    """pytree takes several times as long."""
    found: list[Any] = []
    for x in nested:
        found += leaves(x) if isinstance(x, tuple) else (x,)
    return found


def layout(x: Any) -> Hashable:
    """What must not change in a leaf."""
    if type(x) is InPlace:
        return x.tensor.shape, x.tensor.dtype, x.tensor.stride(), x.tensor.data_ptr() % 16
    if type(x) is Number:
        return Number
    return (x.shape, x.dtype) if isinstance(x, Tensor) else x


def size(inputs: Any) -> int:
    """In bytes."""
    return sum(getattr(getattr(x, "tensor", x), "nbytes", 0) for x in leaves(inputs))
