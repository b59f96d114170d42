"""Matching a file's weights to a weightless model, and filling the model with them."""

import re
from typing import Any

import torch
from torch import Tensor, nn

from lightx2v_xpu.errors import UserError
from lightx2v_xpu.linear import Stored, adopt, quantise
from lightx2v_xpu.loading import forms, names, rows, sources
from lightx2v_xpu.loading.checkpoint import Checkpoint
from lightx2v_xpu.placement.dtypes import dtype_of

type Weights = dict[str, Stored]


def weightless(model_class: Any, config: Any) -> Any:
    from accelerate import init_empty_weights

    with init_empty_weights():
        return (model_class.from_config(config) if isinstance(config, dict) else model_class(config)).eval()


def weights_for(file: Checkpoint, component: str) -> Weights:
    """The file's weights for one component, under the file's own names."""
    weights = names.of_component(file.weights, component)
    found, description = names.kind(weights or file.weights)
    if not weights or found not in (None, component):
        advice = f" Pass it as {names.option(found)}." if found else ""
        raise UserError(f"{file.path} seems to be {description}, not a file for {names.option(component)}.{advice}")
    return weights


def matched(file: Checkpoint, component: str, model: Any) -> Weights:
    """The file's weights under `model`'s names. They are all that it needs, and it has a use for them all."""
    own, tied = weights_for(file, component), getattr(model, "all_tied_weights_keys", ())
    wanted = {name: tensor.shape for name, tensor in model.state_dict().items() if name not in tied}
    weights = own
    if wanted.keys() - own.keys() and own.keys() - wanted.keys():
        with sources.loading(f"{file.path} as {type(model).__name__}"):
            weights = max(own, _converted(own, component, model), key=lambda each: len(each.keys() & wanted.keys()))

    foreign = f"{file.path} seems to be {names.kind(own)[1]}, and does not fit this model's {type(model).__name__}"
    if not (shared := [name for name in wanted if name in weights]):
        raise UserError(f"{foreign}: it holds {sources.some(own)}.")
    for name in shared:
        if squeezed(found := forms.shape(weights[name])) != squeezed(wanted[name]):
            raise UserError(f"{foreign}: its {name} is {list(found)}, not {list(wanted[name])}.")
    if missing := (wanted.keys() - weights.keys()) or _unscaled(model, weights, shared):
        raise UserError(f"{file.path} is incomplete, or for another model: it lacks {sources.some(missing)}.")
    if extra := [name for name in weights.keys() - wanted.keys() - {*tied} if not _is_spare(name, component, model)]:
        raise UserError(f"{foreign}, which has no place for {sources.some(extra)}.")
    return {name: weights[name] for name in wanted}


def squeezed(shape: Any) -> list[int]:
    """GGUF and some LoRAs drop sizes of 1."""
    return [size for size in shape if size != 1]


def _converted(weights: Weights, component: str, model: Any) -> Weights:
    if type(model).__name__ == "AutoencoderKLWan":
        return {names.wan_vae(name, model.config.num_res_blocks): each for name, each in weights.items()}
    if "encoder" not in component:
        return _by_diffusers(weights, "vae." if component == "vae" else "", model)
    from transformers.conversion_mapping import get_model_conversion_mapping
    from transformers.core_model_loading import WeightRenaming, rename_source_key

    rules = [each for each in get_model_conversion_mapping(model) if isinstance(each, WeightRenaming)]
    base, wanted = model.base_model_prefix, model.state_dict()
    return {rename_source_key(names.t5(name), rules, [], base, wanted)[0]: each for name, each in weights.items()}


def _by_diffusers(weights: Weights, prefix: str, model: Any) -> Weights:
    from diffusers.loaders.single_file_model import SINGLE_FILE_LOADABLE_CLASSES

    if not (entry := SINGLE_FILE_LOADABLE_CLASSES.get(type(model).__name__)):
        return weights
    listed = list(weights.values())
    tensors = {
        prefix + name: each.data if forms.is_plain(each) else rows.marks(number, *forms.shape(each))
        for number, (name, each) in enumerate(weights.items())
    }
    plain = {id(each.data) for each in listed}

    def restored(tensor: Tensor) -> Stored:
        if tensor.dtype != rows.MARK or id(tensor) in plain:
            return Stored(tensor)
        number, which = rows.origin(tensor)
        return forms.select(listed[number], which)

    try:
        converted = entry["checkpoint_mapping_fn"](checkpoint=tensors, config=model.config)
    except KeyError as error:
        raise ValueError(f"it seems to be {names.kind(weights)[1]}, and lacks {error}.") from None
    return {names.FIXES.get(name, name): restored(tensor) for name, tensor in converted.items()}


def _is_linear_weight(model: nn.Module, name: str) -> bool:
    return name.endswith(".weight") and isinstance(model.get_submodule(name.removesuffix(".weight")), nn.Linear)


def _unscaled(model: nn.Module, weights: Weights, used: list[str]) -> set[str]:
    """fp8 needs no scales, but where the other layers have one, a layer without is hundreds of times too large."""
    narrow = [name for name in used if weights[name].data.itemsize == 1 and _is_linear_weight(model, name)]
    lacking = {f"{name}_scale" for name in narrow if forms.is_plain(weights[name])}
    return lacking if any(weights[name].scale is not None for name in narrow) else set()


def _is_spare(name: str, component: str, model: Any) -> bool:
    """Files hold buffers that a model works out itself, and an encoder's may hold its decoder or its head."""
    if any(re.search(each, name) for each in model._keys_to_ignore_on_load_unexpected or ()):
        return True
    is_buffer = any(name == each for each, _ in model.named_buffers())
    return is_buffer or ("encoder" in component and not hasattr(model, name.partition(".")[0]))


def fill(model: Any, weights: Weights, dtype: torch.dtype, int8: bool = False) -> None:
    """The blocks' quantised weights stay as they are stored. With `int8`, their others are rounded to 8 bits."""
    from lightx2v_xpu.integration.int8 import block_layers

    to_round = {f"{name}.weight" for name in block_layers(model)} if int8 else set()
    for name, stored in weights.items():
        owner, _, leaf = name.rpartition(".")
        module, wanted = model.get_submodule(owner), dtype_of(model, name, dtype)
        if name in to_round and stored.data.itemsize > 1:
            stored = quantise(forms.widen(stored, torch.float32))
        is_packed = stored.data.itemsize == 1 or not forms.is_plain(stored)
        # Outside their numbered blocks, models read weights directly.
        if is_packed and re.search(r"\.\d+\.", name) and _is_linear_weight(model, name):
            adopt(module).store(stored, wanted)
            continue
        empty = getattr(module, leaf)
        tensor = forms.widen(stored, wanted if empty.is_floating_point() else empty.dtype).reshape(empty.shape)
        if int8:  # A view would keep the whole 16-bit file mapped.
            tensor = tensor.clone()
        setattr(module, leaf, nn.Parameter(tensor, empty.requires_grad) if isinstance(empty, nn.Parameter) else tensor)
    if hasattr(model, "tie_weights"):
        model.tie_weights()
