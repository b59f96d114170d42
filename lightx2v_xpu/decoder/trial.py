"""A decoder's forms against stock, on a patch of the user's own latents: which are close to fp32, and how fast."""

import math
from collections.abc import Callable, Mapping
from functools import partial

import torch
from torch import Tensor

from lightx2v_xpu.choice import Standings
from lightx2v_xpu.choice.contest import contest
from lightx2v_xpu.choice.operation import Verdict

type Decode = Callable[[Tensor], Tensor]

# The least PSNR against fp32, in dB. The processor's 16 bits are bf16, and a GPU's fp16.
CPU_FLOOR, GPU_FLOOR = 45.0, 55.0
# Frames run from -1 to 1.
RANGE = 2.0
LATENT_FRAMES = 3
# Stock's decode of a patch with this side, in pixels, takes a fifth of an 8 GB card. A larger card needs a larger
# patch, or only its launches would be timed.
GPU_SIDE, GPU_MEMORY = 256, 8 * 2**30
# On a processor: about a second, as pixels times weights for each thread, in a patch of at most this side.
CPU_WORK, CPU_SIDE = 1e11, 128
LEAST_LATENT_SIDE = 4


def patch(latents: Tensor, compression: int, weights: int) -> Tensor:
    """The same size for every video, since the choice is kept for them all: a small one is repeated."""
    if latents.is_cpu:
        pixels = min(math.sqrt(CPU_WORK * torch.get_num_threads() / weights), CPU_SIDE)
    else:
        memory = torch.get_device_module(latents.device).get_device_properties(latents.device).total_memory
        pixels = GPU_SIDE * math.sqrt(memory / GPU_MEMORY)
    side = max(round(pixels / compression / LEAST_LATENT_SIDE), 1) * LEAST_LATENT_SIDE
    for axis, size in enumerate((LATENT_FRAMES, side, side), start=2):
        latents = latents.index_select(axis, torch.arange(size, device=latents.device) % latents.shape[axis])
    return latents


def race(decodes: Mapping[str, Decode], in_fp32: Decode, latents: Tensor) -> Standings:
    """A form may be as far from fp32 as the floor allows, plus twice as far as a 16-bit stock decoder is."""
    device, overflowed = latents.device, []

    def seeded(decode: Decode) -> Tensor:
        """Some decoders add noise. Each gets the same, and the user's stream is left where it was."""
        with torch.random.fork_rng([] if latents.is_cpu else [device], device_type=device.type):
            torch.default_generator.manual_seed(0)
            if not latents.is_cpu:
                torch.get_device_module(device).default_generators[device.index].manual_seed(0)
            return decode(latents)

    def spot(frames: Tensor) -> Tensor:
        overflowed.append(not finite(frames))
        return frames

    try:
        exact = seeded(in_fp32).cpu()
    except Exception as error:  # Some VAEs take only certain sizes.
        return Standings({}, dict.fromkeys(decodes, Verdict.of(error)), representative=False)
    allowed = RANGE * 10 ** (-(CPU_FLOOR if latents.is_cpu else GPU_FLOOR) / 20)
    slack = allowed / max(float(exact.square().mean().sqrt()), allowed)
    seconds, faults, representative = contest(
        {name: partial(seeded, decode) for name, decode in decodes.items()}, device, exact, spot, slack
    )
    if any(overflowed):  # This video is to blame, so the next process tries again.
        faults = {name: verdict._replace(lasting=False) for name, verdict in faults.items()}
    return Standings(seconds if representative else {}, faults, representative)


def finite(x: Tensor) -> bool:
    return bool(torch.stack(x.aminmax()).isfinite().all())
