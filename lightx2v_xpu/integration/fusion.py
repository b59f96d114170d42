"""Fused blocks: a model's repeated blocks run compiled where that pays, and otherwise in their leanest plain form."""

import logging
from collections import Counter
from collections.abc import Callable
from functools import cache, partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from lightx2v_xpu.choice import TORCH
from lightx2v_xpu.choice.contest import times
from lightx2v_xpu.choice.operation import Verdict
from lightx2v_xpu.choice.timing import Rival
from lightx2v_xpu.integration import compiler, hooks, private, running, wan_block
from lightx2v_xpu.integration.compiler import Compiled
from lightx2v_xpu.integration.part import PartReport
from lightx2v_xpu.integration.targets import denoisers, repeated_blocks
from lightx2v_xpu.presets import Options

log = logging.getLogger(__name__)

COMPILED, STOCK = "compiled", "stock"
SAVED_ADDITIONS = {STOCK: 20, wan_block.LEAN: 10}
"""What compiling saves in a block of each form, as a number of additions of two tensors of its tokens' size."""
UNPAID = "the job is too short to repay compiling, which compile=True does anyway"


class _Blocks(hooks.Hook):
    """What a model's blocks share."""

    def __init__(self, compile: bool | None, count: int) -> None:
        self.compile, self.count = compile, count
        self.videos = 1
        self.failure: str | None = None
        self.calls: Counter[str] = Counter()  # by form
        self.reasons: Counter[str] = Counter()
        self.latest = STOCK

    def repays(self, compiled: Compiled, saving: float) -> bool:
        """Decided once for a video, so that its record can say how to make it again."""
        run = running.current()
        if run is None:
            return compiled.forgone + self.count * saving >= compiled.cost
        if _Blocks not in run.state:
            passes = self.videos * run.steps * (2 if getattr(run.pipeline, "do_classifier_free_guidance", 0) else 1)
            run.state[_Blocks] = compiled.forgone + passes * self.count * saving >= compiled.cost
        return bool(run.state[_Blocks])


class _Fused(hooks.Hook):
    depth = 10

    def __init__(self, shared: _Blocks) -> None:
        self.shared = shared

    def around(self, module: nn.Module, inner: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling():  # the user has compiled the block or the model
            return inner(*args, **kwargs)
        shared, failure = self.shared, None
        x = next((each for each in private.leaves((args, kwargs)) if isinstance(each, Tensor)), None)
        if x is None:
            return inner(*args, **kwargs)
        plain, not_lean = wan_block.form(module, x)
        plain = STOCK if plain == TORCH else plain
        try:
            reason, out = self._try_compiled(module, inner, x, plain, args, kwargs)
        except Exception as error:
            reason = failure = f"compiling failed: {Verdict.of(error).fault}"
        if reason:
            out = inner(*args, **kwargs)  # If this raises too, the compiler was not to blame.
        if failure:
            shared.failure = failure
            log.warning("The blocks run uncompiled, since %s", failure)
        shared.latest = plain if reason else COMPILED
        shared.calls[shared.latest] += 1
        shared.reasons.update(filter(None, (f"not compiled: {reason}", not_lean)) if reason else ())
        return out

    def _try_compiled(
        self, block: nn.Module, inner: Callable[..., Any], x: Tensor, plain: str, args: Any, kwargs: Any
    ) -> tuple[str | None, Any]:
        """The reason for not compiling, or else the block's output."""
        shared = self.shared
        if shared.compile is False:
            return "compile=False", None
        if torch.is_grad_enabled():
            return "calls that may need gradients are not compiled", None
        if reason := shared.failure or compiler.missing(x.device):
            return reason, None
        modules = list(block.modules())
        if any(map(hooks.wrapped_by_others, modules[1:])):
            return "another library has wrapped the blocks' layers, as for offloading or caching", None
        unrepeatable = _unrepeatable(modules[1:], args, kwargs)
        structure = [(type(each).__name__, hooks.names(each)) for each in modules]
        compiled = compiler.compiled_for(repr((structure, x.shape, x.dtype, unrepeatable)), x.device)
        if compiled.verdict not in (None, compiler.RIGHT, compiler.SLOWER if shared.compile else None):
            return compiled.verdict, None
        if not shared.compile:
            if unrepeatable:
                return f"{unrepeatable}, so a compiled block cannot be checked; compile=True compiles it anyway", None
            saving = SAVED_ADDITIONS[plain] * _addition_seconds(x.numel(), x.dtype, x.device)
            if not shared.repays(compiled, saving):
                compiled.forgone += saving
                return UNPAID, None
        if compiled.verdict is None and not unrepeatable:
            compiled.check(block, inner, args, kwargs)
            if compiled.verdict:
                return self._try_compiled(block, inner, x, plain, args, kwargs)
        return None, compiled(block, inner, args, kwargs)


def _unrepeatable(layers: list[nn.Module], args: Any, kwargs: Any) -> str | None:
    """Why running the block a few more times would be noticed, if it would."""
    if any(map(hooks.watched_by_others, layers)):
        return "the blocks' layers have forward hooks"
    if dist.is_available() and dist.is_initialized():
        return "the ranks run each block together"
    if not all(isinstance(each, Tensor | int | float | str | None) for each in private.leaves((args, kwargs))):
        return "the blocks are given objects that may hold state"
    return None


@cache
def _addition_seconds(elements: int, dtype: torch.dtype, device: torch.device) -> float:
    x, y = (torch.ones(elements, dtype=dtype, device=device) for _ in range(2))
    add = Rival(partial(x.add_, y))
    return min(times({"add": add}, device)["add"] for _ in range(3))


def enable(target: Any, options: Options) -> None:
    for model in denoisers(target).values():
        if blocks := repeated_blocks(model):
            shared = hooks.attach(model, _Blocks(options.compile, len(blocks)))
            for block in blocks:
                hooks.attach(block, _Fused(shared))
                wan_block.enable(block)


def disable(target: Any) -> None:
    for model in denoisers(target).values():
        hooks.detach_all(model, _Blocks)
        hooks.detach_all(model, _Fused)
        wan_block.disable(model)


def expect(target: Any, videos: int) -> None:
    """Say that this many videos of one size are to come, so that all of them count towards repaying compilation."""
    for shared in _shared(target):
        shared.videos = videos


def ran_compiled(target: Any) -> bool:
    """Whether the latest video's blocks did."""
    return any(shared.latest == COMPILED for shared in _shared(target))


def describe(target: Any) -> PartReport | None:
    if not (every := _shared(target)):
        return None
    forms = sum((shared.calls.copy() for shared in every), Counter[str]())
    reasons = sum((shared.reasons.copy() for shared in every), Counter[str]())
    served = ", ".join(f"{count} calls {form}" for form, count in forms.most_common()) or "no calls yet"
    details = {"calls": dict(forms), "reasons": dict(reasons)}
    return PartReport(bool(forms.keys() - {STOCK}), "; ".join([served, *reasons]), details)


def _shared(target: Any) -> list[_Blocks]:
    return [shared for model in denoisers(target).values() if (shared := hooks.find(model, _Blocks))]
