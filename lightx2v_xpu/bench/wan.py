"""Wan 2.1 at its real sizes, with random weights: built in seconds, and with no download."""

import copy
import re
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from accelerate import init_empty_weights
from diffusers import AutoencoderKLWan, ModelMixin, UniPCMultistepScheduler, WanTransformer3DModel
from tokenizers import Tokenizer, models, pre_tokenizers
from torch import Tensor, nn
from transformers import PreTrainedTokenizerFast, UMT5Config, UMT5EncoderModel

from lightx2v_xpu.bench.cases import Grid
from lightx2v_xpu.integration.hooks import Hook, attach

CONFIG = {"num_attention_heads": 12, "attention_head_dim": 128, "ffn_dim": 8960, "text_dim": 4096, "num_layers": 30}
MODELS: dict[str, dict[str, Any]] = {
    "1.3b": CONFIG,
    "14b": CONFIG | {"num_attention_heads": 40, "ffn_dim": 13824, "num_layers": 40},
    "small": CONFIG | {"num_attention_heads": 1, "ffn_dim": 256, "num_layers": 3, "text_dim": 64},
}
UMT5_XXL = {"vocab_size": 256384, "d_model": 4096, "d_kv": 64, "d_ff": 10240, "num_layers": 24, "num_heads": 64}
UMT5_SMALL = {"vocab_size": 64, "d_model": 64, "d_kv": 8, "d_ff": 64, "num_layers": 2, "num_heads": 2}
TEXT_TOKENS = 512

Converter = Callable[[str, Tensor], Tensor]


def fill(model: Any, dtype: torch.dtype, device: torch.device, convert: Converter | None = None) -> Any:
    """Give an empty model weights that keep activations near unit size, in the dtypes of `from_pretrained`.

    They are drawn on `device`. `convert(name, weight)` may replace each one, as moving or quantising does.
    """
    wide = set(model._keep_in_fp32_modules or ()) if isinstance(model, ModelMixin) else set()
    rng = torch.Generator(device).manual_seed(0)
    filled: dict[Tensor, nn.Parameter] = {}
    for name, empty in list(model.named_parameters(remove_duplicate=False)):
        if empty not in filled:  # Tied weights stay tied.
            weight = torch.empty_like(empty, dtype=torch.float32 if wide & {*name.split(".")} else dtype, device=device)
            if re.search(r"norm\w*\.weight|gamma", name):
                weight.fill_(1)
            else:
                weight.normal_(std=weight[0].numel() ** -0.5 if weight.ndim > 1 else 0.02, generator=rng)
            weight = convert(name, weight) if convert else weight
            filled[empty] = weight if isinstance(weight, nn.Parameter) else nn.Parameter(weight, requires_grad=False)
        owner, _, leaf = name.rpartition(".")
        setattr(model.get_submodule(owner), leaf, filled[empty])
    return model.eval()


def empty_transformer(**changes: Any) -> Any:
    with init_empty_weights(include_buffers=False):
        return WanTransformer3DModel(**CONFIG | changes)


def transformer(device: torch.device, dtype: torch.dtype = torch.bfloat16, **changes: Any) -> Any:
    return fill(empty_transformer(**changes), dtype, device).to(device)


def scheduler() -> Any:
    return UniPCMultistepScheduler(prediction_type="flow_prediction", use_flow_sigmas=True, flow_shift=3.0)


def sharing_weights(model: nn.Module) -> Any:
    """A copy that can be patched or compiled by itself."""
    return copy.deepcopy(model, {id(weight): weight for weight in model.parameters()})


def forward_inputs(model: Any, grid: Grid) -> dict[str, Any]:
    rng = torch.Generator(model.device).manual_seed(1)
    normal = partial(torch.randn, generator=rng, device=model.device, dtype=model.patch_embedding.weight.dtype)
    size = (tokens * patch for tokens, patch in zip(grid, model.config.patch_size, strict=True))
    return {
        "hidden_states": normal(1, model.config.in_channels, *size),
        "encoder_hidden_states": normal(1, TEXT_TOKENS, model.config.text_dim),
        "timestep": torch.tensor([500], device=model.device),
    }


def substitute(model: Any, q: Tensor, k: Tensor, v: Tensor) -> None:
    """Make every self-attention see these tensors, while the model still does all its own work.

    Random weights give attention with no structure, and so nothing for a tolerance to skip.
    """
    model.rope.freqs_cos.fill_(1)
    model.rope.freqs_sin.zero_()
    for block in model.blocks:
        for module, x in ((block.attn1.norm_q, q), (block.attn1.norm_k, k), (block.attn1.to_v, v)):
            attach(module, _Substitute(x.flatten(2)))


class _Substitute(Hook):
    depth = -5

    def __init__(self, x: Tensor) -> None:
        self.x, self.token = x, torch.zeros(())

    def around(self, module: nn.Module, inner: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        _keep(inner(*args, **kwargs), self.token)
        return self.x


@torch.library.custom_op("lightx2v_xpu::keep", mutates_args=("token",))
def _keep(x: Tensor, token: Tensor) -> None:
    """Claims to write to `token`. Without that, the compiler would delete the work that made `x`."""


def text_encoder_config(small: bool) -> dict[str, int]:
    return UMT5_SMALL if small else UMT5_XXL


def other_parts(
    small: bool, device: torch.device, encoder_layers: int | None = None, convert: Converter | None = None
) -> dict[str, Any]:
    """Everything but the transformer: the arguments that `WanPipeline` still needs."""
    config: dict[str, Any] = text_encoder_config(small)
    if encoder_layers not in (None, config["num_layers"]):  # The vocabulary takes 2 GB, and no time.
        config = config | {"num_layers": encoder_layers, "vocab_size": 64}
    with torch.device("meta"):
        encoder = UMT5EncoderModel(UMT5Config(**config))
        vae = AutoencoderKLWan(base_dim=4 if small else 96)
    words = Tokenizer(models.WordLevel({"<pad>": 0, "<unk>": 1, "a": 2, "cat": 3}, unk_token="<unk>"))
    words.pre_tokenizer = pre_tokenizers.Whitespace()
    return {
        "tokenizer": PreTrainedTokenizerFast(tokenizer_object=words, pad_token="<pad>"),
        "text_encoder": fill(encoder, torch.bfloat16, device, convert),
        "vae": fill(vae, torch.float32, device, convert),
        "scheduler": scheduler(),
    }
