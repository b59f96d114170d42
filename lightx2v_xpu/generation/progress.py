"""Following one pipeline call: its stages' times, each step's latents, and a request to stop."""

import inspect
import itertools
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from tqdm.auto import tqdm

from lightx2v_xpu import families
from lightx2v_xpu.errors import UserError
from lightx2v_xpu.generation.patching import overridden, replaced
from lightx2v_xpu.generation.preview import Previewer

OnStep = Callable[[int, int], object]
"""Called with (steps done, steps in all), first with 0. It may raise to stop the run."""


class Cancelled(BaseException):
    """Like KeyboardInterrupt it is no Exception, so that nothing takes it for a kernel's failure."""


@contextmanager
def progress_bar(label: str, leave: bool = True) -> Iterator[OnStep]:
    with tqdm(desc=label, unit="step", leave=leave) as bar:

        def show(done: int, total: int) -> None:
            bar.total = total
            bar.update(done - bar.n) if done else bar.reset(total)

        yield show


@dataclass
class Progress:
    pipe: Any
    steps: int
    on_step: OnStep
    before_step: Callable[[int], None]
    generator: torch.Generator
    previewer: Previewer | None = None
    stop: threading.Event | None = None
    marks: list[float] = field(default_factory=list)
    """The clock at the start, and after each step."""
    loop_start: float | None = None

    @contextmanager
    def following(self) -> Iterator[dict[str, Any]]:
        """Yields arguments for the pipeline's call. This takes the place of the pipeline's own bar."""
        pipe = self.pipe
        self._check_stop()
        self.on_step(0, self.steps)
        self.marks = [time.perf_counter()]
        with ExitStack() as stack:
            stack.enter_context(replaced(pipe, "progress_bar", self._enter_loop))
            stack.enter_context(overridden(pipe.scheduler, "step", self._scheduler_step))
            if self.stop:
                stack.enter_context(pipe.vae.decoder.register_forward_pre_hook(self._check_stop))
            yield {"callback_on_step_end": self._callback} if self._has_callback else {}

    def times(self) -> dict[str, Any]:
        """`Video`'s fields, for a call that ends now."""
        start, end = self.marks[0], time.perf_counter()
        loop = self.loop_start or start
        return {
            "seconds": end - start,
            "step_seconds": tuple(b - a for a, b in itertools.pairwise(self.marks)),
            "stages": {"prompt": loop - start, "steps": self.marks[-1] - loop, "decode": end - self.marks[-1]},
        }

    @property
    def _has_callback(self) -> bool:
        return "callback_on_step_end" in families.parameters(self.pipe)

    def _check_stop(self, *_: Any) -> None:
        if self.stop and self.stop.is_set():
            raise Cancelled

    def _enter_loop(self, iterable: Any = None, total: int | None = None) -> Any:
        """Every pipeline opens its bar between encoding its inputs and its first step."""
        if self.loop_start is None:
            device = self.pipe._execution_device
            torch.get_device_module(device).synchronize(device)
            self.loop_start = time.perf_counter()
            self._check_stop()
            self.before_step(0)
        return tqdm(iterable, total=total, disable=True)

    def _scheduler_step(self, plain: Any, *arguments: Any, **options: Any) -> Any:
        if "generator" in inspect.signature(plain).parameters:  # Or its noise would not follow the seed.
            options.setdefault("generator", self.generator)
        result = plain(*arguments, **options)
        if plain.__self__ is self.pipe.scheduler:  # and not a copy, as for the sound
            if self.previewer:
                self.previewer.after_step(arguments, options, result)
            if not self._has_callback:
                self._stepped(result[0])
        return result

    def _callback(self, _pipe: Any, _step: int, _timestep: Any, tensors: dict[str, Any]) -> dict[str, Any]:
        self._stepped(tensors["latents"])
        return tensors

    def _stepped(self, latents: Tensor) -> None:
        done = len(self.marks)
        total = max(done, getattr(self.pipe, "_num_timesteps", None) or self.steps)
        if not latents.isfinite().all():
            remedy = " or --dtype bfloat16" if families.dtype_name(self.pipe) == "float16" else ""
            raise UserError(
                f"The latents became NaN or infinite at step {done} of {total}, so the video would be black. "
                f"Try lower guidance, lower LoRA weights{remedy} or --backend torch."
            )
        self.marks.append(time.perf_counter())
        self._check_stop()
        self.on_step(done, total)
        self.before_step(done)
