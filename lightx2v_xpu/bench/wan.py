"""Wan 2.1 1.3B's transformer at its real size, with random weights."""

import copy
from functools import partial
from typing import Any

import torch
from accelerate import init_empty_weights
from diffusers import WanTransformer3DModel
from torch import Tensor, nn

from lightx2v_xpu.bench.cases import Grid

CONFIG = {"num_attention_heads": 12, "attention_head_dim": 128, "ffn_dim": 8960, "text_dim": 4096}
LAYERS = 30
TEXT_TOKENS = 512


def transformer(device: torch.device, dtype: torch.dtype = torch.bfloat16, layers: int = LAYERS) -> Any:
    """The weights are drawn on the device, in the dtypes that `from_pretrained` would give them."""
    with init_empty_weights(include_buffers=False):
        model = WanTransformer3DModel(**CONFIG, num_layers=layers)
    rng = torch.Generator(device).manual_seed(0)
    weights = {}
    for name, empty in model.named_parameters():
        wide = any(part in model._keep_in_fp32_modules for part in name.split("."))
        weight = torch.empty_like(empty, dtype=torch.float32 if wide else dtype, device=device)
        if weight.ndim > 1:
            weights[name] = weight.normal_(std=weight[0].numel() ** -0.5, generator=rng)
        else:
            weights[name] = weight.fill_(0 if name.endswith("bias") else 1)
    model.load_state_dict(weights, assign=True)
    model.rope.float().to(device)
    return model.eval().requires_grad_(False)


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
            module.register_forward_hook(lambda *_, x=x: x.flatten(2))
