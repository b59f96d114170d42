"""`AutoencoderKLWan` over a whole clip at once, on channels-last [B, T, H, W, C] tensors.

diffusers feeds it four frames at a time through a cache, which is too slow to train. This computes
the same function, provided that the attention blocks add nothing: see `initialise`.
"""

from typing import Any

import torch
import torch.nn.functional as F
from diffusers import AutoencoderKLWan
from diffusers.models.autoencoders.autoencoder_kl_wan import WanResample, patchify, unpatchify
from torch import Tensor, nn


@torch.no_grad()
def initialise(vae: AutoencoderKLWan) -> None:
    """Start with each pixel passing through undiminished, which trains several times faster.

    Residual branches start at zero. Attention's stays there, as crops could not teach it.
    """
    for name, layer in vae.named_modules():
        if isinstance(layer, nn.Conv2d | nn.Conv3d):
            outputs, inputs, *_, side = layer.weight.shape
            nn.init.zeros_(layer.bias)  # type: ignore[arg-type]
            layer.weight.mul_(0.2)
            here_and_now = layer.weight.view(outputs, inputs, -1, side, side)[:, :, -1, side // 2, side // 2]
            here_and_now += nn.init.orthogonal_(torch.empty(outputs, inputs), gain=max(1, outputs / inputs) ** 0.5)
            if name.endswith(("conv2", "proj")):
                layer.weight.zero_()


def encode(vae: AutoencoderKLWan, video: Tensor) -> Tensor:
    """The mean of the latents."""
    encoder = vae.encoder
    x = _conv(encoder.conv_in, patchify(video.movedim(-1, 1), vae.config.patch_size).movedim(1, -1))
    for layer in (*encoder.down_blocks, *encoder.mid_block.resnets):
        x = _downsample(layer, x) if isinstance(layer, WanResample) else _residual(layer, x)
    return _conv(vae.quant_conv, _conv(encoder.conv_out, _activate(encoder.norm_out, x)))[..., : vae.config.z_dim]


def decode(vae: AutoencoderKLWan, latents: Tensor) -> Tensor:
    """The video, not yet clamped."""
    decoder = vae.decoder
    x = _conv(decoder.conv_in, _conv(vae.post_quant_conv, latents))
    for block in (decoder.mid_block, *decoder.up_blocks):
        for layer in block.resnets:
            x = _residual(layer, x)
        for layer in getattr(block, "upsamplers", None) or ():
            x = _upsample(layer, x)
    x = _conv(decoder.conv_out, _activate(decoder.norm_out, x))
    return unpatchify(x.movedim(-1, 1).contiguous(), vae.config.patch_size).movedim(1, -1)


def _conv(layer: Any, x: Tensor) -> Tensor:
    """Causal in time and centred in space, except that a strided layer gets no padding."""
    weight, stride = layer.weight.to(x.dtype), layer.stride
    if weight.ndim == 4:
        weight, stride = weight[:, :, None], (1, *stride)
    frames, side = weight.shape[2:4] if stride == (1, 1, 1) else (1, 1)
    if frames > 1:
        x = torch.cat([x.new_zeros(len(x), frames - 1, *x.shape[2:]), x], 1)
    x = x.contiguous().movedim(-1, 1)
    return F.conv3d(x, weight, layer.bias.to(x.dtype), stride, (0, side // 2, side // 2)).movedim(1, -1)


def _activate(norm: Any, x: Tensor) -> Tensor:
    return F.silu(x * ((x * x).mean(-1, keepdim=True) + 1e-12).rsqrt() * norm.gamma.flatten().to(x.dtype))


def _residual(block: Any, x: Tensor) -> Tensor:
    change = _conv(block.conv2, _activate(block.norm2, _conv(block.conv1, _activate(block.norm1, x))))
    return change + (x if block.in_dim == block.out_dim else _conv(block.conv_shortcut, x))


def _downsample(layer: WanResample, x: Tensor) -> Tensor:
    """Halve height, width and time. The first frame stays one frame, as it does in `_upsample`."""
    x = _conv(layer.resample[1], F.pad(x, (0, 0, 0, 1, 0, 1)))
    return torch.cat([x[:, :1], _conv(layer.time_conv, x)], 1)


def _upsample(layer: WanResample, x: Tensor) -> Tensor:
    pairs = _conv(layer.time_conv, x[:, 1:]).unflatten(-1, (2, -1))
    x = torch.cat([x[:, :1], pairs.movedim(-2, 2).flatten(1, 2)], 1)
    doubled = x[:, :, :, None, :, None].expand(-1, -1, -1, 2, -1, 2, -1)
    return _conv(layer.resample[1], doubled.flatten(4, 5).flatten(2, 3))
