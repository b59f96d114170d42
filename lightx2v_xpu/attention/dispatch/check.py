"""Whether a kernel computes a variant correctly on a device, against float64 on the CPU."""

import math

import torch

from lightx2v_xpu import backends
from lightx2v_xpu.attention.dispatch.kinds import Variant
from lightx2v_xpu.attention.dispatch.probe import typical
from lightx2v_xpu.attention.dispatch.problems import on_cpu, problems
from lightx2v_xpu.backends import reference
from lightx2v_xpu.backends.contract import Backend, Call, empty_result
from lightx2v_xpu.choice import Operation
from lightx2v_xpu.choice.timing import wait

# A correct kernel's worst row is off by under one epsilon of its dtype; a key lost from it, by many.
EPSILONS = 3
# On CPU tensors `xe` is a software twin and `triton` an interpreter: both are for tests.
CANDIDATES = {"xpu": ("xe", "triton"), "cuda": ("triton",), "cpu": ("cpu",)}


class Attention(Operation[Backend, Variant]):
    name = "attention"

    def kernels(self, device: torch.device) -> dict[str, Backend]:
        return {name: backends.get(name) for name in CANDIDATES.get(device.type, ())}

    def takes(self, kernel: Backend, variant: Variant, device: torch.device) -> bool:
        return not variant.int8 or kernel.takes_int8(device)

    def fault(self, kernel: Backend, variant: Variant, device: torch.device, under_load: bool) -> str | None:
        for name, call in problems(variant, device):
            if fault := _fault(kernel, call):
                return f"{fault} ({name})"
        if under_load:
            kernel.run(typical(variant, device))
            wait(device)
        return None


ATTENTION = Attention()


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
