"""Sets a pipeline up for one video's schedule, guidance and LoRA weights, and puts it back afterwards."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import numpy as np

from lightx2v_xpu import families
from lightx2v_xpu.generation import schedulers
from lightx2v_xpu.generation.patching import replaced
from lightx2v_xpu.generation.recipes import Recipe, recipe_for
from lightx2v_xpu.generation.settings import Settings
from lightx2v_xpu.loading.loras import lora_weights, set_lora_weights


@contextmanager
def sampling(pipe: Any, settings: Settings) -> Iterator[Callable[[int], None]]:
    """For resolved `settings`. Yields a function to call before each step, with its index."""
    recipe = recipe_for(pipe, settings.recipe)
    levels = noise_levels(settings, recipe)
    scheduler = pipe.scheduler
    if settings.shift and levels is None:
        scheduler = schedulers.shifted(scheduler, settings.shift)
    if settings.scheduler or levels is not None:
        scheduler = schedulers.solver(scheduler, settings.scheduler, None if levels is None else levels.tolist())
    loaded = lora_weights(pipe)

    def before_step(index: int) -> None:
        opening = False
        if families.has_experts(pipe) and index < len(scheduler.timesteps):
            timestep, steps_in_training = scheduler.timesteps[index], scheduler.config.num_train_timesteps
            opening = bool(recipe.opening and timestep > recipe.opening * steps_in_training)
            high, low = settings.guidances
            if timestep < pipe.config.boundary_ratio * steps_in_training:
                guided = low > 1
            else:
                guided = high > 1 and (opening or not recipe.opening)
            # diffusers asks this one value whether to run the unguided pass, for both experts.
            pipe._guidance_scale = max(high, low) if guided else 1.0
        set_lora_weights(pipe, [0.0] * len(loaded) if opening else settings.lora_weights or loaded)

    with ExitStack() as stack:
        stack.enter_context(replaced(pipe, "scheduler", scheduler))
        stack.callback(set_lora_weights, pipe, loaded)
        if recipe.boundary and levels is not None and families.has_experts(pipe):
            stack.callback(pipe.register_to_config, boundary_ratio=pipe.config.boundary_ratio)
            pipe.register_to_config(boundary_ratio=float(recipe.boundary(levels)))
        yield before_step


def noise_levels(settings: Settings, recipe: Recipe) -> np.ndarray | None:
    """One for each step, or None if the model's own scheduler sets them."""
    if settings.sigmas:
        return np.array(settings.sigmas)
    if not recipe.spacing:
        return None
    assert settings.steps and settings.shift  # noqa: PT018
    even = recipe.spacing(settings.steps)
    return settings.shift * even / (1 + (settings.shift - 1) * even)
