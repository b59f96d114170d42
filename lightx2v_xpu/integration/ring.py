"""Ring attention. diffusers merges the ring's parts by their log-sum-exp, which SDPA does not give and we do."""

from typing import Any

import torch
from torch import Tensor
from torch.overrides import handle_torch_function, has_torch_function

from lightx2v_xpu.attention.checks import checked_scale
from lightx2v_xpu.attention.op import attention_backward
from lightx2v_xpu.errors import UserError
from lightx2v_xpu.integration import private

USE_ULYSSES = "split by Ulysses alone, over a number of devices that divides the attention heads"


class RingError(UserError, ValueError):
    """A request that ring attention cannot meet."""


def check_exact(tolerance: float) -> None:
    if tolerance:
        raise RingError(
            f"tolerance {tolerance} cannot be checked under ring attention, where no call sees all the keys: "
            f"use tolerance 0, or {USE_ULYSSES}"
        )


def check_part(mask: Tensor | None, dropout: float) -> None:
    if mask is not None or dropout:  # diffusers would apply one rank's mask to every rank's keys
        raise RingError(f"ring attention takes no mask or dropout, and this model uses one: {USE_ULYSSES}")


def part(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, dropout: float, scale: float | None) -> Any:
    """The output and log-sum-exp for one rank's keys. A `Route` answers this call."""
    if has_torch_function((q,)):
        return handle_torch_function(part, (q,), q, k, v, mask, dropout, scale)
    raise RingError("ring attention needs a log-sum-exp, which SDPA does not return: call enable_xpu_sdp")


def part_gradients(q: Tensor, k: Tensor, v: Tensor, out: Tensor, lse: Tensor, d_out: Tensor, scale: Any) -> Any:
    """The gradients due to one rank's keys, given the output and log-sum-exp over all of them."""
    return attention_backward(
        q, k, v, None, out, lse, d_out, torch.zeros_like(lse), False, checked_scale(scale, q), False
    )


private.serve_ring_parts(part, part_gradients)
