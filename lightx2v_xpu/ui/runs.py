"""The server's queue. One thread makes the videos in turn, whatever becomes of the tabs that asked for them."""

import logging
import math
import secrets
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from functools import partial
from typing import Any, Literal

import numpy as np

import lightx2v_xpu
from lightx2v_xpu.errors import UserError, explain
from lightx2v_xpu.generation import Cancelled, Settings, can_preview, compare, generate, resolve
from lightx2v_xpu.ui.gallery import Gallery, private_files
from lightx2v_xpu.ui.progress import Progress

log = logging.getLogger(__name__)

MAX_WAITING = 16


@dataclass(eq=False)
class Run:
    given: Settings
    settings: Settings
    """With the defaults filled in."""
    acceleration: dict[str, Any]
    with_stock: bool
    id: str = field(default_factory=secrets.token_urlsafe)
    """Not to be guessed, since it is all that a request to cancel needs."""
    state: Literal["waiting", "running", "cancelled", "failed"] = "waiting"
    stop: threading.Event = field(default_factory=threading.Event)
    progress: Progress = field(default_factory=Progress)
    preview: np.ndarray | None = None
    previews: int = 0
    problem: str = ""

    @property
    def active(self) -> bool:
        return self.state in ("waiting", "running")

    def on_step(self, stage: str, done: int, total: int) -> None:
        self.progress = self.progress.advance(stage, done, total)

    def on_preview(self, frames: np.ndarray) -> None:
        self.preview = frames
        self.previews += 1


class Runs:
    def __init__(self, pipe: Any, gallery: Gallery) -> None:
        self.listed: tuple[Run, ...] = ()
        """Those to come and under way, and those that have ended badly since the last request."""
        self.newest: str | None = None
        """The gallery's name for the last video made."""
        self.previewed = can_preview(pipe)
        self._pipe, self._gallery = pipe, gallery
        self._decode_rate: float | None = None  # seconds for each pixel
        self._lock = threading.Lock()
        self._worker = ThreadPoolExecutor(1, "lightx2v-xpu")

    def submit(self, settings: Settings, acceleration: dict[str, Any], with_stock: bool) -> Run:
        """Bad settings are refused now, not when their turn comes."""
        run = Run(settings, resolve(self._pipe, settings), acceleration, with_stock)
        with self._lock:
            if sum(each.state == "waiting" for each in self.listed) >= MAX_WAITING:
                raise UserError(f"{MAX_WAITING} videos are waiting already. Let one start, or cancel one.")
            self.listed = (*(each for each in self.listed if each.active), run)
            self._worker.submit(self._take_turn, run)
        return run

    def find(self, run_id: str) -> Run | None:
        return next((run for run in self.listed if run.id == run_id), None)

    def cancel(self, run_id: str) -> None:
        """A run that has ended stays as it is."""
        with self._lock:
            if run := self.find(run_id):
                run.stop.set()
                if run.state == "waiting":
                    run.state = "cancelled"

    def close(self) -> None:
        for run in self.listed:
            self.cancel(run.id)
        self._worker.shutdown(wait=False)

    def time_left(self, run: Run) -> str:
        # A comparison's decodes are of three kinds, and only one is like the last.
        rate = None if run.with_stock else self._decode_rate
        return run.progress.time_left(rate and rate * math.prod(run.settings.size))

    def _take_turn(self, run: Run) -> None:
        with self._lock:
            if not run.active:
                return
            run.state = "running"
        try:
            with private_files():
                self.newest = self._make(run)
        except Cancelled:
            run.state = "cancelled"
        except Exception as error:
            if not (line := explain(error)):
                log.exception("The video failed")
            run.problem = line or f"{type(error).__name__}. The terminal has the details."
            run.state = "failed"
        else:
            with self._lock:
                self.listed = tuple(each for each in self.listed if each is not run)

    def _make(self, run: Run) -> str:
        pipe, both = self._pipe, None
        on_preview = run.on_preview if self.previewed else None
        options: dict[str, Any] = {"rescue": self._gallery.rescue, "on_preview": on_preview, "stop": run.stop}
        if run.with_stock:
            both = compare(pipe, run.given, **run.acceleration, on_step=run.on_step, **options)
            video = both.accelerated
        else:
            lightx2v_xpu.enable_xpu_acceleration(pipe, **run.acceleration)
            video = generate(pipe, run.given, partial(run.on_step, ""), **options)
        self._decode_rate = video.stages["decode"] / math.prod(run.settings.size)
        return self._gallery.add(video, run.given, str(lightx2v_xpu.report(pipe)), both)
