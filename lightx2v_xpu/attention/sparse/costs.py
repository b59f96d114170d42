"""What a sparse call costs on this device, beside the exact one."""

import math
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from lightx2v_xpu import choice
from lightx2v_xpu.attention import dispatch, exact
from lightx2v_xpu.attention.dispatch import kinds, probe
from lightx2v_xpu.attention.sparse import stages
from lightx2v_xpu.attention.sparse.check import SPARSE, finish
from lightx2v_xpu.attention.sparse.stages import Job
from lightx2v_xpu.backends.sparse_contract import LEVELS
from lightx2v_xpu.choice.timing import Rival, race

# The costs are timed for this many seconds, or once. It takes this many times the work of a usual probe for
# the launches to count as little as they will in the whole call.
PATIENCE, PROBES = 0.3, 12


class Costs(NamedTuple):
    """Times, relative to the exact call."""

    prepare: float
    finish: float
    """The rest of a call that keeps no block."""
    blocks: float
    """What keeping all blocks adds to that."""

    def plus(self, finish: float) -> "Costs":
        return self._replace(finish=self.finish + finish)

    def after_preparing(self, density: float) -> float:
        return self.finish + self.blocks * density

    @property
    def highest_density(self) -> float:
        """At which a prepared call is still worth finishing."""
        return (1 - self.finish) / max(self.blocks, 1e-3)


class Size(NamedTuple):
    """Calls that share their costs. Lengths and heads are in quarters of a doubling."""

    kernel: str
    rival: str | None
    variant: kinds.Variant
    queries: int
    keys: int
    heads: int
    threads: int

    def __str__(self) -> str:
        queries, keys, heads = (round(2 ** (n / 4)) for n in self[3:6])
        sizes = f"about {queries} queries, {keys} keys and {heads} heads" + f", threads: {self.threads}" * bool(
            self.threads
        )
        return f"{self.kernel} against {self.rival or 'the fastest'}, {self.variant}, {sizes}"


def timed(job: Job, int8: bool, name: str | None) -> Costs:
    """Measured on the first such call, on as many heads as keep the device busy, against the back end `name`."""
    call = job.call
    queries, keys, heads = (round(4 * math.log2(n)) for n in (call.q.shape[1], call.k.shape[1], call.q.shape[2]))
    threads = torch.get_num_threads() if call.q.is_cpu else 0
    kind = Size(job.backend.name, name, kinds.Variant.of(call)._replace(int8=int8), queries, keys, heads, threads)
    return Costs(*choice.recall(SPARSE, call.q.device, kind, partial(_measure, job, int8, name)))


def _measure(job: Job, int8: bool, name: str | None) -> Costs:
    name = name or dispatch.choose(job.call).name
    call = probe.fewer_heads(job.call, PROBES)
    job = job._replace(call=call, layout=job.layout._replace(kinds=job.layout.kinds[: call.q.shape[2]]))
    prepared, few, many = stages.prepare(job, int8), LEVELS * 2 // 3, LEVELS // 3
    rivals: dict[str, Callable[[], object]] = {
        "exact": partial(exact.run, name, call),
        "prepare": lambda: stages.prepare(job, int8).curves.table.cpu(),
        "few": partial(finish, job, prepared, _at_level(job, few)),
        "many": partial(finish, job, prepared, _at_level(job, many)),
    }
    rivals["few"]()
    if not call.q.is_cpu:  # It may have kernels to compile.
        rivals["exact"]()
    samples = race({key: Rival(rival) for key, rival in rivals.items()}, call.q.device, PATIENCE, 1)
    taken = {key: min(each) for key, each in samples.items()}
    blocks = prepared.scores.blocks
    low, high = (
        float((blocks >= prepared.curves.table[:, level, :1, None]).sum() / (blocks > -math.inf).sum())
        for level in (few, many)
    )
    slope = max(taken["many"] - taken["few"], 0) / max(high - low, 0.1)
    return Costs(*(t / taken["exact"] for t in (taken["prepare"], max(taken["few"] - slope * low, 0), slope)))


def _at_level(job: Job, level: int) -> Tensor:
    heads = job.call.q.shape[2]
    return torch.tensor([[level] * heads, [LEVELS] * heads, list(range(heads))], device=job.call.q.device)
