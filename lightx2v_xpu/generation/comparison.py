"""The same video made by the stock pipeline and by the accelerated one, timed fairly."""

import math
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

import lightx2v_xpu
from lightx2v_xpu.generation.decoding import replaced
from lightx2v_xpu.generation.run import generate, progress_bar
from lightx2v_xpu.generation.settings import Settings, resolve
from lightx2v_xpu.generation.video import Video

WARM_UP_LATENT_FRAMES = 3
"""A causal VAE treats its first two differently from the rest."""


class Comparison(NamedTuple):
    stock: Video
    accelerated: Video

    @property
    def speedup(self) -> float:
        return self.stock.seconds / self.accelerated.seconds

    @property
    def psnr(self) -> float:
        return psnr(self.stock.frames, self.accelerated.frames)

    def __str__(self) -> str:
        return (
            f"Stock        {self.stock.seconds:6.1f} s\n"
            f"Accelerated  {self.accelerated.seconds:6.1f} s  ({self.speedup:.2f}x)\n"
            f"PSNR         {self.psnr:6.1f} dB"
        )


def psnr(a: np.ndarray, b: np.ndarray) -> float:
    """Peak signal-to-noise ratio of two uint8 videos, in dB. Infinite if they are equal."""
    error = np.mean([np.square(x.astype(np.float32) - y).mean(dtype=np.float64) for x, y in zip(a, b, strict=True)])
    return 10 * math.log10(255**2 / error) if error else math.inf


def compare(
    pipe: Any,
    settings: Settings,
    *,
    tolerance: float = 0.0,
    backend: str | None = None,
    on_step: Callable[[str, int, int], object] | None = None,
    rescue: str | Path | None = "latents.safetensors",
) -> Comparison:
    """Generate `settings` both ways, and leave `pipe` accelerated. `on_step` gets (stage, done, total).

    Each side first runs untimed at the same size, so that neither pays for compilation, the choice of
    back end or first allocations.
    """
    settings = resolve(pipe, settings)

    def run(stage: str, accelerated: bool, steps: int | None, **options: Any) -> Video:
        lightx2v_xpu.disable_xpu_sdp(pipe)
        if accelerated:
            lightx2v_xpu.enable_xpu_sdp(pipe, tolerance=tolerance, backend=backend)
        with nullcontext(partial(on_step, stage)) if on_step else progress_bar(stage, leave=False) as show:
            return generate(pipe, replace(settings, steps=steps), show, **options)

    # Under a tolerance the first step is exact, so it takes a second to reach the other kernels.
    run("Warming up, accelerated", True, 2 if tolerance else 1, decode=False)
    # The sides share the VAE, so a few frames warm it for both.
    with replaced(pipe.vae, "decode", partial(_decode_start, pipe.vae.decode)):
        run("Warming up, stock", False, 1, rescue=None)
    stock = run("Stock", False, settings.steps, rescue=rescue)
    return Comparison(stock, run("Accelerated", True, settings.steps, rescue=rescue))


def _decode_start(decode: Callable[..., Any], latents: Tensor, *inputs: Any, **options: Any) -> Any:
    return decode(latents[:, :, :WARM_UP_LATENT_FRAMES] if latents.ndim == 5 else latents, *inputs, **options)
