"""Reading a LoRA, in any trainer's spelling, as the changes that it makes."""

import json
import math
import re
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from torch import Tensor

from lightx2v_xpu.errors import UserError
from lightx2v_xpu.linear.updates import Kind
from lightx2v_xpu.loading import checkpoint, names, sources

KEY = re.compile(
    r"(?P<layer>.+?)\.(?P<part>lora[_.](down|up|A|B)|lora_magnitude_vector|lokr_w[12](_[ab])?|alpha|diff(_[bm])?)"
    r"(\.default(_\d+)?)?(\.weight|(?P<bias>\.bias))?"
)
SYNONYMS = {"lora_down": "lora_A", "lora.down": "lora_A", "lora_up": "lora_B", "lora.up": "lora_B"}
DIFFERENCES: dict[str, tuple[Kind, tuple[str, ...]]] = {
    "diff": ("dense", (".weight", "")),
    "diff_m": ("dense", (".modulation", ".scale_shift_table", "")),
    "diff_b": ("bias", (".bias",)),
}


class Change(NamedTuple):
    layer: str
    """As the file spells it."""
    endings: tuple[str, ...]
    """One of these, after `layer`, names the tensor that changes."""
    kind: Kind
    tensors: tuple[Tensor, ...]
    scale: float = 1.0
    row_norms: Tensor | None = None
    """DoRA's: what the changed weight's rows are scaled to."""


def read(path: Path) -> list[Change]:
    """Refuses a file with a tensor that would make no change."""
    tensors, header = checkpoint.read_safetensors(path)
    layers: dict[str, dict[str, Tensor]] = defaultdict(dict)
    keys, unused = {}, []
    for key, tensor in tensors.items():
        found = KEY.fullmatch(key)
        place = found and (found["layer"], SYNONYMS.get(found["part"], found["part"]) + (found["bias"] or ""))
        if place and place not in keys and (tensor.is_floating_point() or place[1] == "alpha"):
            keys[place], layers[place[0]][place[1]] = key, tensor
        else:
            unused.append(key)
    component, description = names.kind(tensors)
    if not layers and component != "lora":
        advice = f" Pass it as {names.option(component)}." if component else ""
        raise UserError(f"{path} seems to be {description}, not a LoRA.{advice}")

    config = json.loads(header.get("lora_adapter_metadata", "{}"))
    changes = [each for layer, parts in layers.items() for each in _take(layer, parts, _stated_scale(config, layer))]
    if unused := unused + [keys[layer, part] for layer, parts in layers.items() for part in parts]:
        raise UserError(
            f"The LoRA {path} is incomplete, or of a kind other than LoRA and LoKr: {sources.some(unused)} would have "
            "no effect."
        )
    return changes


def _take(layer: str, parts: dict[str, Tensor], stated: float | None) -> Iterator[Change]:
    """Removes from `parts` what it uses."""

    def scale(rank: int | None) -> float:
        if "alpha" not in parts:
            return 1.0 if stated is None else stated
        alpha = float(parts.pop("alpha"))
        return alpha / rank if rank else 1.0  # LyCORIS does not scale a product of two whole factors.

    if {"lora_A", "lora_B"} <= parts.keys():
        up, down = parts.pop("lora_B").flatten(1), parts.pop("lora_A").flatten(1)
        factor = scale(len(down))
        yield Change(layer, (".weight",), "low rank", (up, down), factor, parts.pop("lora_magnitude_vector", None))
        if "lora_B.bias" in parts:
            yield Change(layer, (".bias",), "bias", (parts.pop("lora_B.bias"),), factor)
    if all(w in parts or {f"{w}_a", f"{w}_b"} <= parts.keys() for w in ("lokr_w1", "lokr_w2")):
        factors, rank = [], None
        for w in ("lokr_w1", "lokr_w2"):
            if w not in parts:
                a, b = parts.pop(f"{w}_a"), parts.pop(f"{w}_b")
                parts[w], rank = a.float() @ b.float().flatten(1), len(b)
            factors.append(parts.pop(w).flatten(1))
        yield Change(layer, (".weight",), "kronecker", tuple(factors), scale(rank))
    for part, (kind, endings) in DIFFERENCES.items():
        if part in parts:
            yield Change(layer, endings, kind, (parts.pop(part),))


def _stated_scale(config: dict[str, Any], layer: str) -> float | None:
    """By peft's configuration, which diffusers saves in the header, under each component's name."""
    component, _, inner = layer.partition(".")
    if f"{component}.r" in config:
        config, layer = {key.removeprefix(f"{component}."): value for key, value in config.items()}, inner
    if "r" not in config:
        return None

    def own(table: str, default: float) -> float:
        patterns = config.get(table) or {}
        return float(next((patterns[each] for each in patterns if re.fullmatch(rf"(.*\.)?({each})", layer)), default))

    rank = own("rank_pattern", config["r"])
    alpha = own("alpha_pattern", config.get("lora_alpha", config.get("alpha", rank)))
    return alpha / (math.sqrt(rank) if config.get("use_rslora") else rank)
