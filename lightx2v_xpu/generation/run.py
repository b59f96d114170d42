"""`generate`: the one function behind the command line, the demo and the web page."""

import functools
import itertools
import logging
import time
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor
from tqdm.auto import tqdm

import lightx2v_xpu
from lightx2v_xpu import families
from lightx2v_xpu.errors import UserError, is_out_of_memory
from lightx2v_xpu.generation.decoding import guarded_decode, replaced
from lightx2v_xpu.generation.pipeline import origin_of
from lightx2v_xpu.generation.settings import Settings, call_arguments, resolve
from lightx2v_xpu.generation.video import Video, to_bytes
from lightx2v_xpu.placement import devices
from lightx2v_xpu.placement.place import placement_of

log = logging.getLogger(__name__)

OnStep = Callable[[int, int], object]
"""Called with (steps done, steps in all), first with 0. It may raise to stop the run."""


def generate(
    pipe: Any,
    settings: Settings,
    on_step: OnStep | None = None,
    *,
    rescue: str | Path | None = "latents.safetensors",
    decode: bool = True,
) -> Video:
    """Make one video with `pipe` as it is set up, accelerated or not.

    A placed pipeline is planned for this size, and steps down a plan whenever memory runs out. If
    decoding fails even in tiles, the latents are saved as `rescue`, or under the next free name.
    Without `decode` the video has no frames, which suits every rank of a job but the first.
    """
    settings = resolve(pipe, settings)
    placement = placement_of(pipe)
    with ExitStack() as stack:
        on_step = on_step or stack.enter_context(progress_bar("Generating"))
        while True:
            if placement:
                before = placement.summary
                placement.fit(pipe, settings.size)
                if placement.summary != before:
                    log.info("Placed on %s", placement.summary)
            try:
                return _run(pipe, settings, on_step, Path(rescue) if rescue else None, decode)
            except (RuntimeError, MemoryError) as error:
                if not (placement and is_out_of_memory(error)):
                    raise
                if torch.distributed.is_available() and torch.distributed.is_initialized():
                    # The other ranks are partway through a step, so this one cannot start again.
                    raise UserError(f"Out of memory on {placement.summary}. Name a leaner --plan.") from None
            # Out here the traceback, which holds the failed run's tensors, is gone.
            devices.release_cache(placement.device)
            placement.step_down(settings.size)


@contextmanager
def progress_bar(label: str, leave: bool = True) -> Iterator[OnStep]:
    with tqdm(desc=label, unit="step", leave=leave) as bar:

        def show(done: int, total: int) -> None:
            bar.update(done - bar.n) if done else bar.reset(total)

        yield show


def _run(pipe: Any, settings: Settings, on_step: OnStep, rescue: Path | None, decode: bool) -> Video:
    task = families.for_task(pipe, settings.image is not None)
    if task is not pipe and (placement := placement_of(pipe)):
        from lightx2v_xpu.integration.precision import avoid_float64

        avoid_float64(task, placement.device)
    metadata = _describe(pipe, settings)
    earlier = lightx2v_xpu.report(pipe).calls
    marks: list[float] = []

    def watch(latents: Tensor) -> None:
        done = len(marks)
        total = max(done, getattr(task, "_num_timesteps", None) or metadata["steps"])
        if not latents.isfinite().all():
            remedy = " or --dtype bfloat16" if metadata["dtype"] == "float16" else ""
            raise UserError(
                f"The latents became NaN or infinite at step {done} of {total}, so the video would be black. "
                f"Try lower guidance, lower LoRA weights{remedy} or --backend torch."
            )
        marks.append(time.perf_counter())
        if done == total:  # In time for the decode, which may have to save it with the latents.
            metadata.update(_attention(pipe, earlier))
        on_step(done, total)

    on_step(0, metadata["steps"])
    marks.append(time.perf_counter())
    try:
        with _each_step(task, watch) as hook, _own_checks(task), guarded_decode(pipe.vae, rescue, metadata):
            # The noise is drawn on the CPU, so that a seed means the same on every device.
            generator = torch.Generator().manual_seed(settings.seed)
            arguments = call_arguments(task, settings) | hook
            output = task(**arguments, generator=generator, output_type="np" if decode else "latent")[0][0]
    except BaseException:
        task.maybe_free_model_hooks()  # Or the step cache would carry this run into the next.
        raise
    seconds = time.perf_counter() - marks[0]
    frames = to_bytes(output) if decode else np.empty((0, *settings.size[1:], 3), np.uint8)
    return Video(frames, metadata, seconds, tuple(b - a for a, b in itertools.pairwise(marks)))


@contextmanager
def _each_step(pipe: Any, watch: Callable[[Tensor], None]) -> Iterator[dict[str, Any]]:
    """Show `watch` the latents after each step, in place of the pipeline's bar. Yields arguments for the call."""

    def callback(_pipe: Any, _step: int, _timestep: Any, tensors: dict[str, Any]) -> dict[str, Any]:
        watch(tensors["latents"])
        return tensors

    @functools.wraps(plain_step := pipe.scheduler.step)
    def step(*arguments: Any, **options: Any) -> Any:
        result = plain_step(*arguments, **options)
        watch(result[0])
        return result

    with replaced(pipe, "_progress_bar_config", {"disable": True}):
        if "callback_on_step_end" in families.parameters(pipe):
            yield {"callback_on_step_end": callback}
        else:
            with replaced(pipe.scheduler, "step", step):
                yield {}


def _own_checks(pipe: Any) -> AbstractContextManager[None]:
    """A family may have rules that `resolve` does not know. Breaking one is the user's error all the same."""
    plain = getattr(pipe, "check_inputs", None)

    def check_inputs(*arguments: Any, **options: Any) -> Any:
        try:
            return plain(*arguments, **options)  # type: ignore[misc]
        except ValueError as error:
            raise UserError(str(error)) from None

    return replaced(pipe, "check_inputs", check_inputs)


def _describe(pipe: Any, settings: Settings) -> dict[str, Any]:
    placement = placement_of(pipe)
    return {
        **vars(settings),
        "image": settings.image is not None,
        **origin_of(pipe),
        "vae": type(pipe.vae).__name__,
        "dtype": families.dtype_name(pipe),
        "placement": placement and placement.summary,
        "version": lightx2v_xpu.__version__,
    }


def _attention(pipe: Any, earlier: dict[str, int]) -> dict[str, Any]:
    """The attention calls that each back end has served since `earlier`."""
    now = lightx2v_xpu.report(pipe)
    return {"backend": dict(Counter(now.calls) - Counter(earlier)) or "stock", "tolerance": now.tolerance}
