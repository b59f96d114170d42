"""Whole videos against stock. The bundled model shows whether they are right, and Wan at its real size how fast."""

import math
from collections.abc import Callable
from functools import cache, partial
from typing import Any

import torch

from lightx2v_xpu.bench.video_cases import CASES, STOCK
from lightx2v_xpu.doctor.findings import VideoFindings
from lightx2v_xpu.placement.devices import release_cache

CPU_FRAMES = 17
"""A GPU makes the model's whole clip, which is long enough for a tolerance to act."""
LEAST_PSNR = 30
"""Rounding leaves about 50 dB, and no preset's approximations come near this."""
REAL_SIZE = {"xpu": CASES["medium"][0], "cuda": CASES["medium"][0]}
"""A processor would take an hour."""


def makers(device: torch.device) -> dict[str, Callable[[VideoFindings], None]]:
    """By the video's name, what fills in its findings for one preset."""
    found: dict[str, Any] = {"a video from the small bundled model": partial(_bundled, device)}
    if case := REAL_SIZE.get(device.type):
        name = f"a 4-step video from {case.name} with random weights, projected from {case.blocks} blocks"
        found[name] = partial(_real_size, cache(partial(_measure, device)))
    return found


def _bundled(device: torch.device, found: VideoFindings) -> None:
    from lightx2v_xpu import assets, generation, report

    settings = generation.Settings(assets.PROMPT, frames=CPU_FRAMES if device.type == "cpu" else None, seed=0)
    pipe = generation.load_pipeline(assets.MODEL, device, settings=settings)
    both = generation.compare(pipe, settings, preset=found.preset, rescue=None)
    found.stock_seconds, found.seconds = both.stock.seconds, both.accelerated.seconds
    found.same_frames = math.isinf(both.psnr)
    found.psnr = None if found.same_frames else both.psnr
    found.served = [both.accelerated.metadata["placement"], *str(report(pipe)).splitlines()]
    if both.psnr < LEAST_PSNR:
        found.error = f"its frames differ from stock's, with a PSNR of {both.psnr:.1f} dB"


def _real_size(measure: Callable[[str], Any], found: VideoFindings) -> None:
    found.stock_seconds, row = measure(STOCK).total, measure(found.preset)
    found.seconds, found.served = row.total, [f"{part}: {summary}" for part, summary in row.served.items()]


def _measure(device: torch.device, variant: str) -> Any:
    from lightx2v_xpu.bench import video

    release_cache(device)
    return video.in_new_process(REAL_SIZE[device.type], variant, video.Setup(device, rounds=1))[0]
