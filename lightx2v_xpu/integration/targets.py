"""Finding the denoisers in a pipeline, and the attention layers in a model."""

import inspect
from typing import Any

from diffusers import ModelMixin
from torch import nn


def denoisers(target: Any) -> dict[str, nn.Module]:
    """A pipeline's models that take a timestep, by component name; or a lone model, under the name ""."""
    if isinstance(target, nn.Module):
        return {"": _unwrapped(target)}
    components = getattr(target, "components", None)
    if not isinstance(components, dict):
        raise TypeError(f"expected a diffusers pipeline or a torch.nn.Module; got {type(target).__name__}")
    models = {name: _unwrapped(part) for name, part in components.items() if isinstance(part, nn.Module)}
    return {name: model for name, model in models.items() if _denoises(model)}


def attention_modules(model: nn.Module) -> dict[str, Any]:
    """The modules that have a processor. Many models lack `attn_processors`, and some modules `set_processor`."""
    return {name: module for name, module in model.named_modules() if callable(getattr(module, "processor", None))}


def repeated_blocks(model: nn.Module) -> list[nn.Module]:
    """The members of the model's own long lists that hold attention. Several families do not name their blocks."""
    lists = [list(filter(attention_modules, child)) for child in model.children() if isinstance(child, nn.ModuleList)]
    return [block for blocks in lists if 4 * len(blocks) >= max(map(len, lists)) for block in blocks]


def _unwrapped(module: nn.Module) -> nn.Module:
    """The diffusers model inside torch.compile's, PEFT's or DistributedDataParallel's wrapper."""
    inner = module
    while not isinstance(inner, ModelMixin):
        children = list(inner.children())
        if len(children) != 1:
            return module
        inner = children[0]
    return inner


def _denoises(model: nn.Module) -> bool:
    parameters = inspect.signature(type(model).forward).parameters
    return not hasattr(model, "decode") and any("timestep" in name for name in parameters)
