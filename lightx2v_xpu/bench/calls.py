"""One attention call, through the public functions, against PyTorch's best."""

from functools import partial

import torch
from torch import Tensor

from lightx2v_xpu.attention.api import sdp
from lightx2v_xpu.attention.layer_state import Budget, LayerState, Outcome
from lightx2v_xpu.attention.op import attend
from lightx2v_xpu.attention.paged import paged_sdp
from lightx2v_xpu.backends import reference
from lightx2v_xpu.backends.contract import Call
from lightx2v_xpu.bench import baseline, inputs
from lightx2v_xpu.bench.cases import Case
from lightx2v_xpu.bench.figures import Row, Settings, relative_error, timed, with_peak
from lightx2v_xpu.choice.timing import Rival

SAMPLED_ROWS = 64
PAGE_SIZE = 128


class _Witness(LayerState):
    outcome: Outcome

    def __init__(self, budget: Budget) -> None:
        super().__init__()
        self._budget = budget

    def budget(self, queries: int, keys: int) -> Budget:
        return self._budget

    def record(self, outcome: Outcome) -> None:
        self.outcome = outcome


def served(
    q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, budget: Budget, backend: str | None
) -> tuple[Tensor, Outcome]:
    """Make the call once, which also compiles or chooses whatever it needs."""
    witness = _Witness(budget)
    out, _ = attend(q, k, v, mask=mask, backend=backend, state=witness)
    return out, witness.outcome


def _sampled_reference(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None) -> tuple[Tensor, Tensor]:
    """Evenly spread query rows, and their attention in fp32, which every device has."""
    rows = torch.linspace(0, q.shape[1] - 1, min(SAMPLED_ROWS, q.shape[1]), device=q.device).long()
    if mask is not None:
        mask = (mask if mask.shape[2] == 1 else mask[:, :, rows]).expand(len(q), q.shape[2], len(rows), k.shape[1])
    return rows, reference.attend(Call(q[:, rows], k, v, q.shape[3] ** -0.5, mask), torch.float32).out


def _matmul_ceiling(case: Case, device: torch.device) -> tuple[Rival, int] | None:
    """What the processor's bf16 units can do, to set beside plain self-attention."""
    plain = case.dtype == "bf16" and case.queries == case.keys >= 2000 and not case.mask and not case.tolerance
    if not (plain and device.type == "cpu" and torch.ops.mkldnn._is_mkldnn_bf16_supported()):
        return None
    side = 2048 if torch.get_num_threads() < 8 else 4096
    x = torch.randn(side, side, dtype=torch.bfloat16, generator=torch.Generator().manual_seed(0))
    rival = Rival(partial(torch.mm, x, x))
    rival.call()
    return rival, 2 * side**3


def measure_call(case: Case, settings: Settings) -> list[Row]:
    device, backend = settings.device, settings.backend
    (q, k, v), mask = inputs.qkv(case, device), inputs.mask(case, device)
    grid = case.grid if case.tolerance and not case.text else None
    outcome = served(q, k, v, mask, Budget(case.tolerance, grid), backend)[1]
    exact = Rival(partial(sdp, q, k, v, mask=mask, backend=backend))
    ours = Rival(partial(sdp, q, k, v, mask=mask, backend=backend, tolerance=case.tolerance, grid=grid))
    theirs = baseline.contenders(q, k, v, mask)
    peers = baseline.quantised_peers(q, k, v) if case.tolerance and mask is None else {}

    rivals = {"ours": ours, **theirs, **peers}
    if case.tolerance:
        exact.call()
        rivals["exact"] = exact
    flops = dict.fromkeys(rivals, case.flops)
    if ceiling := _matmul_ceiling(case, device):
        rivals["matmul"], flops["matmul"] = ceiling
    figures = timed(rivals, flops, settings)
    subject, best = figures.pop("ours"), figures.pop(min(theirs, key=lambda name: figures[name].ms))

    out, subject.peak_mb = with_peak(ours, device)
    stock, best.peak_mb = with_peak(theirs[best.name], device)
    stock = stock.transpose(1, 2)
    rows, expected = _sampled_reference(q, k, v, mask)
    best.error = relative_error(stock[:, rows], expected)
    # An approximation's error is uneven, so every row counts; beside it, 16-bit rounding is small.
    subject.error = relative_error(out, exact.call()) if case.tolerance else relative_error(out[:, rows], expected)
    for name, peer in peers.items():
        figures[name].error = relative_error(peer.call(), exact.call())
    return [Row(case, subject, best, outcome._asdict(), list(figures.values()))]


def measure_paged(case: Case, settings: Settings) -> list[Row]:
    """`paged_sdp` on shuffled pages against `sdp` on the same keys, already gathered."""
    device = settings.device
    q, k, v = inputs.qkv(case, device)
    count = -(-case.keys // PAGE_SIZE)
    table = torch.randperm(count, generator=torch.Generator().manual_seed(0))

    def pages(x: Tensor) -> Tensor:
        padded = torch.cat([x[0], x.new_zeros(count * PAGE_SIZE - case.keys, *x.shape[2:])])
        return padded.unflatten(0, (count, PAGE_SIZE))[table.argsort()]

    lengths = torch.tensor([case.keys])
    outcome = served(q, k, v, None, Budget(), settings.backend)[1]
    rivals = {
        "paged": Rival(partial(paged_sdp, q, pages(k), pages(v), table[None], lengths, backend=settings.backend)),
        "gathered": Rival(partial(sdp, q, k, v, backend=settings.backend)),
    }
    rivals["paged"].call()
    figures = timed(rivals, dict.fromkeys(rivals, case.flops), settings)
    rows, expected = _sampled_reference(q, k, v, None)
    for name, rival in rivals.items():
        out, figures[name].peak_mb = with_peak(rival, device)
        figures[name].error = relative_error(out[:, rows], expected)
    return [Row(case, figures["paged"], figures["gathered"], outcome._asdict())]
