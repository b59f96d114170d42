"""Decoding that does not lose a run: retry in tiles, else save the latents for later."""

import json
import logging
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from safetensors.torch import save
from torch import Tensor

from lightx2v_xpu.errors import UserError, is_out_of_memory
from lightx2v_xpu.generation.files import write_whole
from lightx2v_xpu.generation.video import Video, to_bytes
from lightx2v_xpu.loading import sources
from lightx2v_xpu.loading.models import outline
from lightx2v_xpu.placement import cpu_layers, devices, dtypes

log = logging.getLogger(__name__)

LATENTS_FORMAT = "lightx2v-xpu latents 1"


@contextmanager
def replaced(owner: Any, name: str, method: Any) -> Iterator[None]:
    """Shadow a method of one object for a while."""
    before = vars(owner).get(name)
    setattr(owner, name, method)
    try:
        yield
    finally:
        delattr(owner, name) if before is None else setattr(owner, name, before)


@contextmanager
def guarded_decode(vae: Any, rescue: Path | None, metadata: dict[str, Any]) -> Iterator[None]:
    """Guard `vae.decode`. What reaches it is past each family's own unpacking, so any VAE can resume from it."""
    plain = vae.decode

    def attempt(*inputs: Any, **options: Any) -> tuple[Any, str | None]:
        try:
            result = plain(*inputs, **options)
        except (RuntimeError, MemoryError) as error:
            return None, "out of memory" if is_out_of_memory(error) else sources.first_line(error)
        return result, None if all(extreme.isfinite() for extreme in result[0].aminmax()) else "the frames are NaN"

    def decode(latents: Tensor, *inputs: Any, **options: Any) -> Any:
        result, failure = attempt(latents, *inputs, **options)
        if failure and not getattr(vae, "use_tiling", True):
            log.warning("Decoding failed (%s); trying again in tiles.", failure)
            del result
            _drop_caches(vae, latents.device)
            vae.enable_tiling()
            try:
                result, failure = attempt(latents, *inputs, **options)
            finally:
                vae.disable_tiling()
        if not failure:
            return result
        _drop_caches(vae, latents.device)
        if rescue is None or latents.ndim != 5:  # An image VAE is handed only a few of the frames.
            raise UserError(f"Decoding failed ({failure}).")
        saved = _save_latents([latents, *inputs], rescue, metadata)
        raise UserError(
            f"Decoding failed ({failure}). The latents are in {saved}; "
            "decode them with `lightx2v-xpu generate --latents FILE --model MODEL --device cpu`."
        )

    with replaced(vae, "decode", decode):
        yield


def _drop_caches(vae: Any, device: torch.device) -> None:
    if hasattr(vae, "clear_cache"):
        vae.clear_cache()
    devices.release_cache(device)


def _save_latents(inputs: list[Any], path: Path, metadata: dict[str, Any]) -> Path:
    tensors = {str(place): each.cpu().contiguous() for place, each in enumerate(inputs) if isinstance(each, Tensor)}
    data = save(tensors, {"format": LATENTS_FORMAT, "video": json.dumps(metadata)})
    return write_whole(path, lambda scratch: scratch.write_bytes(data))


def decode_latents(
    path: str | Path, model: str | Path, device: str | None = None, dtype: torch.dtype | None = None
) -> Video:
    """Finish a run from the latents that it saved. Only the VAE of `model` is loaded."""
    from diffusers.video_processor import VideoProcessor

    where = devices.pick_device(device)
    with sources.loading(f"the latents in {path}"), safe_open(path, "pt") as file:
        header = file.metadata() or {}
        if header.get("format") != LATENTS_FORMAT:
            raise UserError(f"{path} does not hold latents saved by this version of lightx2v-xpu.")
        inputs, metadata = [file.get_tensor(key) for key in sorted(file.keys())], json.loads(header["video"])

    vae = outline(str(model)).vae
    if type(vae).__name__ != metadata["vae"]:
        raise UserError(f"These latents are from {metadata['model']}, whose VAE is not that of {model}.")
    with sources.loading(f"the VAE of {model}"):
        dtype = dtypes.dtype_for(vae, dtype or dtypes.DEFAULT_DTYPE)
        vae = type(vae).from_pretrained(model, subfolder="vae", dtype=dtype).to(where)
    if where.type == "cpu":
        cpu_layers.tune(vae)
    with torch.no_grad(), guarded_decode(vae, None, metadata):
        decoded = vae.decode(*(each.to(where, dtype) for each in inputs), return_dict=False)[0]
    return Video(to_bytes(VideoProcessor().postprocess_video(decoded, "np")[0]), metadata)
