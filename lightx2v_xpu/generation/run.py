"""`generate`: the one function behind the command line, the demo and the web page."""

import logging
import threading
from contextlib import AbstractContextManager, ExitStack, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import torch

import lightx2v_xpu
from lightx2v_xpu import families
from lightx2v_xpu.errors import UserError, is_out_of_memory
from lightx2v_xpu.generation.decoding import GuardedDecode, reason
from lightx2v_xpu.generation.inputs import SOURCE, digest
from lightx2v_xpu.generation.origin import describe_acceleration, describe_machine, origin_of
from lightx2v_xpu.generation.patching import replaced
from lightx2v_xpu.generation.preview import OnPreview, Previewer
from lightx2v_xpu.generation.progress import OnStep, Progress, progress_bar
from lightx2v_xpu.generation.prompts import encoding_once
from lightx2v_xpu.generation.records import Record, portable
from lightx2v_xpu.generation.sampling import sampling
from lightx2v_xpu.generation.settings import IMAGES, Settings, call_arguments, resolve
from lightx2v_xpu.generation.video import Sound, Video, to_bytes
from lightx2v_xpu.loading.loras import lora_weights
from lightx2v_xpu.placement import devices
from lightx2v_xpu.placement.place import placement_of

log = logging.getLogger(__name__)


def generate(
    pipe: Any,
    settings: Settings,
    on_step: OnStep | None = None,
    *,
    rescue: str | Path | None = "latents.safetensors",
    decode: bool = True,
    on_preview: OnPreview | None = None,
    stop: threading.Event | None = None,
) -> Video:
    """Make one video with `pipe` as it is set up, accelerated or not.

    A placed pipeline is planned for this size, and steps down a plan whenever memory runs out.

    Args:
        rescue: If decoding fails even in tiles, the latents are saved under this name, or the next free one.
        decode: Without it the video has no frames, which suits every rank of a job but the first.
        on_preview: Gets a small picture of each latent frame after each step.
        stop: Once it is set, `Cancelled` is raised after the step, or the piece of the decode, that is under way.
    """
    resolved = resolve(pipe, settings)
    record, placement = _describe(pipe, settings, resolved), placement_of(pipe)
    with ExitStack() as stack:
        on_step = on_step or stack.enter_context(progress_bar("Generating"))
        while True:
            if placement:
                before = placement.summary
                placement.fit(pipe, resolved.size)
                if placement.summary != before:
                    log.info("Placed on %s", placement.summary)
            task = families.for_task(pipe, resolved.image is not None)
            try:
                return _Attempt(task, resolved, record | describe_machine(pipe), rescue).run(
                    on_step, decode, on_preview, stop
                )
            except (RuntimeError, MemoryError) as error:
                if not (placement and is_out_of_memory(error)):
                    raise
                if torch.distributed.is_available() and torch.distributed.is_initialized():
                    # The other ranks are partway through a step, so this one cannot start again.
                    raise UserError(f"Out of memory on {placement.summary}. Name a leaner --plan.") from None
            # Out here the traceback, which holds the failed run's tensors, is gone.
            devices.release_cache(placement.device)
            placement.step_down(resolved.size)


@dataclass
class _Attempt:
    pipe: Any
    settings: Settings
    record: Record
    rescue: str | Path | None
    notes: list[str] = field(default_factory=list)

    def run(self, on_step: OnStep, decode: bool, on_preview: OnPreview | None, stop: threading.Event | None) -> Video:
        pipe, settings, record = self.pipe, self.settings, self.record
        earlier, rate = lightx2v_xpu.report(pipe).calls, families.sound_rate(pipe)

        def stepped(done: int, total: int) -> None:
            if done == total:  # Now, while the device is sure to work.
                record.update(describe_acceleration(pipe, earlier))
            on_step(done, total)

        # The noise is drawn on the CPU, so that a seed means the same on every device.
        generator = torch.Generator().manual_seed(settings.seed)
        previewer = Previewer(pipe, settings.size, on_preview) if on_preview else None
        decoder = GuardedDecode(pipe.vae, sound_follows=bool(rate))
        frames, sound = np.empty((0, *settings.size[1:], 3), np.uint8), None
        try:
            with sampling(pipe, settings) as before_step, encoding_once(pipe, self._note), _own_checks(pipe):
                progress = Progress(pipe, settings.steps or 1, stepped, before_step, generator, previewer, stop)
                with progress.following() as hook, decoder.installed():
                    arguments = call_arguments(pipe, settings) | hook
                    output = pipe(**arguments, generator=generator, output_type="pt" if decode else "latent")
            if decode:
                sound = _sound(output, rate)
                frames = to_bytes(output[0].reshape(-1, *output[0].shape[-3:])[: settings.frames])
        except BaseException as error:
            with suppress(RuntimeError):  # A device that is lost fails this too.
                pipe.maybe_free_model_hooks()
            if not (isinstance(error, Exception) and (decoder.failure or self._can_rescue(decoder))):
                raise
            decoder.failure = decoder.failure or reason(error)
        record["tiled"] = decoder.tiled
        if decoder.failure:
            saved = self.rescue and self._can_rescue(decoder) and decoder.rescue(Path(self.rescue), record, sound)
            raise UserError(f"Decoding failed ({decoder.failure}). {saved or ''}".strip())
        if decode and (made := frames.shape[:3]) != settings.size:
            self._note("This model works out its own size, and made {0} frames of {2}x{1}.".format(*made))
        return Video(frames, record, sound=sound, **progress.times())

    def _can_rescue(self, decoder: GuardedDecode) -> bool:
        latent_frames = self.settings.size[0] // families.vae_ratio(self.pipe).frames
        return bool(self.rescue) and decoder.holds(latent_frames)

    def _note(self, text: str) -> None:
        if text not in self.notes:
            log.warning("%s", text)
            self.notes.append(text)
            self.record["notes"] = self.notes


def _sound(output: Any, rate: int | None) -> Sound | None:
    samples = output.get("audio", output.get("sound")) if rate else None
    if rate is None or samples is None:
        return None
    return Sound(samples.reshape(-1, samples.shape[-1]).float().cpu().numpy(), rate)


def _own_checks(pipe: Any) -> AbstractContextManager[None]:
    """A family may have rules that `resolve` does not know. Breaking one is the user's error all the same."""
    plain = getattr(pipe, "check_inputs", None)

    def check_inputs(*arguments: Any, **options: Any) -> Any:
        try:
            return plain(*arguments, **options)  # type: ignore[misc]
        except ValueError as error:
            raise UserError(str(error)) from None

    return replaced(pipe, "check_inputs", check_inputs)


def _describe(pipe: Any, given: Settings, resolved: Settings) -> Record:
    """What is known of the video before it runs."""
    origin, own = origin_of(pipe), dict(vars(resolved))
    weights = own.pop("lora_weights") or lora_weights(pipe)
    images = {name: image for name in IMAGES if (image := getattr(given, name))}
    record = {name: list(value) if isinstance(value, tuple) else value for name, value in own.items()}
    record |= {name: name in images for name in IMAGES} | origin
    record["shift"] = None if resolved.sigmas else resolved.shift or origin.get("shift")
    if "loras" in origin:
        record["loras"] = [lora | {"weight": weight} for lora, weight in zip(origin["loras"], weights, strict=True)]
    if images:
        files = {name: portable(image.info[SOURCE]) for name, image in images.items() if SOURCE in image.info}
        record["paths"] = origin.get("paths", {}) | files
        record["digests"] = {name: digest(image) for name, image in images.items()}
    return record
