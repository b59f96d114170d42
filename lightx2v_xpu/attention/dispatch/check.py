"""Whether a kernel computes a variant correctly on a device, against float64 on the CPU."""

import math
from collections.abc import Iterator, Sequence
from functools import partial

import torch

from lightx2v_xpu import backends
from lightx2v_xpu.attention import exact
from lightx2v_xpu.attention.dispatch.kinds import Variant
from lightx2v_xpu.attention.dispatch.probe import spot, typical
from lightx2v_xpu.attention.dispatch.problems import on_cpu, problems
from lightx2v_xpu.backends import reference
from lightx2v_xpu.backends.contract import DTYPES, Backend, Call, empty_result
from lightx2v_xpu.choice import Operation, Standings, Trial
from lightx2v_xpu.choice.contest import contest
from lightx2v_xpu.choice.timing import wait

# A correct kernel's worst row is off by under one epsilon of its dtype; a key lost from it, by many.
EPSILONS = 3
SPOT_ROWS, RACE_EPSILONS = 32, 4
HEAD_DIM = 128
# On CPU tensors `xe` is a software twin and `triton` an interpreter: both are for tests.
CANDIDATES = {"xpu": ("xe", "triton"), "cuda": ("triton",), "cpu": ("cpu",)}


class Attention(Operation[Backend, Variant]):
    name = "attention"

    def kernels(self, device: torch.device) -> dict[str, Backend]:
        found = {name: backends.get(name) for name in CANDIDATES.get(device.type, ())}
        if device.type == "xpu" and not found["xe"].missing(device):
            del found["triton"]  # Intel's Triton spills its registers, and checking it would cost a compilation.
        return found

    def takes(self, kernel: Backend, variant: Variant, device: torch.device) -> bool:
        return not variant.int8 or kernel.takes_int8(device)

    def examples(self, device: torch.device, full: bool) -> Iterator[tuple[Variant, Trial | None]]:
        def trial(variant: Variant, names: list[str]) -> Standings:
            return race(names, typical(variant, device))

        for dtype in DTYPES:
            plain = Variant(dtype, HEAD_DIM)
            yield plain, partial(trial, plain)
            others = [
                *(plain._replace(head_dim=head_dim) for head_dim in (64, 72, 256)),
                plain._replace(mask=torch.bool),
                plain._replace(mask=torch.bool, dense=True),
                plain._replace(mask=dtype, dense=True, causal=True),
                plain._replace(listed=True),
                plain._replace(listed=True, int8=True),
            ]
            yield from ((variant, None) for variant in others if full)

    def fault(self, kernel: Backend, variant: Variant, device: torch.device, under_load: bool) -> str | None:
        for name, call in problems(variant, device):
            if fault := _fault(kernel, call):
                return f"{fault} ({name})"
        if under_load:
            kernel.run(typical(variant, device))
            wait(device)
        return None


ATTENTION = Attention()


def race(names: Sequence[str], call: Call) -> Standings:
    rows = torch.linspace(0, call.q.shape[1] - 1, SPOT_ROWS, dtype=torch.float64, device="cpu").long()
    wanted = reference.attend(spot(call, rows), torch.float32).out
    calls = {name: partial(exact.run, name, call) for name in names}
    slack = RACE_EPSILONS * torch.finfo(call.v.dtype).eps
    return contest(calls, call.q.device, wanted, lambda result: result.out[-1:, rows, -wanted.shape[2] :], slack)


def _run(backend: Backend, call: Call) -> tuple[torch.Tensor, torch.Tensor]:
    for x in empty_result(call):  # The allocator hands this memory out next, so a tile left unwritten shows.
        x.fill_(math.nan)
    del x
    out, lse = backend.run(call)
    assert lse is not None, "no log-sum-exp was returned"
    return out.cpu().double(), lse.cpu().double()


def _fault(backend: Backend, call: Call) -> str | None:
    out, lse = _run(backend, call)
    wanted, wanted_lse = reference.attend(on_cpu(call), torch.float64)
    assert wanted_lse is not None
    limit = EPSILONS * torch.finfo(call.v.dtype).eps
    sizes = wanted.norm(dim=-1)
    error = float(((out - wanted).norm(dim=-1) / sizes.clamp(min=sizes.mean())).max())
    if not error <= limit:
        return f"it gave wrong values, with a relative error of {error:.2g} in a row"
    if not torch.allclose(lse, wanted_lse, atol=limit, rtol=1e-5):
        return "it gave a wrong log-sum-exp"
    if not torch.equal(out, _run(backend, call)[0]):
        return "it gave different values on a second run"
    return None
