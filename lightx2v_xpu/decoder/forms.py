"""The forms in which a decoder can run, as kernels for `choice` to check and time."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from functools import partial
from types import SimpleNamespace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from lightx2v_xpu.backends.triton import gpu
from lightx2v_xpu.choice import TORCH, Operation, Standings, Trial
from lightx2v_xpu.choice.contest import contest
from lightx2v_xpu.decoder.activation import Fused, Plain, Sum, normalise
from lightx2v_xpu.decoder.convolution import Causal
from lightx2v_xpu.decoder.wan import WanDecoder
from lightx2v_xpu.decoder.winograd import TRANSFORMS

# Frames' height, width and channels for the fused kernel's check: ragged tiles, and then enough to fill a GPU.
SMALL_FRAME, LARGE_FRAME = (5, 7, 96), (240, 416, 96)
LAYER_CHANNELS = 192


@dataclass(frozen=True)
class Form:
    dtype: torch.dtype
    channels_last: bool = True
    winograd: bool = False
    arithmetic: type[Plain] = Plain

    def missing(self, device: torch.device) -> str | None:
        if device.type == "cpu" and self.dtype == torch.bfloat16 and not torch.cpu._is_avx512_bf16_supported():
            return "this processor has no bf16 instructions"
        return None

    def describe(self, device: torch.device) -> str:
        return repr(self)

    def wan(self, decoder: Any) -> WanDecoder:
        return WanDecoder(decoder, self.dtype, self.arithmetic(), self.winograd)


@dataclass(frozen=True)
class FusedForm(Form):
    dtype: torch.dtype = torch.float16
    winograd: bool = True
    arithmetic: type[Plain] = Fused

    def missing(self, device: torch.device) -> str | None:
        return gpu.missing(device)


FP32 = Form(torch.float32)
"""For a video that overflows 16 bits."""


class Decoding(Operation[Form, torch.dtype]):
    """Any decoder, by `Casting`. A form's real check is its trial, on the user's own weights and latents."""

    name = "decoder"

    def kernels(self, device: torch.device) -> Mapping[str, Form]:
        name, dtype = ("bf16", torch.bfloat16) if device.type == "cpu" else ("fp16", torch.float16)
        return {f"{name} channels-last": Form(dtype), name: Form(dtype, channels_last=False), "channels-last": FP32}

    def takes(self, kernel: Form, variant: torch.dtype, device: torch.device) -> bool:
        return isinstance(kernel, FusedForm)

    def fault(self, kernel: Form, variant: torch.dtype, device: torch.device, under_load: bool) -> str | None:
        cases = [(frames, SMALL_FRAME) for frames in TRANSFORMS] + [(4, LARGE_FRAME)] * under_load
        for frames, shape in cases:
            ours = _activated(kernel.arithmetic(), frames, shape, variant, device)
            exact = _activated(Plain(), frames, shape, torch.float32, device)
            error = float((ours - exact).norm() / exact.norm())
            if not error < torch.finfo(variant).eps:
                return f"it gave wrong values, with a relative error of {error:.2g}"
        return None

    def examples(self, device: torch.device, full: bool) -> Iterable[tuple[torch.dtype, Trial | None]]:
        return []


class WanDecoding(Decoding):
    """Winograd's extra passes over memory pay when they are fused, or when the arithmetic is as slow as fp32's."""

    name = "wan-decoder"

    def kernels(self, device: torch.device) -> Mapping[str, Form]:
        if device.type == "cpu":
            return {"bf16": Form(torch.bfloat16), "fp32": Form(torch.float32, winograd=True)}
        return {"fp16 fused": FusedForm(), "fp16": Form(torch.float16)}

    def examples(self, device: torch.device, full: bool) -> Iterable[tuple[torch.dtype, Trial | None]]:
        return [(torch.float16, partial(self._race_layer, device))]

    def _race_layer(self, device: torch.device, names: list[str]) -> Standings:
        """One of the decoder's layers with random weights, against the same in plain fp32."""
        conv = nn.Conv3d(LAYER_CHANNELS, LAYER_CHANNELS, 3, padding=(0, 1, 1), device=device)
        norm = SimpleNamespace(gamma=torch.ones(LAYER_CHANNELS, device=device))
        side = 32 if device.type == "cpu" else 256
        x = torch.randn(4, side, side, LAYER_CHANNELS, device=device)

        def stock() -> Tensor:
            active = F.silu(normalise(x, norm.gamma)).movedim(-1, 0)
            return conv(F.pad(active, (0, 0, 0, 0, 2, 0)).contiguous()).movedim(0, -1)

        def ours(form: Form) -> Callable[[], Tensor]:
            layer, frames = Causal(conv, norm, form.dtype, form.arithmetic(), form.winograd), x.to(form.dtype)
            return lambda: layer.arithmetic.total(layer(frames, {}))

        calls = {name: stock if name == TORCH else ours(self.kernels(device)[name]) for name in names}
        return contest(calls, device, stock()[-1].cpu(), lambda y: y[-1], torch.finfo(torch.bfloat16).eps)


ANY, WAN = Decoding(), WanDecoding()


def _activated(
    arithmetic: Plain, frames: int, shape: tuple[int, int, int], dtype: torch.dtype, device: torch.device
) -> Tensor:
    """All that `arithmetic` writes between two convolutions, in the first and last rows of seeded frames."""
    rng = torch.Generator(device).manual_seed(0)

    def normal(*size: int) -> Tensor:
        return torch.randn(size, generator=rng, device=device, dtype=torch.float16).to(dtype)

    transform, past, residual = TRANSFORMS[frames], normal(2, *shape), normal(frames, *shape)
    x = Sum([normal(*shape) for _ in transform.spread], transform.mix, normal(shape[-1]), residual)
    window = arithmetic.spread(x, normal(shape[-1]), past, transform.spread)
    return torch.stack([frame[[0, -1]].float() for frame in (*window, *past, *residual)])
