"""A finished video, and saving it as an mp4 with its record."""

from dataclasses import dataclass, field
from fractions import Fraction
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from lightx2v_xpu.generation import records
from lightx2v_xpu.generation.files import keep

# x264's output varies from run to run with mbtree, and from machine to machine with the number of threads.
H264_OPTIONS = {"crf": "16", "x264-params": "mbtree=0:threads=8:sliced-threads=0"}
AAC_BITS_PER_SECOND = 96_000
"""For each channel."""
FRAMES_AT_ONCE = 8


class Sound(NamedTuple):
    samples: np.ndarray
    """float32 from -1 to 1, [channels, samples]."""
    rate: int


@dataclass(frozen=True)
class Video:
    frames: np.ndarray
    """uint8 RGB, [frames, height, width, 3]."""
    metadata: dict[str, Any]
    """The record: the model, every setting as resolved, and every choice that changes the pixels."""
    seconds: float = 0.0
    """From the prompt to the last decoded frame."""
    step_seconds: tuple[float, ...] = ()
    """The first includes encoding the prompt."""
    stages: dict[str, float] = field(default_factory=dict)
    """`seconds`, split into "prompt" (with any image's encoding), "steps" and "decode"."""
    sound: Sound | None = None

    @property
    def notes(self) -> tuple[str, ...]:
        """What the user should know about it, such as where its prompt was cut."""
        return tuple(self.metadata.get("notes", ()))


def to_bytes(frames: Tensor) -> np.ndarray:
    """[frames, 3, height, width] from 0 to 1 as a `Video`'s frames. Rounded on their device, a few at a time."""
    pixels = torch.empty(frames.permute(0, 2, 3, 1).shape, dtype=torch.uint8, device="cpu")
    for source, target in zip(frames.split(FRAMES_AT_ONCE), pixels.split(FRAMES_AT_ONCE), strict=True):
        target.copy_((source.float() * 255).round_().byte().permute(0, 2, 3, 1))
    return pixels.numpy()


def save_video(video: Video, path: str | Path, overwrite: bool = False, embed_prompt: bool = False) -> Path:
    """Write H.264, with any sound, and the whole record as NAME.json beside it.

    The mp4's `comment` tag holds the record's settings, and its prompts only under `embed_prompt`.

    Returns the file written: `path`, with .mp4 added if it ends otherwise, or the next free name if that is taken
    and may not be overwritten. If it cannot be written there, it is saved elsewhere, and `SavedElsewhere` says where.
    """
    path = Path(path if Path(path).suffix.lower() == ".mp4" else f"{path}.mp4")
    comment = records.shareable(video.metadata, embed_prompt)
    record = records.whole(video.metadata | ({"seconds": video.stages} if video.stages else {}))
    return keep(path, lambda scratch: _encode(video, comment, scratch), record, overwrite)


def _encode(video: Video, comment: str, path: Path) -> None:
    import av
    from av.video.reformatter import ColorRange, Colorspace

    # FFmpeg would read a name such as "take:1/a.mp4" as a protocol, unless it is absolute.
    with av.open(str(path.absolute()), "w", format="mp4", options={"movflags": "+faststart"}) as container:
        container.metadata["comment"] = comment
        rate = Fraction(video.metadata["fps"]).limit_denominator(1001)
        stream = container.add_stream("libx264", rate=rate, options=H264_OPTIONS)
        codec = stream.codec_context
        codec.height, codec.width = video.frames.shape[1:3]
        codec.pix_fmt = "yuv420p"
        # Untagged, players guess the colour matrix from the size, and guess differently.
        codec.colorspace = codec.color_primaries = codec.color_trc = int(Colorspace.ITU709)
        codec.color_range = ColorRange.MPEG
        if video.sound:
            _encode_sound(video.sound, container)
        for pixels in video.frames:
            frame = av.VideoFrame.from_ndarray(pixels, format="rgb24")
            container.mux(stream.encode(frame.reformat(format="yuv420p", dst_colorspace=Colorspace.ITU709)))
        container.mux(stream.encode())


def _encode_sound(sound: Sound, container: Any) -> None:
    import av

    layout = f"{len(sound.samples)}c"
    stream = container.add_stream("aac", rate=sound.rate, layout=layout)
    stream.bit_rate = AAC_BITS_PER_SECOND * len(sound.samples)
    samples = np.ascontiguousarray(np.nan_to_num(sound.samples).clip(-1, 1), np.float32)
    frame = av.AudioFrame.from_ndarray(samples, format="fltp", layout=layout)
    frame.sample_rate, frame.pts = sound.rate, 0
    container.mux([*stream.encode(frame), *stream.encode()])
