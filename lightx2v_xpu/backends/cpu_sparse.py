"""The launcher for csrc/cpu/passes.h: the parts of the sparse passes that read all of Q, K, V or an output."""

import ctypes

import torch
import torch.nn.functional as F
from torch import Tensor

from lightx2v_xpu.backends import cpu
from lightx2v_xpu.backends.contract import readable
from lightx2v_xpu.backends.sparse import Passes, rotation
from lightx2v_xpu.backends.sparse_contract import Mixed, Pulls, Side

# `PassKind` in csrc/cpu/pass.h, whose structures say what each is given.
PACK_TOKENS, SUM_PULLS, MIX_ROWS = range(3)


class CpuPasses(Passes):
    """For `isa`, one of `cpu.ISAS`; by default the fastest that this processor has."""

    def __init__(self, isa: str | None = None) -> None:
        self._backend = cpu.CpuBackend(isa)

    def missing(self, device: torch.device) -> str | None:
        if (reason := self._backend.missing(device)) or hasattr(self._backend._library, "lightx2v_run_pass"):
            return reason
        return "the CPU kernel was built from older source: reinstall lightx2v-xpu"

    def describe(self, device: torch.device) -> str:
        return self._backend.describe(device)

    def _run(self, kind: int, heads: int, tasks_each: int, dim: int, first: Tensor, *rest: Tensor | int | None) -> None:
        if reason := self.missing(first.device):
            raise RuntimeError(reason)
        fields = [kind, cpu._parallel_for(), torch.get_num_threads(), heads * tasks_each, heads, dim]
        fields += first.data_ptr(), first.nbytes
        for x in (first, *rest):
            fields += [x] if isinstance(x, int) else (*cpu._view(x), 0, 0, 0)[:6]
        run = self._backend._library.lightx2v_run_pass
        run.restype = ctypes.c_bool
        if not run(cpu.ISAS.index(self._backend.isa), (ctypes.c_int64 * len(fields))(*fields)):
            raise MemoryError("not enough memory for sparse attention")

    def pack_tokens(self, side: Side, given: Tensor, order: Tensor, weights: Tensor, k_mean: Tensor) -> None:
        heads, blocks, dim = side.means.shape
        signs = rotation(dim, order.device)[:, :: dim & -dim].sum(1)
        inputs = readable(given), order.int(), weights, k_mean, signs, heads // given.shape[1]
        self._run(PACK_TOKENS, heads, blocks, dim, *side, *inputs)

    def sum_pulls(
        self, pulls: Pulls, outputs: Tensor, v_means: Tensor, terms: Tensor, score: Tensor, thresholds: Tensor
    ) -> None:
        blocks, rows, heads, dim = outputs.shape
        inputs = readable(outputs), v_means, terms, score, thresholds, len(terms), blocks, thresholds.shape[1]
        self._run(SUM_PULLS, heads, rows, dim, *pulls, *inputs)

    def mix_rows(
        self, mixed: Mixed, kept: Tensor, fill: Tensor, share: Tensor, order: Tensor, q: Tensor, far: Tensor,
        skipped: Tensor,
    ) -> None:  # fmt: skip
        (queries, heads, dim), (_, query_blocks, blocks) = kept.shape, skipped.shape
        inputs = readable(kept), fill, share, order.int(), q, F.pad(far.float(), (0, 0, 0, blocks % 2)), skipped
        self._run(MIX_ROWS, heads, query_blocks, dim, *mixed, *inputs, queries, blocks)
