"""Whether a kernel computes a variant correctly on a device, against float64 on the CPU."""

import math
from typing import NamedTuple

import torch

from lightx2v_xpu.attention.choice.kinds import Variant
from lightx2v_xpu.attention.choice.probe import typical
from lightx2v_xpu.attention.choice.problems import on_cpu, problems
from lightx2v_xpu.attention.choice.timing import wait
from lightx2v_xpu.backends import reference
from lightx2v_xpu.backends.contract import Backend, Call, empty_result
from lightx2v_xpu.errors import is_out_of_memory

# A correct kernel's worst row is off by under one epsilon of its dtype; a key lost from it, by many.
EPSILONS = 3
LONGEST_MESSAGE = 300


class Verdict(NamedTuple):
    fault: str | None = None
    lasting: bool = True
    """False when the circumstances are to blame, such as a full memory, so that the next process tries again."""

    @staticmethod
    def of(error: Exception) -> "Verdict":
        message = " ".join(f"{type(error).__name__}: {error}".split())[:LONGEST_MESSAGE]
        return Verdict(f"it raised {message}", lasting=not (isinstance(error, OSError) or is_out_of_memory(error)))


def check(backend: Backend, variant: Variant, device: torch.device, under_load: bool = False) -> Verdict:
    """`under_load` ends with a call that fills the device, to draw out a crash or hang that small ones do not."""
    try:
        for name, call in problems(variant, device):
            if fault := _fault(backend, call):
                return Verdict(f"{fault} ({name})")
        if under_load:
            backend.run(typical(variant, device))
            wait(device)
    except Exception as error:
        return Verdict.of(error)
    return Verdict()


def _run(backend: Backend, call: Call) -> tuple[torch.Tensor, torch.Tensor]:
    for x in empty_result(call):  # The allocator hands this memory out next, so a tile left unwritten shows.
        x.fill_(math.nan)
    del x
    out, lse = backend.run(call)
    assert lse is not None, "no log-sum-exp was returned"
    return out.cpu().double(), lse.cpu().double()


def _fault(backend: Backend, call: Call) -> str | None:
    out, lse = _run(backend, call)
    exact, exact_lse = reference.attend(on_cpu(call), torch.float64)
    assert exact_lse is not None
    limit = EPSILONS * torch.finfo(call.v.dtype).eps
    sizes = exact.norm(dim=-1)
    error = float(((out - exact).norm(dim=-1) / sizes.clamp(min=sizes.mean())).max())
    if not error <= limit:
        return f"it gave wrong values, with a relative error of {error:.2g} in a row"
    if not torch.allclose(lse, exact_lse, atol=limit, rtol=1e-5):
        return "it gave a wrong log-sum-exp"
    if not torch.equal(out, _run(backend, call)[0]):
        return "it gave different values on a second run"
    return None
