"""The decoded frames' way to the host: the same values as stock gives, in one copy instead of two."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from diffusers.video_processor import VideoProcessor
from torch import Tensor

from lightx2v_xpu.integration.hooks import Hook, attach, detach

FRAMES_AT_ONCE = 8


class _Frames(Hook):
    """Stock moves the whole video to the host, and there stacks it into a second array of the same size."""

    method = "postprocess_video"

    def around(self, module: Any, inner: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        return self._convert(inner, *args, **kwargs)

    def _convert(self, inner: Callable[..., Any], /, video: Any, output_type: str = "np", **options: Any) -> Any:
        if output_type != "np" or options or not isinstance(video, Tensor) or video.requires_grad:
            return inner(video, output_type, **options)
        out = np.empty(video.permute(0, 2, 3, 4, 1).shape, np.float32)
        for sample, target in zip(video, torch.from_numpy(out), strict=True):
            for piece, place in zip(sample.split(FRAMES_AT_ONCE, 1), target.split(FRAMES_AT_ONCE), strict=True):
                place.copy_(inner(piece[None], "pt")[0].permute(0, 2, 3, 1))
        return out


def enable(pipeline: Any) -> None:
    if type(processor := getattr(pipeline, "video_processor", None)) is VideoProcessor:
        attach(processor, _Frames())  # type: ignore[arg-type]


def disable(pipeline: Any) -> None:
    if processor := getattr(pipeline, "video_processor", None):
        detach(processor, _Frames)
