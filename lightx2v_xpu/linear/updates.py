"""Adding LoRAs to a weight, on each call.

An update under half a step would vanish if the sum were rounded back onto the grid that the weight was stored on. So
the sum is formed on another grid: times `OFF_GRID` in 16 bits, and with a peak of 127 times that in int8. Rounding
errors are then unrelated to the update, which survives on average. On fp8 weights that holds down to about a sixth of
a step of bf16, since their few mantissas fall on only so many places within a step.
"""

from collections.abc import Sequence
from typing import Literal, NamedTuple

import torch
from torch import Tensor

from lightx2v_xpu.linear.plain import working_dtype

# fp8's values are 16 steps of bf16 apart, and the golden ratio spreads them most evenly between two steps.
OFF_GRID = 1 - 0.618034 / 16

type Kind = Literal["low rank", "kronecker", "dense", "bias"]


class Update(NamedTuple):
    kind: Kind
    tensors: Sequence[Tensor]
    """(up, down), (w1, w2), (the weight's difference,) or (the bias's,)."""
    factor: float


def shape_of(kind: Kind, tensors: Sequence[Tensor]) -> tuple[int, ...] | None:
    """The shape of the tensor that these update, or None if they do not make an update of this kind."""
    match kind, [tuple(x.shape) for x in tensors]:
        case "low rank", [(rows, rank), (same, columns)] if rank == same:
            return rows, columns
        case "kronecker", [(a, b), (c, d)]:
            return a * c, b * d
        case "dense" | "bias", [shape]:
            return shape
    return None


def merged(weight: Tensor, updates: Sequence[Update]) -> Tensor:
    """`OFF_GRID` times the sum of `weight` and its updates, rounded once."""
    whole = [update for update in updates if update.kind != "low rank"]
    dtype = torch.promote_types(weight.dtype, torch.float32) if whole else working_dtype(weight.dtype, weight.device)
    total = weight.to(dtype)
    for kind, tensors, factor in whole:
        wide = [x.to(dtype) for x in tensors]
        total = total.add(torch.kron(*wide) if kind == "kronecker" else wide[0], alpha=factor)
    pairs = [(tensors[0], tensors[1], factor) for kind, tensors, factor in updates if kind == "low rank"]
    if not pairs:
        return (total * OFF_GRID).to(weight.dtype)
    # The largest factor is applied in fp32, so that a small one does not push fp16 factors out of range.
    most = max(abs(factor) for _, _, factor in pairs)
    ups = torch.cat([up.to(dtype) * (factor / most) for up, _, factor in pairs], 1)
    downs = torch.cat([down.to(dtype) for _, down, _ in pairs])
    return torch.addmm(total, ups, downs, beta=OFF_GRID, alpha=OFF_GRID * most).to(weight.dtype)
