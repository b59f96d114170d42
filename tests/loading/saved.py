"""Models saved as users have them: under their authors' names, and in each form by that form's own tool."""

import functools
import io
import json
import re

import diffusers
import gguf
import pytest
import sentencepiece
import torch
import transformers
from safetensors.torch import save_file
from sentencepiece.sentencepiece_model_pb2 import ModelProto

from tests import tiny

FP8 = torch.float8_e4m3fn
WAN = {
    r"condition_embedder\.(time|text)_embedder\.linear_1": r"\1_embedding.0",
    r"condition_embedder\.(time|text)_embedder\.linear_2": r"\1_embedding.2",
    "condition_embedder.time_proj": "time_projection.1",
    "condition_embedder.image_embedder.norm1": "img_emb.proj.0",
    "condition_embedder.image_embedder.ff.net.0.proj": "img_emb.proj.1",
    "condition_embedder.image_embedder.ff.net.2": "img_emb.proj.3",
    "condition_embedder.image_embedder.norm2": "img_emb.proj.4",
    "condition_embedder.image_embedder.pos_embed": "img_emb.emb_pos",
    "attn1": "self_attn",
    "attn2": "cross_attn",
    r"to_out\.0": "o",
    "to_([qkv])": r"\1",
    "add_([kv])_proj": r"\1_img",
    "norm_added_k": "norm_k_img",
    r"ffn\.net\.(\d)(\.proj)?": r"ffn.\1",
    "norm2": "norm3",
    "^scale_shift_table": "head.modulation",
    "scale_shift_table": "modulation",
    "proj_out": "head.head",
}
WAN_VAE = {
    r"(resnets\.\d+|down_blocks\.\d+)\.norm1": r"\1.residual.0",
    r"\.conv1": ".residual.2",
    r"\.norm2": ".residual.3",
    r"\.conv2": ".residual.6",
    "conv_shortcut": "shortcut",
    "mid_block.resnets.0": "middle.0",
    "mid_block.attentions.0": "middle.1",
    "mid_block.resnets.1": "middle.2",
    "norm_out": "head.0",
    "conv_out": "head.2",
    "conv_in|^quant_conv": "conv1",
    "post_quant_conv": "conv2",
    "down_blocks": "downsamples",
}
WAN_T5 = {
    "^shared": "token_embedding",
    "encoder.final_layer_norm": "norm",
    "encoder.block": "blocks",
    "layer.0.SelfAttention.relative_attention_bias": "pos_embedding.embedding",
    "layer.0.SelfAttention": "attn",
    "layer.0.layer_norm": "norm1",
    "layer.1.layer_norm": "norm2",
    "layer.1.DenseReluDense.wi_0": "ffn.gate.0",
    "layer.1.DenseReluDense.wi_1": "ffn.fc1",
    "layer.1.DenseReluDense.wo": "ffn.fc2",
}


def respell(name, rules):
    return functools.reduce(lambda name, rule: re.sub(*rule, name), rules.items(), name)


def renamed(tensors, rules):
    return {respell(name, rules): tensor for name, tensor in tensors.items()}


def prefixed(prefix, tensors):
    return {prefix + name: tensor for name, tensor in tensors.items()}


def write(path, tensors, header=None):
    save_file({name: tensor.contiguous().clone() for name, tensor in tensors.items()}, path, header)
    return path


def vae_tensors(vae):
    count = vae.config.num_res_blocks
    if vae.config.is_residual:
        stages = {
            "up_blocks": "upsamples",
            r"(up|down)samples\.(\d)\.resnets": r"\1samples.\2.\1samples",
            "downsampler": f"downsamples.{count}",
            "upsampler": f"upsamples.{count + 1}",
        }
    else:
        stages = {
            r"up_blocks\.(\d)\.resnets\.(\d)": lambda found: f"upsamples.{int(found[1]) * (count + 2) + int(found[2])}",
            r"up_blocks\.(\d)\.upsamplers\.0": lambda found: f"upsamples.{int(found[1]) * (count + 2) + count + 1}",
        }
    return renamed(vae.state_dict(), WAN_VAE | stages)


def encoder_tensors(encoder):
    return {name: tensor for name, tensor in encoder.state_dict().items() if "embed_tokens" not in name}


def as_bytes(data):
    return torch.tensor(list(data), dtype=torch.uint8)


def kitchen(layout, weight, **options):
    """The data, the scale, and the weight that they stand for."""
    packed = pytest.importorskip("comfy_kitchen.tensor").QuantizedTensor.from_float(weight, layout, **options)
    return packed._qdata, packed.params.scale, packed.dequantize()


def comfy(layout, marker, **options):
    def pack(weight):
        sized = options | ({"convrot_groupsize": 64 if weight.shape[1] % 256 else 256} if "convrot" in options else {})
        data, scale, wide = kitchen(layout, weight, **sized)
        stated = marker | ({"params": {key: sized[key] for key in sized if "convrot" in key}})
        return {"weight": data, "weight_scale": scale, "comfy_quant": as_bytes(json.dumps(stated).encode())}, wide

    return pack


def older_fp8(weight):
    data, scale, wide = kitchen("TensorCoreFP8Layout", weight)
    return {"weight": data, "scale_weight": scale, "scale_input": torch.tensor(0.5)}, wide


def by_row(dtype, peak):
    """LightX2V's converter is not on PyPI."""

    def pack(weight):
        scale = weight.abs().amax(1, keepdim=True) / peak
        data = (weight / scale if dtype.is_floating_point else (weight / scale).round()).to(dtype)
        return {"weight": data, "weight_scale": scale}, data.float() * scale

    return pack


def quanto(qtype):
    def pack(weight):
        tool = pytest.importorskip("optimum.quanto")
        model = torch.nn.Sequential(torch.nn.Linear(*weight.shape[::-1], bias=False))
        model[0].weight.data = weight
        tool.quantize(model, weights=qtype)
        tool.freeze(model)
        return model[0].state_dict(), model[0].weight.dequantize()

    return pack


FORMS = {
    "16-bit": lambda weight: ({"weight": weight.half()}, weight.half().float()),
    "fp8 unscaled": lambda weight: ({"weight": weight.to(FP8)}, weight.to(FP8).float()),
    "fp8 older": older_fp8,
    "fp8 newer": comfy("TensorCoreFP8Layout", {"format": "float8_e4m3fn"}),
    "fp8 e5m2": comfy("TensorCoreFP8Layout", {"format": "float8_e5m2"}, dtype=torch.float8_e5m2),
    "int8": comfy("TensorWiseINT8Layout", {"format": "int8_tensorwise"}),
    "int8 rotated": comfy("TensorWiseINT8Layout", {"format": "int8_tensorwise"}, per_channel=True, convrot=True),
    "int8 rotated, in the header": None,
    "LightX2V int8": by_row(torch.int8, 127),
    "LightX2V fp8": by_row(FP8, 448),
    "quanto int8": quanto("qint8"),
    "quanto fp8": quanto("qfloat8"),
    "GGUF Q8_0": None,
    "GGUF Q4_1": None,
}


def is_packed(name, tensor):
    return tensor.ndim == 2 and tensor.shape[1] % 64 == 0 and name.endswith(".weight")


def save(stem, tensors, form, prefix="", extra=None):
    """The file, and its weights as the form's own tool widens them."""
    if form.startswith("GGUF"):
        return save_gguf(stem.with_suffix(".gguf"), prefixed(prefix, tensors), form[5:], prefix)
    stored, wide, header = {}, dict(tensors), None
    for name, tensor in tensors.items():
        if is_packed(name, tensor):
            parts, wide[name] = FORMS[form.partition(",")[0]](tensor.clone())
            stored |= prefixed(name.removesuffix("weight"), parts)
        else:
            stored[name] = tensor
    if form == "fp8 older":
        stored["scaled_fp8"] = torch.zeros(2, dtype=FP8)
    if "header" in form:
        markers = {name: json.loads(bytes(stored.pop(name))) for name in list(stored) if "comfy_quant" in name}
        header = {"_quantization_metadata": json.dumps({"layers": renamed(markers, {".comfy_quant": ""})})}
    return write(stem.with_suffix(".safetensors"), prefixed(prefix, stored) | (extra or {}), header), wide


def save_gguf(path, tensors, kind, prefix="", vocabulary=None):
    writer, kind, wide = (
        gguf.GGUFWriter(path, "t5encoder" if vocabulary else "wan"),
        gguf.GGMLQuantizationType[kind],
        {},
    )
    if vocabulary:
        model = ModelProto.FromString(vocabulary)
        writer.add_token_list([each.piece for each in model.pieces])
        writer.add_token_scores([each.score for each in model.pieces])
        writer.add_token_types([each.type for each in model.pieces])
        writer.add_precompiled_charsmap(model.normalizer_spec.precompiled_charsmap)
    for name, tensor in tensors.items():
        if is_packed(name, tensor):
            writer.add_tensor(name, data := gguf.quantize(tensor.numpy(), kind), raw_dtype=kind)
            tensor = torch.from_numpy(gguf.dequantize(data, kind))
        else:
            writer.add_tensor(
                name, (tensor[0] if name.endswith("modulation") else tensor).numpy()
            )  # As llama.cpp leaves it.
        wide[name.removeprefix(prefix)] = tensor
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path, wide


@functools.cache
def vocabulary():
    """Trained as umt5's is: with its ids for the special pieces, and falling back on bytes."""
    lines = [f"a {colour} {animal} {verb}" for colour in ("red", "blue") for animal in ("cat", "dog") for verb in "xyz"]
    special, model = {"pad_id": 0, "eos_id": 1, "bos_id": 2, "unk_id": 3}, io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(lines),
        model_writer=model,
        vocab_size=288,
        hard_vocab_limit=False,
        byte_fallback=True,
        minloglevel=2,
        **special,
    )
    return model.getvalue()


def released_wan(latents=16, experts=2, vae=None, **changes):
    """Tiny parts with the structure of Wan's releases, which a file's shapes do not show."""
    torch.manual_seed(0)
    sizes = {"attention_head_dim": 128, "in_channels": latents, "out_channels": latents, "text_dim": 64}
    text = transformers.UMT5Config(vocab_size=288, d_model=64, d_kv=32, d_ff=64, num_layers=2, num_heads=2)
    parts = {
        "text_encoder": transformers.UMT5EncoderModel(text),
        "vae": diffusers.AutoencoderKLWan(**(vae or {}) | {"base_dim": 2, "decoder_base_dim": 4}),
    }
    for name in ("transformer", "transformer_2")[:experts]:
        parts[name] = tiny.wan_transformer(**sizes | {"num_layers": 2} | changes)
    return {name: part.eval() for name, part in parts.items()}


def save_set(folder, parts, form="16-bit"):
    """Arguments for `load_pipeline`. `parts` take the weights that the files stand for."""

    def saved(name, rules, **options):
        tensors = encoder_tensors(parts[name])
        file, wide = save(folder / name, renamed(tensors, rules), form, **options)
        parts[name].load_state_dict({key: wide[respell(key, rules)] for key in tensors}, strict=False)
        return file

    return {
        "transformer": [saved(name, WAN) for name in parts if "transformer" in name],
        "text_encoder": saved("text_encoder", {}, extra={"spiece_model": as_bytes(vocabulary())}),
        "vae": write(folder / "vae.safetensors", vae_tensors(parts["vae"])),
    }
