"""`report`: what each part did, and what served each layer's attention."""

from dataclasses import dataclass, field
from types import CodeType, FunctionType
from typing import Any

from torch import nn

from lightx2v_xpu.attention.report import AttentionReport, aligned, describe
from lightx2v_xpu.integration.acceleration import PARTS, options_of
from lightx2v_xpu.integration.part import PartReport
from lightx2v_xpu.integration.processor import layer_of
from lightx2v_xpu.integration.targets import attention_modules, denoisers

ATTENTION_FUNCTIONS = frozenset(
    {"scaled_dot_product_attention", "dispatch_attention_fn", "flex_attention", "multi_head_attention_forward"}
)
OUTSIDE = "computes attention outside any processor, so it stays on PyTorch"
OFF = PartReport(False, "off")
NOT_ENABLED = "has its own processor; enable_xpu_sdp replaces it"


@dataclass(frozen=True, repr=False)
class Report(AttentionReport):
    preset: str | None = None
    """None unless `enable_xpu_acceleration` is on."""
    parts: dict[str, PartReport] = field(default_factory=dict)
    """What each part beside attention did, or why it did nothing."""

    def __repr__(self) -> str:
        if not self.parts:
            return super().__repr__()
        title = f"lightx2v-xpu, preset {self.preset}" if self.preset else "lightx2v-xpu"
        rows = [["attention", self.summary], *([name, part.summary] for name, part in self.parts.items())]
        return "\n".join([title, *aligned(rows), "", self.table() if self.layers else ""]).rstrip()


def report(model_or_pipe: Any) -> Report:
    """What each part has done since it was enabled, and which back end served each layer's attention, and why."""
    layers, unpatched, tolerance = [], {}, 0.0
    for component, model in denoisers(model_or_pipe).items():
        attention = attention_modules(model)
        for path, module in model.named_modules():
            name = ".".join(filter(None, (component, path))) or type(model).__name__
            if path not in attention:
                if _computes_attention(type(module)):
                    unpatched[name] = OUTSIDE
            elif (layer := layer_of(module.processor)) and layer.watch:
                layers.append(describe(name, layer))
                tolerance = max(tolerance, layer.watch.tolerance)
            else:
                unpatched[name] = NOT_ENABLED
    options = options_of(model_or_pipe)
    described = {name: part.describe(model_or_pipe) for name, part in PARTS.items()}
    parts = {name: found or OFF for name, found in described.items() if found or options}
    return Report(tuple(layers), unpatched, tolerance, options.preset if options else None, parts)


def _computes_attention(module_class: type) -> bool:
    """Whether a method of the class names an attention function. Read from its code, so running costs nothing."""
    classes = (base for base in module_class.__mro__ if base is not nn.Module)
    methods = (getattr(member, "__wrapped__", member) for base in classes for member in vars(base).values())
    return any(_names_attention(method.__code__) for method in methods if isinstance(method, FunctionType))


def _names_attention(code: CodeType) -> bool:
    nested = (constant for constant in code.co_consts if isinstance(constant, CodeType))
    return not ATTENTION_FUNCTIONS.isdisjoint(code.co_names) or any(map(_names_attention, nested))
