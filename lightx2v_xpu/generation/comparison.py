"""The same video made by the stock pipeline and by the accelerated one, timed fairly."""

import math
import threading
from collections.abc import Callable
from contextlib import nullcontext, suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

import lightx2v_xpu
from lightx2v_xpu import families, presets
from lightx2v_xpu.generation.patching import replaced
from lightx2v_xpu.generation.preview import OnPreview
from lightx2v_xpu.generation.progress import progress_bar
from lightx2v_xpu.generation.prompts import forget_prompts
from lightx2v_xpu.generation.run import generate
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
    preset: str = "exact",
    on_step: Callable[[str, int, int], object] | None = None,
    rescue: str | Path | None = "latents.safetensors",
    on_preview: OnPreview | None = None,
    stop: threading.Event | None = None,
    **keywords: Any,
) -> Comparison:
    """Generate `settings` both ways, and leave `pipe` accelerated. `on_step` gets (stage, done, total).

    `preset` and the other keywords are `enable_xpu_acceleration`'s. Each side first runs untimed at the same size,
    so that neither pays for compilation, the choice of kernels or first allocations. Both encode the prompt.
    """
    from lightx2v_xpu.integration import fusion

    tolerance, resolved = presets.resolve(preset, **keywords).tolerance, resolve(pipe, settings)

    def run(stage: str, asked: Settings, **options: Any) -> Video:
        with nullcontext(partial(on_step, stage)) if on_step else progress_bar(stage, leave=False) as show:
            return generate(pipe, asked, show, stop=stop, on_preview=on_preview, **options)

    def timed(stage: str, switch: Callable[[Any], None], steps: int) -> Video:
        switch(pipe)
        short = resolved
        if resolved.steps and resolved.steps > steps:
            sigmas = resolved.sigmas and (resolved.sigmas[0], resolved.sigmas[-1])[:steps]
            short = replace(resolved, steps=steps, sigmas=sigmas)
            fusion.expect(pipe, math.ceil(resolved.steps / steps))  # It compiles if the whole video will.
        with replaced(pipe.vae, "decode", partial(_decode_start, pipe.vae.decode)), suppress(_WarmedUp):
            run(f"Warming up, {stage.lower()}", short, rescue=None)
        switch(pipe)  # which clears the report
        forget_prompts(pipe)
        return run(stage, settings, rescue=rescue)

    # Each expert needs a step. Under a tolerance the first is exact, so it takes a second to reach the other kernels.
    steps = len(families.denoisers(pipe))
    stock = timed("Stock", lightx2v_xpu.disable_xpu_acceleration, steps)
    accelerate = partial(lightx2v_xpu.enable_xpu_acceleration, preset=preset, **keywords)
    return Comparison(stock, timed("Accelerated", accelerate, 2 if tolerance else steps))


class _WarmedUp(BaseException):
    pass


def _decode_start(decode: Callable[..., Any], latents: Tensor, *inputs: Any, **options: Any) -> None:
    decode(latents[:, :, :WARM_UP_LATENT_FRAMES] if latents.ndim == 5 else latents, *inputs, **options)
    raise _WarmedUp
