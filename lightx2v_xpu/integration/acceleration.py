"""`enable_xpu_acceleration`: every part at once, by a preset."""

from typing import Any

from lightx2v_xpu import presets
from lightx2v_xpu.integration import decoder, fusion, int8, step_cache, switch
from lightx2v_xpu.integration.hooks import Hook, attach, detach, find
from lightx2v_xpu.integration.part import Part
from lightx2v_xpu.integration.targets import attention_modules, denoisers
from lightx2v_xpu.presets import Options

PARTS: dict[str, Part] = {"blocks": fusion, "int8": int8, "steps": step_cache, "decoder": decoder}
"""Beside attention, under their names in the report."""


class Accelerated(Hook):
    """Marks a model with the options that it was last given."""

    def __init__(self, options: Options) -> None:
        self.options = options


def enable_xpu_acceleration(
    model_or_pipe: Any,
    preset: str = "exact",
    *,
    tolerance: float | None = None,
    int8: bool | None = None,
    step_cache: float | None = None,
    compile: bool | None = None,
    backend: str | None = None,
    **unknown: Any,
) -> None:
    """Speed up the whole video: attention, the blocks, their linear layers, the steps and the decode.

    Each part is checked and timed on this device, and stays off where it is wrong or slower; `report` tells.
    A keyword overrides its part of the preset. Calling again replaces the earlier settings and clears the report.

    Args:
        model_or_pipe: A diffusers pipeline, or one of its models.
        preset: "exact" differs from stock by 16-bit rounding only. "fast" and "fastest" approximate.
        tolerance: The relative error allowed in each attention call.
        int8: Use int8 products in the linear layers where they are accurate and faster.
        step_cache: The relative error allowed in the model's output at a skipped step. 0 skips none.
        compile: Compile the repeated blocks. None does so where the compiler works and the job repays it.
        backend: The attention kernel, which then serves every call or raises. None picks the fastest.
    """
    keywords = {"tolerance": tolerance, "int8": int8, "step_cache": step_cache, "compile": compile, "backend": backend}
    options = presets.resolve(preset, **keywords, **unknown)
    models = denoisers(model_or_pipe).values()
    if not models:
        raise ValueError(f"{type(model_or_pipe).__name__} has no denoiser to accelerate")
    switch.check_options(options.tolerance, options.backend)
    if any(map(attention_modules, models)):  # first, since it alone may still refuse
        switch.enable_xpu_sdp(model_or_pipe, tolerance=options.tolerance, backend=options.backend)
    for part in PARTS.values():
        part.enable(model_or_pipe, options)
    for model in models:
        attach(model, Accelerated(options))
    _refit(model_or_pipe)


def disable_xpu_acceleration(model_or_pipe: Any) -> None:
    """Restore stock, bit for bit, attention included. Harmless if nothing is enabled."""
    for model in denoisers(model_or_pipe).values():
        detach(model, Accelerated)
    for part in reversed(PARTS.values()):
        part.disable(model_or_pipe)
    switch.disable_xpu_sdp(model_or_pipe)
    _refit(model_or_pipe)


def _refit(model_or_pipe: Any) -> None:
    """The decode's need for memory has changed, and with it the best plan for a pipeline that `place` has seen."""
    if placement := vars(model_or_pipe).get("_xpu_placement"):
        placement.refit(model_or_pipe)


def options_of(model_or_pipe: Any) -> Options | None:
    """What `enable_xpu_acceleration` was last given, or None if it is off."""
    marks = (find(model, Accelerated) for model in denoisers(model_or_pipe).values())
    return next((mark.options for mark in marks if mark), None)
