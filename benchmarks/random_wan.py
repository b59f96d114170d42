"""Wan 2.1 pipelines of the real sizes with random weights, built in seconds and with no download."""

from typing import Any

import diffusers
import torch
import transformers
from tokenizers import Tokenizer, models, pre_tokenizers

from lightx2v_xpu.bench import wan

TRANSFORMERS = {
    "1.3b": {},
    "14b": {"num_attention_heads": 40, "ffn_dim": 13824, "num_layers": 40},
    "small": {"num_attention_heads": 1, "ffn_dim": 256, "num_layers": 3, "text_dim": 64},
}
UMT5_XXL = {"vocab_size": 256384, "d_model": 4096, "d_kv": 64, "d_ff": 10240, "num_layers": 24, "num_heads": 64}
UMT5_SMALL = {"vocab_size": 64, "d_model": 64, "d_kv": 8, "d_ff": 64, "num_layers": 2, "num_heads": 2}


def fill(
    model: Any, dtype: torch.dtype, device: torch.device, convert: wan.Converter = lambda _, weight: weight
) -> Any:
    """Draw and convert each weight on `device`, which is quick, and keep it on the host, as loading does."""
    return wan.fill(model, dtype, device, lambda name, weight: convert(name, weight).to("cpu"))


def empty_transformer(size: str) -> diffusers.WanTransformer3DModel:
    return wan.empty_transformer(**TRANSFORMERS[size])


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
        "scheduler": wan.scheduler(),
    }
