"""A cheap look at a video while it is being made: each latent's colour, by a map fitted to the VAE."""

import logging
import weakref
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image
from safetensors.torch import load_file
from torch import Tensor

from lightx2v_xpu import assets, families
from lightx2v_xpu.errors import UserError
from lightx2v_xpu.generation.files import check_writable, scratch_beside
from lightx2v_xpu.generation.schedulers import is_flow
from lightx2v_xpu.generation.video import to_bytes

log = logging.getLogger(__name__)

OnPreview = Callable[[np.ndarray], object]
"""Gets the video as the model now expects it: uint8 RGB, [latent frames, latent height, latent width, 3]."""

SWATCH_LATENTS = 16
"""Along each side of the synthetic clip that the map is fitted on."""
RIDGE = 0.003
FILE_FORMATS = {".png": "PNG", ".jpg": "JPEG", ".jpeg": "JPEG"}
FILE_FRAMES = 4

_maps: weakref.WeakKeyDictionary[Any, list[Tensor]] = weakref.WeakKeyDictionary()


def can_preview(pipe: Any) -> bool:
    """Whether the scheduler's steps show what the model expects of the whole video."""
    name = type(pipe).__name__
    return name.startswith("CogVideoX") or (is_flow(pipe.scheduler) and "DiffusionForcing" not in name)


class Previewer:
    def __init__(self, pipe: Any, size: tuple[int, int, int], show: OnPreview) -> None:
        if not can_preview(pipe):
            raise UserError(f"This model ({type(pipe).__name__}) has no preview.")
        self._pipe, self._show = pipe, show
        self._grid = [side // families.vae_ratio(pipe).side for side in size[1:]]
        if pipe.vae not in _maps:
            own = sorted(load_file(assets.PREVIEW).items()) if families.is_bundled(pipe) else ()
            _maps[pipe.vae] = [each.float() for _, each in own] or _fit(pipe)
        self._layers = _maps[pipe.vae]

    def after_step(self, arguments: tuple[Any, ...], options: dict[str, Any], result: Any) -> None:
        """Takes what `scheduler.step` took and returned."""
        config, channels = self._pipe.scheduler.config, self._layers[0].shape[1]
        if is_flow(self._pipe.scheduler):
            velocity, timestep, sample = arguments[:3]
            level = timestep.float().max() / config.num_train_timesteps - (1 if config.get("invert_sigmas") else 0)
            clean = sample[0] - velocity[0] * (-level if "per_token_timesteps" in options else level)
            if clean.ndim == 2:  # LTX's tokens
                clean = clean.reshape(-1, *self._grid, clean.shape[-1]).movedim(-1, 0)
            clean = clean.movedim(0 if len(clean) == channels else -1, 1)
        else:
            clean = result[1][0]
        if clean.shape[1] == channels and len(clean):
            colours = colours_of(clean.float(), [each.to(clean.device) for each in self._layers])
            self._show(to_bytes((colours.nan_to_num().clamp(-1, 1) + 1) / 2))


def colours_of(latents: Tensor, layers: Sequence[Tensor]) -> Tensor:
    """[frames, channels, height, width] as RGB from -1 to 1. `layers` has each convolution's weight, then its bias."""
    x = F.pad(latents, [layers[0].shape[-1] // 2] * 4, mode="replicate")
    for number, (weight, bias) in enumerate(zip(layers[::2], layers[1::2], strict=True)):
        x = F.conv2d(x.relu() if number else x, weight, bias)
    return x


@torch.no_grad()
def encode(vae: Any, clip: Tensor, frames_in_latent: int) -> tuple[Tensor, Tensor]:
    """A clip's latents as the transformer sees them, and the mean colour of each. Both have frames first."""

    def statistic(name: str, default: float) -> Tensor:
        value = vae.config.get(name) or getattr(vae, name, None)
        return torch.as_tensor(default if value is None else value).float().cpu().reshape(-1, 1, 1)

    latents = vae.encode(clip.to(vae.dtype)).latent_dist.mode()[0].float().cpu().movedim(0, 1)
    latents = (latents - statistic("latents_mean", 0)) / statistic("latents_std", 1) * statistic("scaling_factor", 1)
    # A causal VAE gives the first frame a latent frame of its own.
    padded = F.pad(clip.cpu(), (0, 0, 0, 0, frames_in_latent - 1, 0), mode="replicate")
    return latents, F.adaptive_avg_pool3d(padded, latents[:, 0].shape)[0].movedim(0, 1)


def _fit(pipe: Any) -> list[Tensor]:
    """A linear map from a latent to its colour, by ridge regression on a synthetic clip."""
    pixels, frames = families.vae_ratio(pipe)
    generator, size = torch.Generator().manual_seed(0), SWATCH_LATENTS * pixels

    def octave(cells: int) -> Tensor:
        noise = torch.randn(1, 4, 2, cells, cells, generator=generator)
        colours = noise[:, :1] + noise[:, 1:] * (0.6 if cells < SWATCH_LATENTS else 0.15)
        return F.interpolate(colours, (1 + 2 * frames, size, size), mode="trilinear") / cells**0.5

    # As in photographs, finer detail is fainter, and is more of brightness than of colour.
    clip = torch.stack([octave(2**power) for power in range(1, 7)]).sum(0)
    clip = (0.6 * clip / clip.std()).tanh()
    latents, colours = (
        each.movedim(1, -1).flatten(0, -2) for each in encode(pipe.vae, clip.to(pipe._execution_device), frames)
    )
    pipe.maybe_free_model_hooks()
    centred = latents - latents.mean(0)
    gram = centred.T @ centred
    weights = torch.linalg.solve(gram + RIDGE * gram.diagonal().mean() * torch.eye(len(gram)), centred.T @ colours)
    return [weights.T[..., None, None].contiguous(), colours.mean(0) - latents.mean(0) @ weights]


def preview_file(path: Path, overwrite: bool) -> OnPreview:
    """Checks `path` now, and then keeps a few frames of the latest preview in it, side by side."""
    if path.suffix.lower() not in FILE_FORMATS:
        raise UserError(f"The preview must be a file whose name ends in .png or .jpg; got {path}.")
    check_writable(path, overwrite)

    def write(frames: np.ndarray) -> None:
        chosen = np.linspace(0, len(frames) - 1, min(FILE_FRAMES, len(frames))).round().astype(int)
        scratch = scratch_beside(path)
        try:
            scratch.touch(path.stat().st_mode & 0o666 | 0o600 if path.exists() else 0o666)
            Image.fromarray(np.hstack(list(frames[chosen]))).save(
                scratch, FILE_FORMATS[path.suffix.lower()], quality=95
            )
            scratch.replace(path)
        except OSError as error:  # A viewer may have it open, which is no reason to lose the video.
            log.warning("Cannot write the preview %s: %s.", path, error.strerror)
            scratch.unlink(missing_ok=True)

    return write
