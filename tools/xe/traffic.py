"""Count the bytes that the PyTorch form of each sparse pass moves, and the time that takes at a B580's 456 GB/s.

Each operation is taken to read its inputs and write its outputs once; a cache would save some. Nothing is computed.
"""

from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from typing import Any
from unittest import mock

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from lightx2v_xpu.attention.layer_state import Budget
from lightx2v_xpu.attention.sparse import rows
from lightx2v_xpu.attention.sparse.check import run_all
from lightx2v_xpu.attention.sparse.layout import lay_out
from lightx2v_xpu.attention.sparse.stages import Job
from lightx2v_xpu.backends.contract import Call, Result, empty_result, unexpanded
from lightx2v_xpu.backends.sparse import Passes

BANDWIDTH = 456e9
SIZES = {"Wan 1.3B, 480p": ((21, 30, 52), 12), "Wan 14B, 720p": ((21, 45, 80), 40)}
# These touch only as much of their first argument as they gather or scatter.
INDEXING = ("index", "gather", "take")


class Traffic(TorchDispatchMode):
    """Stands for the passes, whose operations it counts, and for the attention kernel."""

    def __init__(self) -> None:
        super().__init__()
        self.moved: Counter[str] = Counter()
        self.operations: Counter[str] = Counter()

    def run(self, call: Call) -> Result:
        return Result(*empty_result(call))

    def __getattr__(self, name: str) -> Callable[..., None]:
        def counted(*arguments: Any) -> None:
            self._pass = name
            with self:
                getattr(Passes(), name)(*arguments)

        return counted if hasattr(Passes, name) else super().__getattribute__(name)

    def __torch_dispatch__(self, operation: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = operation(*args, **kwargs or {})
        if not operation.is_view and "view" not in operation.__name__:
            sizes = [unexpanded(x).nbytes for x in tree_leaves((args, result)) if isinstance(x, Tensor)]
            if operation.__name__.startswith(INDEXING):
                sizes = [sizes[-2 if result is args[0] else -1]] * 2
            self.moved[self._pass] += sum(sizes[operation.__name__.startswith("copy_") :])
            self.operations[self._pass] += 1
        return result


def main() -> None:
    for label, (grid, heads) in SIZES.items():
        x = torch.empty(1, grid[0] * grid[1] * grid[2], heads, 128, dtype=torch.bfloat16, device="meta")
        call, traffic = Call(x, x, x, 128**-0.5), Traffic()
        both: Any = traffic
        # The last step reads the errors, which meta tensors cannot give.
        with suppress(NotImplementedError), mock.patch.object(rows, "workers", return_value=20):
            run_all(Job(call, lay_out(call, Budget(0.1, grid)), both, both), int8=True)
        print(f"{label}: exact attention is {4 * x.numel() * x.shape[1] / 1e12:.1f} TFLOP")
        for name, moved in traffic.moved.items():
            print(f"  {name:<14}{traffic.operations[name]:5} operations{moved / 1e9:8.2f} GB", end="")
            print(f"{moved / BANDWIDTH * 1e3:8.1f} ms")


if __name__ == "__main__":
    main()
