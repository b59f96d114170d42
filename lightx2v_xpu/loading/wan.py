"""Wan's pipeline, recognised from the shapes in its files. What shapes cannot tell is as in Wan's own releases."""

import json
import re
from collections.abc import Callable
from typing import Any

from lightx2v_xpu import assets
from lightx2v_xpu.errors import UserError
from lightx2v_xpu.loading import forms, names
from lightx2v_xpu.loading.checkpoint import Checkpoint
from lightx2v_xpu.loading.components import weightless, weights_for

HEAD_DIM = 128
CLIP_HEADS = 16
DEPTHS = {"transformer": {1536: 30, 3072: 30, 5120: 40}, "text_encoder": {4096: 24}, "image_encoder": {1280: 32}}
"""By width. Counting a file's blocks would pass one that has lost its last."""

# fmt: off
VAE_2_2 = {
    "base_dim": 160, "decoder_base_dim": 256, "z_dim": 48, "is_residual": True,
    "in_channels": 12, "out_channels": 12, "patch_size": 2, "scale_factor_spatial": 16,
    "latents_mean": [
        -0.2289, -0.0052, -0.1323, -0.2339, -0.2799, 0.0174, 0.1838, 0.1557, -0.1382, 0.0542, 0.2813, 0.0891,
        0.1570, -0.0098, 0.0375, -0.1825, -0.2246, -0.1207, -0.0698, 0.5109, 0.2665, -0.2108, -0.2158, 0.2502,
        -0.2055, -0.0322, 0.1109, 0.1567, -0.0729, 0.0899, -0.2799, -0.1230, -0.0313, -0.1649, 0.0117, 0.0723,
        -0.2839, -0.2083, -0.0520, 0.3748, 0.0152, 0.1957, 0.1433, -0.2944, 0.3573, -0.0548, -0.1681, -0.0667,
    ],
    "latents_std": [
        0.4765, 1.0364, 0.4514, 1.1677, 0.5313, 0.4990, 0.4818, 0.5013, 0.8158, 1.0344, 0.5894, 1.0901,
        0.6885, 0.6165, 0.8454, 0.4978, 0.5759, 0.3523, 0.7135, 0.6804, 0.5833, 1.4146, 0.8986, 0.5659,
        0.7069, 0.5338, 0.4889, 0.4917, 0.4069, 0.4999, 0.6866, 0.4093, 0.5709, 0.6065, 0.6415, 0.4944,
        0.5726, 1.2042, 0.5458, 1.6887, 0.3971, 1.0600, 0.3943, 0.5537, 0.5444, 0.4089, 0.7468, 0.7744,
    ],
}
# fmt: on
VAES: dict[int, dict[str, Any]] = {16: {}, 48: VAE_2_2}
"""By latent channels. diffusers' defaults are Wan 2.1's; the statistics of Wan 2.2's are its authors'."""


class Shapes(dict[str, tuple[int, ...]]):
    """Those of one component of a file, under the libraries' names."""

    def __init__(self, file: Checkpoint, component: str, rename: Callable[[str], str]) -> None:
        weights = weights_for(file, component)
        super().__init__({key: forms.shape(each) for name, each in weights.items() for key in (rename(name), name)})
        self.path, self.component, self.description = file.path, component, names.kind(weights)[1]

    def __missing__(self, name: str) -> tuple[int, ...]:
        raise UserError(f"{self.path} seems to be {self.description}, but not a whole one of Wan's: it lacks {name}.")

    def depth(self, width: int) -> int:
        numbers = (re.match(r"(?:blocks|encoder\.block|encoder\.layers)\.(\d{1,3})\.", name) for name in self)
        return DEPTHS[self.component].get(width) or 1 + max(int(found[1]) for found in numbers if found)


def is_bundled(file: Checkpoint) -> bool:
    """Whether the transformer has the bundled model's sizes, which none of Wan's releases has."""
    own = json.loads((assets.MODEL / "transformer/config.json").read_bytes())
    shape = (own["num_attention_heads"] * own["attention_head_dim"], own["in_channels"], *own["patch_size"])
    found = weights_for(file, "transformer").get("patch_embedding.weight")
    return found is not None and forms.shape(found) == shape


def outline(files: dict[str, Checkpoint]) -> tuple[Any, str, list[str]]:
    """The weightless pipeline; and the model on the Hub that has the components with no file, with their names."""
    import diffusers

    experts = [name for name in files if name.startswith("transformer")]
    config = _transformer_config(files["transformer"])
    latents, is_5b = config["out_channels"], config["out_channels"] == VAE_2_2["z_dim"]
    takes_image = config["in_channels"] != latents
    needed = ["text_encoder", "tokenizer", "vae"] + ["image_encoder", "image_processor"] * ("image_dim" in config)
    shift = 16.0 if "pos_embed_seq_len" in config else 5.0 if is_5b else 3.0
    parts = {
        "text_encoder": None,
        "tokenizer": None,
        "vae": weightless(diffusers.AutoencoderKLWan, VAES[latents]),
        "scheduler": diffusers.UniPCMultistepScheduler(
            prediction_type="flow_prediction", use_flow_sigmas=True, flow_shift=shift
        ),
    }
    for name in experts:
        parts[name] = weightless(diffusers.WanTransformer3DModel, config)
    found = _others({name: files[name] for name in needed if name in files}, config)
    pipeline_class = diffusers.WanImageToVideoPipeline if takes_image else diffusers.WanPipeline
    boundary = None if len(experts) == 1 else 0.9 if takes_image else 0.875
    source = "Wan2.2-TI2V-5B" if is_5b else "Wan2.1-I2V-14B-480P" if "image_dim" in config else "Wan2.1-T2V-1.3B"
    return (
        pipeline_class(**parts | found, boundary_ratio=boundary, expand_timesteps=is_5b),
        f"Wan-AI/{source}-Diffusers",
        [name for name in needed if name not in found],
    )


def _others(files: dict[str, Checkpoint], config: dict[str, Any]) -> dict[str, Any]:
    import transformers

    def check(file: Checkpoint, what: str, found: int, wanted: int) -> None:
        if found != wanted:
            raise UserError(f"{file.path} is for another model: it has {found} {what}; the transformer takes {wanted}.")

    parts = {}
    if file := files.get("vae"):
        parts["vae"] = vae(file)
        check(file, "latent channels", parts["vae"].config.z_dim, config["out_channels"])
    if file := files.get("text_encoder"):
        parts["text_encoder"] = _text_encoder(file)
        check(file, "channels", parts["text_encoder"].config.d_model, config["text_dim"])
        if file.tokenizer:
            parts["tokenizer"] = file.tokenizer()
    if file := files.get("image_encoder"):
        parts["image_encoder"] = _image_encoder(file)
        check(file, "channels", parts["image_encoder"].config.hidden_size, config["image_dim"])
        side = parts["image_encoder"].config.image_size
        size = {"height": side, "width": side}
        parts["image_processor"] = transformers.CLIPImageProcessorPil(size=size, do_center_crop=False)
    return parts


def _transformer_config(file: Checkpoint) -> dict[str, Any]:
    shapes = Shapes(file, "transformer", names.wan_transformer)
    unknown = UserError(
        f"{file.path} seems to be {shapes.description}, but none of Wan's text- or image-to-video models, which alone "
        "are recognised. Name its pipeline with --model."
    )
    if shapes.description != names.WAN:
        raise unknown
    width, channels = shapes["patch_embedding.weight"][:2]
    latents = shapes["proj_out.weight"][0] // 4  # A token covers 2 x 2 latent pixels.
    # Image-to-video adds the image's latents and a mask of four frames.
    if width % HEAD_DIM or latents not in VAES or channels not in (latents, 2 * latents + 4):
        raise unknown
    config = {
        "num_attention_heads": width // HEAD_DIM,
        "attention_head_dim": HEAD_DIM,
        "in_channels": channels,
        "out_channels": latents,
        "text_dim": shapes["condition_embedder.text_embedder.linear_1.weight"][1],
        "freq_dim": shapes["condition_embedder.time_embedder.linear_1.weight"][1],
        "ffn_dim": shapes["blocks.0.ffn.net.0.proj.weight"][0],
        "num_layers": shapes.depth(width),
    }
    if image := shapes.get("condition_embedder.image_embedder.ff.net.2.weight"):
        config |= {"image_dim": image[1], "added_kv_proj_dim": width}
    if positions := shapes.get("condition_embedder.image_embedder.pos_embed"):
        config["pos_embed_seq_len"] = positions[-2]
    return config


def vae(file: Checkpoint) -> Any:
    from diffusers import AutoencoderKLWan

    shapes = Shapes(file, "vae", names.wan_vae)
    if (latents := shapes["post_quant_conv.weight"][0]) not in VAES:
        raise UserError(f"{file.path} seems to be a VAE, but neither Wan 2.1's nor 2.2's. Name its model with --model.")
    widths = {"base_dim": shapes["encoder.conv_in.weight"][0], "decoder_base_dim": shapes["decoder.conv_out.weight"][1]}
    return weightless(AutoencoderKLWan, VAES[latents] | widths)


def _text_encoder(file: Checkpoint) -> Any:
    from transformers import UMT5Config, UMT5EncoderModel

    shapes, first = Shapes(file, "text_encoder", names.t5), "encoder.block.0.layer"
    words, width = shapes["shared.weight"]
    buckets, heads = shapes[f"{first}.0.SelfAttention.relative_attention_bias.weight"]
    config = UMT5Config(
        vocab_size=words,
        d_model=width,
        d_kv=shapes[f"{first}.0.SelfAttention.q.weight"][0] // heads,
        d_ff=shapes[f"{first}.1.DenseReluDense.wi_0.weight"][0],
        num_layers=shapes.depth(width),
        num_heads=heads,
        relative_attention_num_buckets=buckets,
    )
    return weightless(UMT5EncoderModel, config)


def _image_encoder(file: Checkpoint) -> Any:
    from transformers import CLIPVisionConfig, CLIPVisionModel

    shapes = Shapes(file, "image_encoder", lambda name: name.removeprefix("vision_model."))
    width, *_, patch = shapes["embeddings.patch_embedding.weight"]
    config = CLIPVisionConfig(
        hidden_size=width,
        intermediate_size=shapes["encoder.layers.0.mlp.fc1.weight"][0],
        num_hidden_layers=shapes.depth(width),
        num_attention_heads=CLIP_HEADS,
        image_size=patch * round((shapes["embeddings.position_embedding.weight"][0] - 1) ** 0.5),
        patch_size=patch,
        hidden_act="gelu",
    )
    return weightless(CLIPVisionModel, config)
