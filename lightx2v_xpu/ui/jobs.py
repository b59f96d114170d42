"""Runs the page's requests on the one pipeline, one at a time, and lets each visitor cancel their own."""

import tempfile
import threading
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import lightx2v_xpu
from lightx2v_xpu.errors import UserError
from lightx2v_xpu.generation import Comparison, Settings, Video, compare, generate, save_video


class Cancelled(Exception):
    pass


class Finished(NamedTuple):
    video: Video
    file: Path
    report: str
    comparison: Comparison | None = None
    stock_file: Path | None = None


class Jobs:
    def __init__(self, pipe: Any, backend: str | None) -> None:
        self._pipe, self._backend = pipe, backend
        # Gradio frees a cancelled job's place in the queue at once, while its step is still running.
        self._turn = threading.Lock()
        self._stops: dict[threading.Event, str | None] = {}
        self._folder = tempfile.TemporaryDirectory(prefix="lightx2v-xpu-")

    def run(
        self,
        visitor: str | None,
        settings: Settings,
        tolerance: float,
        with_stock: bool,
        show: Callable[[str, int, int], object],
    ) -> Finished:
        """Raises `Cancelled` after the step during which `cancel(visitor)` is called."""
        if not 0 <= tolerance < 1:
            raise UserError(f"The tolerance must be at least 0 and below 1; got {tolerance}.")
        stop = threading.Event()

        def on_step(stage: str, done: int, total: int) -> None:
            if stop.is_set():
                raise Cancelled
            show(stage, done, total)

        self._stops[stop] = visitor
        try:
            with self._turn:
                if with_stock:
                    both = compare(self._pipe, settings, tolerance=tolerance, backend=self._backend, on_step=on_step)
                    return self._finish(both.accelerated)._replace(
                        comparison=both, stock_file=self._save(both.stock, "stock")
                    )
                self._pipe.enable_xpu_sdp(tolerance=tolerance, backend=self._backend)
                return self._finish(generate(self._pipe, settings, partial(on_step, "Generating")))
        finally:
            del self._stops[stop]

    def cancel(self, visitor: str | None) -> None:
        for stop, owner in list(self._stops.items()):
            if owner == visitor:
                stop.set()

    def _finish(self, video: Video) -> Finished:
        return Finished(video, self._save(video, "video"), str(lightx2v_xpu.report(self._pipe)))

    def _save(self, video: Video, name: str) -> Path:
        return save_video(video, Path(self._folder.name, f"{name}-seed{video.metadata['seed']}.mp4"))
