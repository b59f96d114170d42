"""How far a run has come, what it looks like so far, and how long it has left."""

import io
from time import monotonic
from typing import NamedTuple

import numpy as np
from PIL import Image

from lightx2v_xpu.generation import Settings


class Progress(NamedTuple):
    """Replaced whole after each step, so that other threads read one moment."""

    stage: str = ""
    """Which of a comparison's videos is under way."""
    total: int = 0
    marks: tuple[float, ...] = ()
    """When the stage began, and when each step ended."""

    @property
    def done(self) -> int:
        return max(len(self.marks) - 1, 0)

    @property
    def label(self) -> str:
        doing = "starting"
        if self.total:
            doing = f"step {self.done + 1} of {self.total}" if self.done < self.total else "decoding"
        return f"{self.stage}: {doing}" if self.stage else doing.capitalize()

    def advance(self, stage: str, done: int, total: int) -> "Progress":
        return Progress(stage, total, (*self.marks[:done], monotonic()))

    def time_left(self, decode: float | None) -> str:
        """`decode` is the seconds that decoding should take, if an earlier video has shown that."""
        if not self.done:
            return ""
        steady = self.marks[1:] if self.done > 1 else self.marks  # The first step also reads the prompt.
        step = (steady[-1] - steady[0]) / (len(steady) - 1)
        seconds = step * (self.total - self.done) + (decode or 0) - (monotonic() - self.marks[-1])
        if seconds < 1:
            return ""
        left = f"{seconds:.0f} s" if seconds < 100 else f"{seconds / 60:.0f} min"
        scope = " in this pass" if self.stage else ""
        return f"about {left} left{scope}{', then the decode' if decode is None else ''}"


def animate(frames: np.ndarray, settings: Settings) -> bytes:
    """A preview's few frames as a WebP that lasts as long as the video will."""
    first, *rest = map(Image.fromarray, frames)
    milliseconds = round(1000 * settings.size[0] / (settings.fps or 1) / len(frames))
    first.save(file := io.BytesIO(), "WEBP", save_all=True, append_images=rest, duration=milliseconds, quality=90)
    return file.getvalue()
