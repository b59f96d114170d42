"""Wan 2.1 pipelines of the real sizes with random weights, built in seconds and with no download."""

import math
import re

import diffusers
import torch
import transformers
from accelerate import init_empty_weights
from tokenizers import Tokenizer, models, pre_tokenizers

TRANSFORMERS = {
    "1.3b": {"num_attention_heads": 12, "ffn_dim": 8960, "num_layers": 30},
    "14b": {"num_attention_heads": 40, "ffn_dim": 13824, "num_layers": 40},
    "small": {"num_attention_heads": 1, "ffn_dim": 256, "num_layers": 3, "text_dim": 64},
}
UMT5_XXL = {"vocab_size": 256384, "d_model": 4096, "d_kv": 64, "d_ff": 10240, "num_layers": 24, "num_heads": 64}
UMT5_SMALL = {"vocab_size": 64, "d_model": 64, "d_kv": 8, "d_ff": 64, "num_layers": 2, "num_heads": 2}


def fill(model: torch.nn.Module, dtype: torch.dtype, device: torch.device, convert=None) -> torch.nn.Module:
    """Give an empty model host weights that keep activations near unit size, drawn on `device`.

    `convert(name, weight)` may replace each weight on its way, as quantising does.
    """
    fp32 = (
        set(getattr(model, "_keep_in_fp32_modules", None) or ()) if isinstance(model, diffusers.ModelMixin) else set()
    )
    filled = {}
    for name, empty in list(model.named_parameters(remove_duplicate=False)):
        if id(empty) not in filled:  # Tied weights stay tied.
            weight = torch.empty_like(empty, device=device, dtype=torch.float32 if fp32 & {*name.split(".")} else dtype)
            if re.search(r"norm\w*\.weight|gamma", name):
                weight.fill_(1)
            else:
                weight.normal_(std=1 / math.sqrt(empty[0].numel()) if empty.ndim > 1 else 0.02)
            weight = (convert(name, weight) if convert else weight).to("cpu")
            kept = weight if isinstance(weight, torch.nn.Parameter) else torch.nn.Parameter(weight, requires_grad=False)
            filled[id(empty)] = empty, kept
        owner, _, leaf = name.rpartition(".")
        setattr(model.get_submodule(owner), leaf, filled[id(empty)][1])
    return model.eval()


def empty_transformer(size: str, **changes) -> diffusers.WanTransformer3DModel:
    with init_empty_weights():
        return diffusers.WanTransformer3DModel(**TRANSFORMERS[size] | changes)


def other_parts(small: bool, device: torch.device) -> dict:
    """Everything but the transformer: the arguments that `WanPipeline` still needs."""
    with torch.device("meta"):
        encoder = transformers.UMT5EncoderModel(transformers.UMT5Config(**(UMT5_SMALL if small else UMT5_XXL)))
        vae = diffusers.AutoencoderKLWan(base_dim=4 if small else 96)
    words = Tokenizer(models.WordLevel({"<pad>": 0, "<unk>": 1, "a": 2, "cat": 3}, unk_token="<unk>"))
    words.pre_tokenizer = pre_tokenizers.Whitespace()
    return {
        "tokenizer": transformers.PreTrainedTokenizerFast(tokenizer_object=words, pad_token="<pad>"),
        "text_encoder": fill(encoder, torch.bfloat16, device),
        "vae": fill(vae, torch.float32, device),
        "scheduler": diffusers.UniPCMultistepScheduler(
            prediction_type="flow_prediction", use_flow_sigmas=True, flow_shift=3.0
        ),
    }
