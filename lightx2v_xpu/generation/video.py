"""A finished video, and saving it as an mp4 that records how it was made."""

import json
from dataclasses import dataclass
from fractions import Fraction
from pathlib import Path
from typing import Any

import numpy as np

from lightx2v_xpu.generation.files import write_whole

METADATA_FORMAT = 1
H264_OPTIONS = {"crf": "16"}


@dataclass(frozen=True)
class Video:
    frames: np.ndarray
    """uint8 RGB, [frames, height, width, 3]."""
    metadata: dict[str, Any]
    """The model, every setting as resolved, and the back end."""
    seconds: float = 0.0
    """From the prompt to the last decoded frame."""
    step_seconds: tuple[float, ...] = ()
    """The first includes encoding the prompt."""


def to_bytes(frames: np.ndarray) -> np.ndarray:
    """Frames from 0 to 1 as uint8, one at a time so that a long video is not copied in floating point."""
    return np.stack([(frame * 255).round().astype(np.uint8) for frame in frames])


def save_video(video: Video, path: str | Path, overwrite: bool = False) -> Path:
    """Write H.264 with the metadata as JSON in the `comment` tag.

    Returns the file written: `path`, with .mp4 added if it ends otherwise, or the next free name if that is taken
    and may not be overwritten.
    """
    path = Path(path if Path(path).suffix.lower() == ".mp4" else f"{path}.mp4")
    return write_whole(path, lambda scratch: _encode(video, scratch), overwrite)


def _encode(video: Video, path: Path) -> None:
    import av
    from av.video.reformatter import ColorRange, Colorspace

    # FFmpeg would read a name such as "take:1/a.mp4" as a protocol, unless it is absolute.
    with av.open(str(path.absolute()), "w", format="mp4", options={"movflags": "+faststart"}) as container:
        container.metadata["comment"] = json.dumps({"format": METADATA_FORMAT, **video.metadata})
        rate = Fraction(video.metadata["fps"]).limit_denominator(1001)
        stream = container.add_stream("libx264", rate=rate, options=H264_OPTIONS)
        codec = stream.codec_context
        codec.height, codec.width = video.frames.shape[1:3]
        codec.pix_fmt = "yuv420p"
        # Untagged, players guess the colour matrix from the size, and guess differently.
        codec.colorspace = codec.color_primaries = codec.color_trc = int(Colorspace.ITU709)
        codec.color_range = ColorRange.MPEG
        for pixels in video.frames:
            frame = av.VideoFrame.from_ndarray(pixels, format="rgb24")
            container.mux(stream.encode(frame.reformat(format="yuv420p", dst_colorspace=Colorspace.ITU709)))
        container.mux(stream.encode())
