"""The part that gives the blocks' linear layers int8 products."""

import itertools
from collections import Counter
from collections.abc import Callable
from statistics import median
from typing import Any
from weakref import WeakKeyDictionary

import torch.nn.functional as F
from diffusers.models.activations import GELU
from torch import Tensor, nn

from lightx2v_xpu.families import block_lists
from lightx2v_xpu.integration import hooks, running
from lightx2v_xpu.integration.part import PartReport
from lightx2v_xpu.integration.targets import denoisers
from lightx2v_xpu.linear.int8 import ERROR_LIMIT, Int8State, Siblings, serves
from lightx2v_xpu.presets import Options

MARK = "xpu_loaded_in_int8"
SIBLINGS = (("to_q", "to_k", "to_v"), ("add_q_proj", "add_k_proj", "add_v_proj"))

_videos: WeakKeyDictionary[running.Run, int] = WeakKeyDictionary()
_numbers = itertools.count(1)


class Int8Product(hooks.Hook):
    def __init__(self, state: Int8State) -> None:
        self.state = state

    def around(self, module: nn.Module, inner: Callable[..., Any], /, input: Tensor, gelu: bool = False) -> Any:
        out = self.state.forward(input, gelu)
        if out is not None:
            return out
        return F.gelu(inner(input), approximate="tanh") if gelu else inner(input)


class FusedGelu(hooks.Hook):
    """Leaves the GELU to the product's epilogue, unless a user's hook or PEFT's wrapper wants what precedes it."""

    def around(self, module: Any, inner: Callable[..., Any], /, hidden_states: Tensor) -> Any:
        if hooks.watched_by_others(module.proj) or hooks.HOOKS not in module.proj.__dict__:
            return inner(hidden_states)
        return module.proj(hidden_states, gelu=True)


class SharedInputs(hooks.Hook):
    """On an attention module, within whose call Q, K and V share the rounding of their input."""

    def __init__(self, groups: list[Siblings]) -> None:
        self.groups = groups

    def around(self, module: nn.Module, inner: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        self._forget()
        out = inner(*args, **kwargs)
        self._forget()
        return out

    def _forget(self) -> None:
        for group in self.groups:
            group.latest = None


def block_layers(model: nn.Module) -> dict[str, nn.Linear]:
    """The blocks' projections. Embeddings, the norms' modulation and PEFT's factors are small, and want precision."""
    return {
        name: layer
        for prefix, blocks in block_lists(model).items()
        for name, layer in blocks.named_modules(prefix=prefix)
        if isinstance(layer, nn.Linear) and "norm" not in name and "lora_" not in name
    }


def mark(model: nn.Module) -> None:
    """Note that `model` was loaded with `int8=True`, which asks for int8 products under any preset."""
    setattr(model, MARK, True)


def enable(target: Any, options: Options, kernel: str | None = None) -> None:
    """`kernel`, such as "reference", serves untimed, for measuring quality on a device where int8 would not pay."""
    disable(target)
    for model in denoisers(target).values():
        if not (getattr(model, MARK, False) if options.int8 is None else options.int8):
            continue
        for layer in filter(serves, block_layers(model).values()):
            hooks.attach(layer, Int8Product(Int8State(layer, _video, kernel)))
        for module in model.modules():
            if type(module) is GELU and module.approximate == "tanh" and _state(module.proj):
                hooks.attach(module, FusedGelu())
            found = ([state for name in names if (state := _state(getattr(module, name, None)))] for names in SIBLINGS)
            if groups := [Siblings(members) for members in found if len(members) > 1]:
                hooks.attach(module, SharedInputs(groups))


def disable(target: Any) -> None:
    for model in denoisers(target).values():
        for kind in (SharedInputs, FusedGelu, Int8Product):
            hooks.detach_all(model, kind)


def describe(target: Any) -> PartReport | None:
    states = {
        f"{prefix}.{name}".lstrip("."): hook.state
        for prefix, model in denoisers(target).items()
        for name, layer in model.named_modules()
        if (hook := hooks.find(layer, Int8Product))
    }
    if not states:
        return None
    errors = {name: round(state.error, 4) for name, state in states.items() if not state.reason}
    reasons = Counter(state.reason for state in states.values() if state.reason)
    kernels = sorted({state.kernel for state in states.values() if state.kernel})
    summary = f"{len(errors)} of {len(states)} layers"
    if errors:
        typical, worst = median(errors.values()), max(errors.values())
        summary += f" on {' and '.join(kernels)}, with errors of {typical:.3f} (median) to {worst:.3f}"
        summary += f" under a limit of {ERROR_LIMIT}"
    summary += "".join(f"; {count} without it ({reason})" for reason, count in reasons.most_common())
    details = {
        "layers": len(states),
        "kernels": kernels,
        "limit": ERROR_LIMIT,
        "errors": errors,
        "over_limit": [name for name, state in states.items() if state.too_wrong],
    }
    return PartReport(bool(kernels), summary, details)


def _state(module: Any) -> Int8State | None:
    layer = getattr(module, "base_layer", module)
    hook = hooks.find(layer, Int8Product) if isinstance(layer, nn.Module) else None
    return hook.state if hook else None


def _video() -> int:
    run = running.current()
    return 0 if run is None else _videos.get(run) or _videos.setdefault(run, next(_numbers))
