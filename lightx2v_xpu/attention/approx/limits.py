"""Which calls run exact despite a tolerance, whatever their values are."""

import torch

from lightx2v_xpu import backends
from lightx2v_xpu.attention.layer_state import Budget
from lightx2v_xpu.backends.contract import Call

MIN_TOLERANCE = 0.006
MIN_TOKENS = 4096
# A rare key spoils a whole row, and no sample can vouch for a budget that is worth fewer rows than this.
MIN_ROWS_WORTH = 10
# Planning takes time in proportion to the tokens, and AMX is so fast that it takes this many to make that up.
MIN_TOKENS_BY_KERNEL = {("amx", torch.bfloat16): 60_000}
# Below this much work in a sample, the launches for planning cost more than they can save.
MIN_FLOPS = {"cpu": 0, "xpu": 5e11, "cuda": 5e12}
# Below this much, a call is brief: it waits on the host for a good part of its time, and needs a tolerance of at least
# the second number to gain.
BRIEF_FLOPS = {"cuda": 3e13}
MIN_BRIEF_TOLERANCE = 0.02
TOO_SMALL = "too small to gain from a tolerance"


def declined(call: Call, budget: Budget) -> str | None:
    """Why `call` runs exact on any kernel, or None."""
    queries, keys = call.q.shape[1], call.k.shape[1]
    if budget.tolerance < MIN_TOLERANCE:
        return f"a tolerance below {MIN_TOLERANCE} runs exact"
    if min(queries, keys) < MIN_TOKENS or _flops(call) < MIN_FLOPS.get(call.q.device.type, 0):
        return TOO_SMALL
    if budget.tolerance < MIN_BRIEF_TOLERANCE and is_brief(call):
        return f"{TOO_SMALL} below {MIN_BRIEF_TOLERANCE}"
    if rows_worth(call, budget.tolerance) < MIN_ROWS_WORTH:
        return "too few rows to check so small a tolerance"
    if call.need_lse:
        return "calls that return the log-sum-exp run exact"
    if has_text(call, budget) and (call.causal or queries != keys):
        return "text tokens that cannot be set apart keep the call exact"
    return None


def declined_on(name: str, call: Call) -> str | None:
    """Why `call` runs exact when `name` is the kernel that would approximate it, or None."""
    if name == "torch":
        return "PyTorch's attention is always exact"
    least = MIN_TOKENS_BY_KERNEL.get((backends.get(name).describe(call.q.device), call.v.dtype), 0)
    return TOO_SMALL if min(call.q.shape[1], call.k.shape[1]) < least else None


def rows_worth(call: Call, tolerance: float) -> float:
    """How many rows of a sample would use up the budget, if each were off by its own size."""
    return tolerance**2 * call.q.shape[1] * call.q.shape[2]


def is_brief(call: Call) -> bool:
    return _flops(call) < BRIEF_FLOPS.get(call.q.device.type, 0)


def has_text(call: Call, budget: Budget) -> bool:
    return budget.grid is not None and budget.grid[0] * budget.grid[1] * budget.grid[2] != call.q.shape[1]


def _flops(call: Call) -> int:
    """Of one sample."""
    return 4 * call.q.shape[1:].numel() * call.k.shape[1]
