"""The part of a call on which back ends are timed: its own data, strides and mask, but not all of them.

Rows go first, in whole query blocks from all over the sequence. That keeps a mask's structure, and
the proportion between analysing it and attending. Every key stays.
"""

import math

import torch
from torch import Tensor

from lightx2v_xpu.attention.dispatch.kinds import Variant
from lightx2v_xpu.attention.masks import block_list, block_map
from lightx2v_xpu.backends.contract import QUERY_BLOCK, Call, count_blocks, unexpanded
from lightx2v_xpu.choice.machine import workers

# Tens of milliseconds' work for one thread, Xe core or multiprocessor.
PROBE_FLOPS = {"cpu": 4e9, "xpu": 5e10, "cuda": 2e11}
# With fewer rows, a kernel's preparation of K and V would count for too much.
FEWEST_ROWS = 1024
# With fewer rows than this for each worker, over all heads, some would stand idle.
ROWS_PER_WORKER = 512
MOST_MASK_ELEMENTS = 2**27


def flops(call: Call) -> int:
    return 4 * call.q.numel() * call.k.shape[1]


def _budget(call: Call) -> float:
    device = call.q.device
    return workers(device) * max(PROBE_FLOPS[device.type], ROWS_PER_WORKER * 4 * call.k.shape[1] * call.k.shape[3])


def fewer_heads(call: Call, probes: int) -> Call:
    """Every token, and the work of that many usual probes: for what is not in proportion to the rows."""
    return _heads(call, slice(math.ceil(call.k.shape[2] * probes * _budget(call) / flops(call))))


def shrink(call: Call) -> Call:
    device, budget = call.q.device, _budget(call)

    def fitting(size: int, least: int) -> int:
        """What `size`, one factor of the call as it now is, must come down to."""
        return min(max(int(size * budget / flops(call)), least), size)

    call = _samples(call, fitting(len(call.q), 1))
    queries = call.q.shape[1]
    rows = fitting(queries, FEWEST_ROWS)
    if call.mask is not None and (mask := unexpanded(call.mask)).shape[2] > 1:
        rows = min(rows, max(queries * MOST_MASK_ELEMENTS // mask.numel(), QUERY_BLOCK))
    if call.causal:  # A row's position is its mask, so the call is cut to its top left corner.
        call = _corner(call, max(math.isqrt(rows * queries), rows))
    elif rows < queries:
        call = _rows(call, _spread_blocks(queries, rows).to(device))
    return _heads(call, slice(fitting(call.k.shape[2], 1)))


def typical(variant: Variant, device: torch.device) -> Call:
    """Unmasked self-attention on noise, for when there is no call to take a part of."""
    tokens, heads = (2048, 2) if device.type == "cpu" else (8192, 12)
    rng = torch.Generator("cpu").manual_seed(0)
    one_head = torch.randn(3, 1, tokens, 1, variant.head_dim, generator=rng, dtype=torch.float32, device="cpu")
    q, k, v = (x.to(device, variant.dtype).repeat(1, 1, heads, 1) for x in one_head)
    call = Call(q, k, v, variant.head_dim**-0.5, need_lse=False)
    return call._replace(blocks=block_list(block_map(call), call)) if variant.listed else call


def spot(call: Call, rows: Tensor) -> Call:
    """These rows of the last sample's last group of heads, on the CPU: the far end, where offsets go wrong."""
    part = _rows(_heads(_samples(call, 1), slice(call.k.shape[2] - 1, None)), rows.to(call.q.device))
    q, k, v = (x.cpu() for x in part[:3])
    mask = None if part.mask is None else part.mask.cpu()
    if call.causal:
        allowed = torch.arange(k.shape[1], device="cpu") <= rows[:, None]
        if mask is None:
            mask = allowed.expand(1, q.shape[2], -1, -1)
        else:
            mask = mask & allowed if mask.dtype == torch.bool else mask.where(allowed, -math.inf)
    return Call(q, k, v, call.scale, mask)


def _spread_blocks(queries: int, rows: int) -> Tensor:
    """About `rows` row numbers: the middle block of each of several equal parts of the sequence."""
    count, total = count_blocks(rows, QUERY_BLOCK), count_blocks(queries, QUERY_BLOCK)
    blocks = (2 * torch.arange(count, device="cpu") + 1) * total // (2 * count)
    numbers = (blocks[:, None] * QUERY_BLOCK + torch.arange(QUERY_BLOCK, device="cpu")).flatten()
    return numbers[numbers < queries]


def _samples(call: Call, count: int) -> Call:
    mask = None if call.mask is None else call.mask[-count:]
    return call._replace(q=call.q[-count:], k=call.k[-count:], v=call.v[-count:], mask=mask)


def _heads(call: Call, kv_heads: slice) -> Call:
    group = call.q.shape[2] // call.k.shape[2]
    start, stop, _ = kv_heads.indices(call.k.shape[2])
    heads = slice(start * group, stop * group)
    mask = None if call.mask is None else call.mask[:, heads]
    return call._replace(q=call.q[:, :, heads], k=call.k[:, :, kv_heads], v=call.v[:, :, kv_heads], mask=mask)


def _rows(call: Call, rows: Tensor) -> Call:
    mask = call.mask
    if mask is not None:
        distinct = unexpanded(mask)
        batch, heads, _, keys = mask.shape
        mask = (distinct[:, :, rows] if distinct.shape[2] > 1 else distinct).expand(batch, heads, len(rows), keys)
    return call._replace(q=call.q[:, rows], mask=mask)


def _corner(call: Call, side: int) -> Call:
    if side >= call.q.shape[1]:
        return call
    mask = None if call.mask is None else call.mask[:, :, :side, :side]
    return call._replace(q=call.q[:, :side], k=call.k[:, :side], v=call.v[:, :side], mask=mask)
