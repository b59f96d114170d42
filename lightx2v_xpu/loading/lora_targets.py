"""Finding the tensor of a model that each of a LoRA's changes is for."""

import logging
import math
import re
from collections import defaultdict
from collections.abc import Callable, Iterator
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

import torch
from diffusers import WanTransformer3DModel
from torch import nn

from lightx2v_xpu.errors import UserError
from lightx2v_xpu.linear.updates import shape_of
from lightx2v_xpu.loading import names, rows, sources
from lightx2v_xpu.loading.components import squeezed
from lightx2v_xpu.loading.lora_file import Change

log = logging.getLogger(__name__)

PREFIX = re.compile(
    rf"(base_model\.model\.)?({names.PREFIXES['transformer']}|(lora_unet|lora_transformer|lycoris)_+)?",
)
IMAGE_LAYERS = re.compile(r"blocks_\d+_attn2_(add_[kv]_proj|norm_added_k)_|condition_embedder_image_embedder_")
"""Wan 2.1's k_img, v_img, norm_k_img and img_emb. Wan 2.2 dropped them, yet LoRAs published for it carry them."""


class Target(NamedTuple):
    module: nn.Module
    name: str
    shape: tuple[int, ...]


def locate(path: Path, changes: list[Change], pipe: Any, model: nn.Module) -> list[tuple[Target, Change]]:
    """Refuses the file unless every change has a tensor of its size, in `model` or in LTX-2's connectors.

    The one exception is `IMAGE_LAYERS`, on a Wan image-to-video model that has none.
    """
    table = _targets(model, "")
    if getattr(pipe, "connectors", None) is not None:
        table |= _targets(pipe.connectors, "connectors")

    def find(change: Change) -> Target | None:
        return next((table[each] for each in _spellings(change) if each in table), None)

    given = changes
    if _is_wan_without_image_layers(model):
        changes = [each for each in given if not any(map(IMAGE_LAYERS.match, _spellings(each)))] or given
    found = [(find(change), change) for change in changes]
    if not all(target for target, _ in found):
        pieces = _by_diffusers(changes, pipe)
        found = [
            pair
            for target, change in found
            for pair in ([(target, change)] if target else [(find(each), each) for each in pieces(change)])
        ]
    located = [(target, change) for target, change in found if target]
    if lost := {change.layer for target, change in found if not target}:
        raise UserError(
            f"The LoRA {path} is for another model: this one has no {sources.some(lost)}, "
            f"{'so part of it' if located else 'so all of it'} would have no effect."
        )
    for target, change in located:
        shape = shape_of(change.kind, change.tensors)
        wanted = target.shape if len(change.tensors) == 1 else (target.shape[0], math.prod(target.shape[1:]))
        if shape is None or squeezed(shape) != squeezed(wanted):
            sizes = " and ".join(str(list(each.shape)) for each in change.tensors)
            raise UserError(
                f"The LoRA {path} is for another model: {sources.some([change.layer])} has {sizes}, "
                f"for a tensor that is {list(target.shape)} here."
            )
    if len(changes) < len(given):
        _warn_once(path)
    return located


def _spellings(change: Change) -> Iterator[str]:
    """What `_targets` may call the tensor."""
    layer = PREFIX.sub("", change.layer, count=1)
    return (spell(layer + end).replace(".", "_") for spell in (str, names.wan_transformer) for end in change.endings)


def _is_wan_without_image_layers(model: Any) -> bool:
    """The picture comes in as further input channels, which a text-to-video model lacks."""
    if not isinstance(model, WanTransformer3DModel):
        return False
    config = model.config
    return bool(config.in_channels > config.out_channels and not config.image_dim)


@cache
def _warn_once(path: Path) -> None:
    log.warning(
        "The LoRA %s has tensors for Wan 2.1's k_img, v_img, norm_k_img or img_emb. This model has no such layers, so "
        "they are passed over; the rest takes effect.",
        path,
    )


def _targets(model: nn.Module, prefix: str) -> dict[str, Target]:
    """By name, with underscores for dots. A linear layer can take an update to a bias that it does not have."""
    table = {}
    for owner, module in model.named_modules(prefix=prefix):
        shapes = {name: tuple(each.shape) for name, each in module.named_parameters(recurse=False)}
        if isinstance(module, nn.Linear):
            shapes = {"weight": (module.out_features, module.in_features), "bias": (module.out_features,)}
        for name, shape in shapes.items():
            table[f"{owner}.{name}".lstrip(".").replace(".", "_")] = Target(module, name, shape)
    return table


def _by_diffusers(changes: list[Change], pipe: Any) -> Callable[[Change], list[Change]]:
    """A function that renames a change as diffusers does the family's own names, splitting it if its layer is fused."""
    heights = {each.layer: (shape_of(each.kind, each.tensors) or (1,))[0] for each in changes}
    layers = list(heights)
    marked: dict[str, torch.Tensor] = {}
    for number, (layer, height) in enumerate(heights.items()):
        down, up = torch.ones(1, 1), rows.marks(number, height)
        if layer.startswith("lora_unet_"):
            marked |= {f"{layer}.lora_down.weight": down, f"{layer}.lora_up.weight": up, f"{layer}.alpha": down}
        else:
            marked |= {f"{layer}.lora_A.weight": down, f"{layer}.lora_B.weight": up}
    moves = defaultdict(list)
    try:
        for key, tensor in pipe.lora_state_dict(marked).items():
            if key.endswith(".lora_B.weight") and key not in marked:
                number, which = rows.origin(tensor)
                moves[layers[number]].append((key.removesuffix(".lora_B.weight"), which, len(tensor)))
    except Exception:  # Each converter fails in its own way on names that it does not know; the caller lists them.
        log.debug("diffusers does not convert this LoRA", exc_info=True)

    def pieces(change: Change) -> list[Change]:
        found = moves[change.layer]
        if sum(count for *_, count in found) != heights[change.layer]:
            return [change]
        if len(found) == 1 and isinstance(found[0][1], slice):
            return [change._replace(layer=found[0][0])]
        return [_select(change, which)._replace(layer=layer) for layer, which, _ in found]

    return pieces


def _select(change: Change, which: rows.Rows) -> Change:
    if change.kind == "kronecker":
        change = change._replace(kind="dense", tensors=(torch.kron(*(each.float() for each in change.tensors)),))
    first, *rest = change.tensors
    norms = None if change.row_norms is None else change.row_norms[which]
    return change._replace(tensors=(first[which], *rest), row_norms=norms)
