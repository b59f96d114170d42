"""What tensors are called in single files, and in diffusers and transformers."""

import re
from collections.abc import Iterable

PREFIXES = {
    "transformer": r"(model\.)?diffusion_model\.|transformer\.",
    "text_encoder": r"text_encoders\.\w+\.transformer\.|text_encoder\.",
    "image_encoder": r"clip_vision\.|image_encoder\.",
    "vae": r"vae\.|first_stage_model\.",
}
"""Of each component, in a file that may hold several."""
ANY_PREFIX = re.compile("|".join([*PREFIXES.values(), r"text_encoders\.", r"model_ema\."]))

WAN = "a Wan transformer"
# The first pattern that any name matches says what a file is: (pattern, component, description).
KINDS = [
    (r"lora_(down|up|A|B)\b|\.lora\.|\.lokr_|\.hada_|\.diff(_b|_m)?$", "lora", "a LoRA"),
    (r"^vace_", "transformer", "a Wan VACE transformer"),
    (r"^blocks\.\d+\.(cross_attn\.|attn2\.to_)", "transformer", WAN),
    (r"^double_blocks\.|^single_transformer_blocks\.", "transformer", "a HunyuanVideo or Flux transformer"),
    (r"^patchify_proj\.", "transformer", "an LTX transformer"),
    (r"^transformer_blocks\.|^(input|joint)_blocks\.|^blocks\.\d+\.mod_x", "transformer", "a diffusion model"),
    (r"^encoder\.block\.|^enc\.blk\.|\.ffn\.gate\.0\.", "text_encoder", "a T5 or umt5 text encoder"),
    (r"^(vision_model|visual)\.|^pre_layrnorm\.", "image_encoder", "an image encoder"),
    (r"^(text_model\.|blk\.|(model\.)?layers\.)|^embeddings\.token_", "text_encoder", "a text encoder"),
    (r"^decoder\.(upsamples|up_blocks|up)\.", "vae", "a VAE"),
]

T5_LAYERS = {
    r"attn[_.]([qkvo])": r"0.SelfAttention.\2",
    r"attn_rel_b|pos_embedding\.embedding": "0.SelfAttention.relative_attention_bias",
    "attn_norm|norm1": "0.layer_norm",
    r"ffn_gate|ffn\.gate\.0": "1.DenseReluDense.wi_0",
    r"ffn_up|ffn\.fc1": "1.DenseReluDense.wi_1",
    r"ffn_down|ffn\.fc2": "1.DenseReluDense.wo",
    "ffn_norm|norm2": "1.layer_norm",
}
T5 = {
    r"^(token_embd|token_embedding|encoder\.embed_tokens)\.": "shared.",
    r"^(enc\.output_norm|norm)\.": "encoder.final_layer_norm.",
} | {rf"^(?:enc\.blk|blocks)\.(\d+)\.(?:{old})\.": rf"encoder.block.\1.layer.{new}." for old, new in T5_LAYERS.items()}
"""From llama.cpp's names and from Wan's."""

WAN_VAE = {
    r"^conv1\.": "quant_conv.",
    r"^conv2\.": "post_quant_conv.",
    r"^(..coder)\.conv1\.": r"\1.conv_in.",
    r"\.head\.0\.": ".norm_out.",
    r"\.head\.2\.": ".conv_out.",
    r"\.middle\.0\.": ".mid_block.resnets.0.",
    r"\.middle\.1\.": ".mid_block.attentions.0.",
    r"\.middle\.2\.": ".mid_block.resnets.1.",
    # Wan 2.2 nests its layers in stages, where Wan 2.1 lists them.
    r"\.(up|down)samples\.(\d+)\.\1samples\.\d+\.(?=resample|time_conv)": r".\1_blocks.\2.\1sampler.",
    r"\.(up|down)samples\.(\d+)\.\1samples\.": r".\1_blocks.\2.resnets.",
    r"\.downsamples\.": ".down_blocks.",
    r"\.residual\.0\.": ".norm1.",
    r"\.residual\.2\.": ".conv1.",
    r"\.residual\.3\.": ".norm2.",
    r"\.residual\.6\.": ".conv2.",
    r"\.shortcut\.": ".conv_shortcut.",
}
"""diffusers' own converter knows Wan 2.1's alone."""

FIXES = {"img_emb.emb_pos": "condition_embedder.image_embedder.pos_embed"}
"""What diffusers' converters leave as it was."""

WAN_WORDS = r"(self|cross)_attn|norm_k_img|norm_[qk]|[kv]_img|[a-z]+_(embedding|projection|emb|blocks|proj|pos)"
"""The parts of Wan's names that have underscores of their own."""


def of_component[T](tensors: dict[str, T], component: str) -> dict[str, T]:
    """Those under the component's prefix, without it. If there are none, those under no prefix."""
    prefix = re.compile(PREFIXES[component])
    own = {name[found.end() :]: each for name, each in tensors.items() if (found := prefix.match(name))}
    return own or {name: each for name, each in tensors.items() if not ANY_PREFIX.match(name)}


def holds(names: Iterable[str], component: str) -> bool:
    return any(re.match(PREFIXES[component], name) for name in names)


def bare(name: str) -> str:
    return name[found.end() :] if (found := ANY_PREFIX.match(name)) else name


def kind(names: Iterable[str]) -> tuple[str | None, str]:
    """The component that tensors of these names belong to, and a description of it."""
    lines = "\n".join(map(bare, names))
    found = ((component, words) for pattern, component, words in KINDS if re.search(pattern, lines, re.MULTILINE))
    return next(found, (None, "of an unknown kind"))


def option(component: str) -> str:
    return f"--{component.replace('_', '-')}"


def t5(name: str) -> str:
    return _renamed(name, T5)


def wan_vae(name: str, res_blocks: int = 2) -> str:
    def in_stage(found: re.Match) -> str:
        stage, place = divmod(int(found[1]), res_blocks + 2)
        return f".up_blocks.{stage}." + ("upsamplers.0." if place > res_blocks else f"resnets.{place}.")

    return re.sub(r"(?<=^decoder)\.upsamples\.(\d+)\.", in_stage, _renamed(name, WAN_VAE))


def wan_transformer(name: str) -> str:
    """From Wan's own name, which kohya's trainers write with underscores for its dots."""
    from diffusers.loaders.single_file_utils import convert_wan_transformer_to_diffusers

    dotted = re.sub(f"{WAN_WORDS}|_", lambda found: "." if found[0] == "_" else found[0], name)
    return FIXES.get(dotted) or next(iter(convert_wan_transformer_to_diffusers({dotted: None})))


def _renamed(name: str, rules: dict[str, str]) -> str:
    for old, new in rules.items():
        name = re.sub(old, new, name)
    return name
