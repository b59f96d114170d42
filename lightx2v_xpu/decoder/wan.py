"""The decoder of Wan 2.1 and 2.2, on the weights of a diffusers `WanDecoder3d`, which it leaves as they are."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from lightx2v_xpu.decoder.activation import Frames, Plain, Sum, normalise
from lightx2v_xpu.decoder.convolution import Causal, Doubling, Past

type MakeCausal = Callable[[Any, Any], Causal]

# Frames of the widest activations that are alive at once, for each frame of a chunk: the residual, a convolution's
# window and its output, and what the allocator cannot reuse.
WORKING_COPIES = 4
# Winograd's kernels outnumber the taps, and are made from them in fp32.
WEIGHT_COPIES = 1.5


class Pointwise:
    """A convolution of single pixels."""

    def __init__(self, conv: Any, dtype: torch.dtype) -> None:
        self.weight, self.bias = conv.weight.flatten(1).to(dtype), conv.bias.to(dtype)

    def __call__(self, x: Tensor) -> Tensor:
        return F.linear(x, self.weight, self.bias)


class Residual:
    def __init__(self, block: Any, dtype: torch.dtype, causal: MakeCausal) -> None:
        self.first, self.second = causal(block.conv1, block.norm1), causal(block.conv2, block.norm2)
        self.shortcut = Pointwise(block.conv_shortcut, dtype) if block.in_dim != block.out_dim else None

    def __call__(self, x: Frames, past: Past) -> Frames:
        y = self.second(self.first(x, past), past)
        skip = x.residual if isinstance(x, Sum) else x
        assert skip is not None
        if self.shortcut:
            skip = self.shortcut(skip)
        return y._replace(residual=skip) if isinstance(y, Sum) else skip.add_(y)


class Attention:
    """One head, within each frame."""

    def __init__(self, block: Any, dtype: torch.dtype) -> None:
        self.gamma = block.norm.gamma.flatten().to(dtype)
        self.to_qkv, self.to_out = Pointwise(block.to_qkv, dtype), Pointwise(block.proj, dtype)

    def __call__(self, x: Tensor) -> Tensor:
        q, k, v = self.to_qkv(normalise(x, self.gamma)).flatten(1, 2)[:, None].chunk(3, -1)
        return x.add_(self.to_out(F.scaled_dot_product_attention(q, k, v)).view_as(x))


class Level:
    """The residual blocks at one resolution, and the way up to the next."""

    def __init__(self, block: Any, dtype: torch.dtype, causal: MakeCausal, arithmetic: Plain) -> None:
        self.blocks, self.arithmetic = [Residual(each, dtype, causal) for each in block.resnets], arithmetic
        up = _upsampler(block)
        self.in_space = Doubling(up.resample[1], dtype) if up else None
        self.in_time = causal(up.time_conv, None) if hasattr(up, "time_conv") else None
        self.sources = None
        if shortcut := getattr(block, "avg_shortcut", None):  # Wan 2.2 also deals the input's channels out as pixels.
            dealt = torch.arange(shortcut.out_channels * shortcut.factor, device=up.resample[1].weight.device)
            self.sources = (dealt // shortcut.repeats).view(-1, shortcut.factor_t, 2, 2).movedim(0, -1)

    def __call__(self, x: Frames, past: Past, first: bool) -> Frames:
        """The `first` frame of a video is a still, which is not doubled in time."""
        if self.sources is not None:
            x = self.arithmetic.total(x)
            entry = x.clone()
        for block in self.blocks:
            x = block(x, past)
        if not self.in_space:
            return x
        if self.in_time and not first:
            x = self.arithmetic.total(self.in_time(x, past)).unflatten(-1, (2, -1)).movedim(-2, 1).flatten(0, 1)
        x = self.in_space(self.arithmetic.total(x))
        if self.sources is not None:
            dealt = entry[..., self.sources[-1:] if first else self.sources].permute(0, 3, 1, 4, 2, 5, 6)
            x.view(dealt.shape).add_(dealt)
        return x


class WanDecoder:
    """Holds a copy of the weights in `dtype`, and so lasts for one decode."""

    def __init__(self, decoder: Any, dtype: torch.dtype, arithmetic: Plain, winograd: bool) -> None:
        causal = partial(Causal, dtype=dtype, arithmetic=arithmetic, winograd=winograd)
        self.dtype, self.arithmetic = dtype, arithmetic
        self.entry, self.exit = causal(decoder.conv_in, None), causal(decoder.conv_out, decoder.norm_out)
        self.before, self.after = (Residual(block, dtype, causal) for block in decoder.mid_block.resnets)
        self.attention = Attention(decoder.mid_block.attentions[0], dtype)
        self.levels = [Level(block, dtype, causal, arithmetic) for block in decoder.up_blocks]

    def __call__(self, latent: Tensor, past: Past) -> Tensor:
        """The frames of a video's next latent frame, both as [C, T, H, W]. `past` starts empty."""
        first, total = not past, self.arithmetic.total
        x = self.before(self.entry(latent.movedim(0, -1).to(self.dtype), past), past)
        x = self.after(self.attention(total(x)), past)
        for level in self.levels:
            x = level(x, past, first)
        return total(self.exit(x, past)).movedim(-1, 0)


def working_elements(decoder: Any, latent_pixels: int) -> int:
    """The most that a `WanDecoder` holds at once: its weights, the past and one chunk's activations."""
    pixels, frames = latent_pixels, 1
    held = 2 * pixels * sum(block.in_dim + block.out_dim for block in decoder.mid_block.resnets)
    widest = 0
    for level in decoder.up_blocks:
        channels = [width for block in level.resnets for width in (block.in_dim, block.out_dim)]
        held += 2 * pixels * (sum(channels) + channels[-1])  # the last is for the way up, or out
        widest = max(widest, frames * pixels * max(channels))
        pixels, frames = 4 * pixels, frames * (2 if hasattr(_upsampler(level), "time_conv") else 1)
    return held + WORKING_COPIES * widest + round(WEIGHT_COPIES * sum(map(Tensor.numel, decoder.parameters())))


def _upsampler(level: Any) -> Any:
    return level.upsampler if hasattr(level, "upsampler") else level.upsamplers and level.upsamplers[0]
