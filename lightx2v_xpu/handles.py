"""How a Python object reaches a custom op: as a number in a tensor.

The op looks the object up at run time. A compiled graph carries only the tensor, so every layer shares one compiled
block, and a change to the object recompiles nothing.
"""

import itertools
import weakref
from typing import Any

import torch
from torch import Tensor

_numbers = itertools.count()
_alive: "weakref.WeakValueDictionary[int, Any]" = weakref.WeakValueDictionary()


def new_handle(owner: object) -> Tensor:
    """A copied or unpickled owner needs a new one."""
    number = next(_numbers)
    _alive[number] = owner
    with torch.inference_mode(False):
        return torch.tensor(number, device="cpu")


def owner_of(handle: Tensor) -> Any:
    """None if it is gone."""
    return _alive.get(int(handle))
