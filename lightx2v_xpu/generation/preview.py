"""A cheap look at a video while it is being made: each latent's colour, by a linear map fitted to the VAE."""

import logging
import weakref
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor

from lightx2v_xpu import families
from lightx2v_xpu.errors import UserError
from lightx2v_xpu.generation.files import check_writable, scratch_beside
from lightx2v_xpu.generation.schedulers import is_flow

log = logging.getLogger(__name__)

OnPreview = Callable[[np.ndarray], object]
"""Gets the video as the model now expects it: uint8 RGB, [latent frames, latent height, latent width, 3]."""

SWATCH_LATENTS = 16
"""Along each side of the synthetic clip that the map is fitted on."""
RIDGE = 0.03
FILE_FORMATS = {".png": "PNG", ".jpg": "JPEG", ".jpeg": "JPEG"}
FILE_FRAMES = 4

_maps: weakref.WeakKeyDictionary[Any, Tensor] = weakref.WeakKeyDictionary()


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
            _maps[pipe.vae] = _fit(pipe)
        self._map = _maps[pipe.vae]

    def after_step(self, arguments: tuple[Any, ...], options: dict[str, Any], result: Any) -> None:
        """Takes what `scheduler.step` took and returned."""
        config, channels = self._pipe.scheduler.config, len(self._map) - 1
        if is_flow(self._pipe.scheduler):
            velocity, timestep, sample = arguments[:3]
            level = timestep.float().max() / config.num_train_timesteps - (1 if config.get("invert_sigmas") else 0)
            clean = sample[0] - velocity[0] * (-level if "per_token_timesteps" in options else level)
            axis = 0 if clean.ndim == 4 and len(clean) == channels else -1
        else:
            clean, axis = result[1][0], 1
        if clean.shape[axis] == channels and clean.numel():
            weights = self._map.to(clean.device)
            colours = torch.addmm(weights[-1], clean.movedim(axis, -1).reshape(-1, channels).float(), weights[:-1])
            grid = self._grid if clean.ndim == 2 else clean.movedim(axis, -1).shape[-3:-1]
            self._show(colours.nan_to_num_().clamp_(0, 255).round_().byte().view(-1, *grid, 3).cpu().numpy())


def _fit(pipe: Any) -> Tensor:
    """[channels + 1, 3]: weights, then a bias, that take a latent to the mean colour of its pixels."""
    vae, (pixels, frames) = pipe.vae, families.vae_ratio(pipe)
    generator, size = torch.Generator().manual_seed(0), SWATCH_LATENTS * pixels

    def patches(count: int) -> Tensor:
        colours = torch.rand(1, 3, 2, count, count, generator=generator) * 2 - 1
        return F.interpolate(colours, (1 + 2 * frames, size, size), mode="trilinear")

    # Edges that move, at several scales, so that the map learns to ignore what the latents say of shape.
    clip = sum(patches(count).sign() * patches(count).abs() for count in (3, 7)) * 0.8 + patches(size // 4) * 0.2  # type: ignore[attr-defined]
    clip = clip.clamp(-1, 1)
    with torch.no_grad():
        latents = vae.encode(clip.to(pipe._execution_device, vae.dtype)).latent_dist.mode()[0].float().cpu()
    pipe.maybe_free_model_hooks()

    def statistic(name: str, default: float) -> Tensor:
        value = vae.config.get(name) or getattr(vae, name, None)
        return torch.as_tensor(default if value is None else value).float().cpu()

    rows = (latents.flatten(1).T - statistic("latents_mean", 0)) / statistic("latents_std", 1)
    rows = rows * statistic("scaling_factor", 1)
    # A causal VAE gives the first frame a latent frame of its own.
    padded = torch.cat([clip[:, :, :1].expand(-1, -1, frames - 1, -1, -1), clip], 2)
    colours = (F.adaptive_avg_pool3d(padded, latents.shape[1:])[0].flatten(1).T + 1) * 127.5
    centred = rows - rows.mean(0)
    gram = centred.T @ centred
    weights = torch.linalg.solve(gram + RIDGE * gram.diagonal().mean() * torch.eye(len(gram)), centred.T @ colours)
    return torch.cat([weights, (colours.mean(0) - rows.mean(0) @ weights)[None]])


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
            Image.fromarray(np.hstack(frames[chosen])).save(scratch, FILE_FORMATS[path.suffix.lower()], quality=95)
            scratch.replace(path)
        except OSError as error:  # A viewer may have it open, which is no reason to lose the video.
            log.warning("Cannot write the preview %s: %s.", path, error.strerror)
            scratch.unlink(missing_ok=True)

    return write
