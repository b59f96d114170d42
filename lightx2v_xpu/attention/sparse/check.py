"""Which implementation of the passes serves a device, and the check that it must pass."""

import math
from collections.abc import Callable, Iterator
from functools import cache, partial
from pkgutil import resolve_name
from typing import Any, NamedTuple

import torch
from torch import Tensor

from lightx2v_xpu import backends, choice
from lightx2v_xpu.attention.dispatch import kinds, probe
from lightx2v_xpu.attention.layer_state import Budget
from lightx2v_xpu.attention.sparse import stages
from lightx2v_xpu.attention.sparse.layout import lay_out
from lightx2v_xpu.attention.sparse.stages import Job
from lightx2v_xpu.backends.contract import DTYPES, Call
from lightx2v_xpu.backends.sparse import Passes
from lightx2v_xpu.backends.sparse_contract import Limits
from lightx2v_xpu.choice import TORCH, Operation, Standings
from lightx2v_xpu.choice.chooser import Trial
from lightx2v_xpu.choice.contest import times
from lightx2v_xpu.choice.timing import Rival

CANDIDATES = {
    "cpu": {"cpu": "cpu_sparse:CpuPasses"},
    "cuda": {"triton": "triton.sparse:TritonPasses"},
    "xpu": {"xe": "xe.sparse:XePasses", "triton": "triton.sparse:TritonPasses"},
}
REFERENCE = Passes()
# Passes work in bf16 on a GPU, and a value on the edge of a threshold or of a step of int8 may fall either way.
RELATIVE_ERROR = 0.03


class Variant(NamedTuple):
    dtype: torch.dtype
    head_dim: int
    int8: bool

    def __str__(self) -> str:
        return f"{self.dtype}, head dim {self.head_dim}{', int8' if self.int8 else ''}".removeprefix("torch.")


class SparsePasses(Operation[Passes, Variant]):
    name = "sparse"

    def kernels(self, device: torch.device) -> dict[str, Passes]:
        return {name: _load(path) for name, path in CANDIDATES.get(device.type, {}).items()}

    def fault(self, kernel: Passes, variant: Variant, device: torch.device, under_load: bool) -> str | None:
        for name, mine, wanted in shadow(kernel, variant, device):
            if not (error := distance(mine, wanted)) <= RELATIVE_ERROR:
                return f"it gave wrong values for {name}, with a relative error of {error:.2g}"
        if under_load:
            run_all(_typical(kernel, variant, device), variant.int8)
        return None

    def examples(self, device: torch.device, full: bool) -> Iterator[tuple[Variant, Trial | None]]:
        for dtype in DTYPES:
            yield Variant(dtype, 128, True), partial(_race, Variant(dtype, 128, True), device)
            if full:
                yield from ((Variant(dtype, dim, int8), None) for dim, int8 in ((128, False), (64, True), (72, True)))


SPARSE = SparsePasses()


@cache
def _load(path: str) -> Passes:
    passes: Passes = resolve_name(f"{backends.__name__}.{path}")()
    return passes


def passes_for(call: Call, int8: bool) -> Passes:
    variant, device = Variant(call.v.dtype, call.v.shape[3], int8), call.v.device
    name, _ = choice.choose(SPARSE, device, variant, (variant,), partial(_race, variant, device))
    return _named(name, device)


def _named(name: str, device: torch.device) -> Passes:
    return REFERENCE if name == TORCH else _load(CANDIDATES[device.type][name])


def _typical(passes: Passes, variant: Variant, device: torch.device) -> Job:
    """With PyTorch for the attention itself, which has a check of its own."""
    call = probe.typical(kinds.Variant(*variant[:2]), device)
    return Job(call, lay_out(call, Budget()), backends.get(TORCH), passes)


def _race(variant: Variant, device: torch.device, names: list[str]) -> Standings:
    """On packing, which takes the longest and needs no attention kernel."""
    job = _typical(REFERENCE, variant, device)
    jobs, moments = {name: job._replace(passes=_named(name, device)) for name in names}, stages.moments_of(job.call)
    rivals = {name: Rival(partial(stages.pack, each, moments, variant.int8)) for name, each in jobs.items()}
    for rival in rivals.values():
        rival.call()
    return Standings(times(rivals, device), {}, True)


def finish(job: Job, prepared: stages.Prepared, levels: Tensor) -> None:
    stages.verify(job, stages.unpack(job, prepared, stages.attend(job, prepared, levels)), stages.CHECKED_SHARE, 0)


def run_all(job: Job, int8: bool) -> None:
    """Every pass, once."""
    prepared = stages.prepare(job, int8)
    finish(job, prepared, stages.choose(job, prepared.curves, Limits(0.2**2, 0)).levels)


class _Blank(Job):
    def empty(self, *shape: int, dtype: torch.dtype = torch.float32) -> Tensor:
        return self.call.q.new_zeros(shape, dtype=dtype)


def shadow(kernel: Passes, variant: Variant, device: torch.device, keys: int = 700) -> list[tuple[str, Tensor, Tensor]]:
    """Every tensor that `kernel` fills in a small call, beside the reference's from the same inputs.

    The call has grouped heads, strided rows, text, a key mask, an unusual key, and lengths that fit no tile.
    """
    found: list[tuple[str, Tensor, Tensor]] = []

    class Both:
        def __getattr__(self, name: str) -> Callable[..., None]:
            def run(wanted: Any, *arguments: Any) -> None:
                mine = type(wanted)(*(None if x is None else x.clone() for x in wanted))
                getattr(kernel, name)(mine, *arguments)
                getattr(REFERENCE, name)(wanted, *arguments)
                pairs = zip(wanted._fields, mine, wanted, strict=True)
                found.extend((f"{name}'s {field}", a, b.clone()) for field, a, b in pairs if b is not None)

            return run

    rng = torch.Generator("cpu").manual_seed(0)
    noise = torch.randn(1, keys, 5, variant.head_dim, generator=rng, dtype=torch.float32, device="cpu")
    tokens = noise[:, :, 1:] + noise[:, :, :1].cumsum(1) / keys**0.5
    tokens[:, keys // 2, 2] *= 3
    q, k, v = tokens.to(device, variant.dtype).split((2, 1, 1), dim=2)
    mask = (torch.arange(keys, device=device) < keys - 70).expand(1, 2, keys, keys)
    call = Call(q, k, v, 1.5 * variant.head_dim**-0.5, mask)
    both: Any = Both()
    run_all(_Blank(call, lay_out(call, Budget(0.1, (1, 1, keys - 90), 9)), backends.get(TORCH), both), variant.int8)
    return found


def distance(mine: Tensor, wanted: Tensor) -> float:
    """Relative, and the largest among the columns or tables that a tensor holds a few of. Places must be equal."""
    if wanted.dtype in (torch.int32, torch.int64):
        return float((mine != wanted).float().mean())
    if wanted.ndim == 3 and wanted.shape[2] < 8:
        mine, wanted = mine.permute(2, 0, 1), wanted.permute(2, 0, 1)
    mine, wanted = (x.cpu().double().flatten(1) for x in (mine, wanted))
    finite = wanted.isfinite()
    errors = (mine - wanted).where(mine != wanted, 0).norm(dim=1)
    return float((errors / wanted.where(finite, 0).norm(dim=1).clamp(min=1e-30)).nan_to_num(math.inf).max())
