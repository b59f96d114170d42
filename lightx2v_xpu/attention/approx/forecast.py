"""The error that each head would have at each level of sparsity, and in int8, from sampled rows."""

from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from lightx2v_xpu.attention.approx.mixing import projection
from lightx2v_xpu.attention.approx.order import scattered
from lightx2v_xpu.attention.approx.packing import Packing
from lightx2v_xpu.attention.approx.parts import merge, result_rows, share
from lightx2v_xpu.attention.approx.probe import attend_rows
from lightx2v_xpu.attention.approx.rehearsal import rehearse
from lightx2v_xpu.attention.approx.replay import together
from lightx2v_xpu.attention.approx.survey import Survey
from lightx2v_xpu.attention.approx.tails import median
from lightx2v_xpu.backends.contract import QUERY_BLOCK, Backend, Call, Result

# One row of a sample may count as at most this many ordinary ones in the size of the output.
WEIGHT_CAP = 8
# The probe runs beside the rehearsal, and leaves it the rest of the GPU.
PROBE_SHARE = 0.5


class Forecast(NamedTuple):
    """Errors are squared and relative to the whole output, so they add up."""

    threshold: Tensor
    """[H, levels]: blocks of lower importance are skipped."""
    gain: Tensor
    """[H, levels]: true over estimated mass of the skipped blocks."""
    skipped: Tensor
    """[H, levels]: as a share of all heads' visited blocks."""
    error: Tensor
    """[H, levels]"""
    int8_error: Tensor
    value_variance: Tensor
    """[H]"""


class Probe(NamedTuple):
    """The sampled rows as the kernel computes them, with no block skipped."""

    values: Tensor
    """[H, R, columns]: the output, projected as V's sketch is."""
    weight: Tensor
    """[H, R]: each row's weight in the whole error."""


def forecast(backend: Backend, packing: Packing, call: Call, text: Result | None) -> tuple[Survey, Forecast]:
    """`call` is on the packed tensors, in int8 if they have it.

    `text` is the attention of the caller's rows to the text keys, with the centre's scores taken off.
    """
    rows = scattered(min(max(packing.queries // 2048 * 16, 48), QUERY_BLOCK), packing.queries, packing.centre.device)
    (values, weight), rehearsed = together(
        partial(_probe, backend, packing, call, text, rows), partial(rehearse, packing, rows)
    )
    seen, rare, int8_error = together(
        lambda: (rehearsed.errors * weight[..., None]).sum(1),
        lambda: rehearsed.rare * weight.sum(1, keepdim=True),
        lambda: ((values - rehearsed.exact).square_() * weight[..., None]).sum(),
    )
    error = seen.maximum(rare).cummax(1).values
    tables = (rehearsed.threshold, rehearsed.gain, rehearsed.skipped, error)
    return rehearsed.found, Forecast(*tables, int8_error, rehearsed.value_variance)


def _probe(backend: Backend, packing: Packing, call: Call, text: Result | None, rows: Tensor) -> Probe:
    each_head = rows[:, None].expand(-1, len(packing.centre))
    # Otherwise every row has keys, and they are all the video's.
    partly = text is not None or packing.masked
    dense = attend_rows(backend, call._replace(need_lse=partly), each_head, PROBE_SHARE)

    def weigh() -> Tensor:
        to_text = text and result_rows(text, packing.order[each_head])
        final = merge(to_text, dense) if to_text else dense
        sizes = torch.linalg.vector_norm(final.out[0], dim=(1, 2), dtype=torch.float32).square_()
        weight = share(dense, final)[0].square_() if partly else torch.ones_like(dense.out[0, :, :, 0])
        return weight.div_(sizes.minimum(WEIGHT_CAP * median(sizes, 0)).sum())

    weight, values = together(weigh, lambda: dense.out[0] @ projection(call.v.shape[3], rows.device))
    return Probe(values.transpose(0, 1), weight.T)
