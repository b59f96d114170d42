"""Decoding that does not lose a run: retry in tiles, else save the latents for later."""

import json
import logging
from collections.abc import Callable
from contextlib import AbstractContextManager, suppress
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from safetensors.torch import save
from torch import Tensor

from lightx2v_xpu.errors import UserError, is_device_lost, is_out_of_memory
from lightx2v_xpu.generation import records
from lightx2v_xpu.generation.files import SavedElsewhere, keep
from lightx2v_xpu.generation.patching import replaced
from lightx2v_xpu.generation.video import Sound, Video, to_bytes
from lightx2v_xpu.loading import sources
from lightx2v_xpu.loading.models import load_vae
from lightx2v_xpu.placement import cpu_layers, devices, dtypes

log = logging.getLogger(__name__)

LATENTS_FORMAT = "lightx2v-xpu latents 1"


class GuardedDecode:
    """Stands in for `vae.decode`. What reaches it is past each family's own unpacking, so any VAE can resume from it.

    With `sound_follows`, a failure is only noted in `failure`, so that the pipeline goes on to decode the sound.
    """

    def __init__(self, vae: Any, sound_follows: bool = False) -> None:
        self.vae, self.sound_follows = vae, sound_follows
        self.plain: Callable[..., Any] = vae.decode
        self.calls: list[list[Tensor]] = []
        """The tensors of each call, on the host."""
        self.tiled = False
        self.failure: str | None = None

    def installed(self) -> AbstractContextManager[None]:
        return replaced(self.vae, "decode", self)

    def __call__(self, latents: Tensor, *inputs: Any, **options: Any) -> Any:
        # Copied first, since a failure may take the device with it.
        self.calls.append([each.to("cpu", copy=True) for each in (latents, *inputs) if isinstance(each, Tensor)])
        self.tiled = getattr(self.vae, "use_tiling", False)
        result, device_works = self._attempt(latents, *inputs, **options)
        if self.failure and device_works and not getattr(self.vae, "use_tiling", True):
            log.warning("Decoding failed (%s); trying again in tiles.", self.failure)
            self.vae.enable_tiling()
            try:
                result, device_works = self._attempt(latents, *inputs, **options)
            finally:
                self.vae.disable_tiling()
            self.tiled = not self.failure
        if not self.failure:
            return result
        if self.sound_follows and device_works:
            return (torch.zeros(1, 3, 1, 8, 8),)
        raise UserError(f"Decoding failed ({self.failure}).")

    def _attempt(self, latents: Tensor, *inputs: Any, **options: Any) -> tuple[Any, bool]:
        """The result, unless it sets `failure`, and whether the device still works."""
        try:
            result = self.plain(latents, *inputs, **options)
            # Reading these waits for the device, which may report a failure only now.
            if all(extreme.isfinite() for extreme in result[0].aminmax()):
                self.failure = None
                return result, True
            del result
            self.failure = "the frames are NaN"
        except (RuntimeError, MemoryError) as error:
            self.failure = reason(error)
            if is_device_lost(error):
                return None, False
        with suppress(RuntimeError):
            if hasattr(self.vae, "clear_cache"):
                self.vae.clear_cache()
            devices.release_cache(latents.device)
            return None, True
        return None, False

    def holds(self, latent_frames: int) -> bool:
        """Whether one call had a whole video. Some pipelines decode theirs a piece or a few frames at a time."""
        return len(self.calls) == 1 and self.calls[0][0].ndim == 5 and self.calls[0][0].shape[2] >= latent_frames

    def rescue(self, path: Path, record: records.Record, sound: Sound | None) -> str:
        """Save the latents, with any sound, and say what to do with them. Like an mp4, the file has no prompts."""
        tensors = {str(place): each.contiguous() for place, each in enumerate(self.calls[0])}
        header = {"format": LATENTS_FORMAT, "video": records.shareable(record)}
        if sound:
            tensors["sound"], header["sound_rate"] = torch.from_numpy(sound.samples).contiguous(), str(sound.rate)
        data = save(tensors, header)
        try:
            path = keep(path, lambda scratch: scratch.write_bytes(data), records.whole(record))
        except SavedElsewhere as moved:
            path = moved.path
        return (
            f"The latents are in {path}; "
            "decode them with `lightx2v-xpu generate --latents FILE --model MODEL --device cpu`."
        )


def reason(error: BaseException) -> str:
    return "out of memory" if is_out_of_memory(error) else sources.first_line(error)


def decode_latents(
    path: str | Path,
    model: str | Path | None = None,
    device: str | None = None,
    dtype: torch.dtype | None = None,
    *,
    vae: str | Path | None = None,
) -> Video:
    """Finish a run from the latents that it saved. Only the VAE is loaded: that of `model`, or the file `vae`."""
    from diffusers.video_processor import VideoProcessor

    where = devices.pick_device(device)
    with sources.loading(f"the latents in {path}"), safe_open(path, "pt") as file:
        header = file.metadata() or {}
        if header.get("format") != LATENTS_FORMAT:
            raise UserError(f"{path} does not hold latents saved by this version of lightx2v-xpu.")
        inputs = [file.get_tensor(key) for key in sorted(file.keys()) if key.isdigit()]
        sound = Sound(file.get_tensor("sound").numpy(), int(header["sound_rate"])) if "sound_rate" in header else None
        record = {key: value for key, value in json.loads(header["video"]).items() if key != "format"}
    record = records.completed(record, Path(path))

    with sources.loading(f"the VAE of {vae or model}"):
        decoder = load_vae(None if model is None else str(model), vae, dtype or dtypes.DEFAULT_DTYPE)
    if type(decoder).__name__ != record["vae"]:
        raise UserError(f"These latents are from {record['model']}, whose VAE is not that of {vae or model}.")
    decoder.to(where)
    if where.type == "cpu":
        cpu_layers.tune(decoder)
    with torch.no_grad():
        decoded = GuardedDecode(decoder)(*(each.to(where, decoder.dtype) for each in inputs), return_dict=False)[0]
    frames = VideoProcessor().postprocess_video(decoded, "pt")[0]
    return Video(to_bytes(frames[: record["frames"]]), record, sound=sound)
