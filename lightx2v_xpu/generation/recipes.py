"""Named settings for distilled models and LoRAs, as their makers run them."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from lightx2v_xpu import families
from lightx2v_xpu.errors import UserError


@dataclass(frozen=True)
class Recipe:
    description: str
    family: str
    """How the name of a pipeline's class starts."""
    settings: Mapping[str, Any]
    """Values for the fields of `Settings` that the user leaves out."""
    spacing: Callable[[int], np.ndarray] | None = None
    """The noise levels of so many steps, before the shift."""
    boundary: Callable[[np.ndarray], float] | None = None
    """Given the noise levels, the one below which a second expert takes over."""
    opening: float | None = None
    """Above this noise level the model is guided and has no LoRAs; below, the reverse. It takes two experts."""
    arguments: Mapping[str, Any] = field(default_factory=dict)
    """For the pipeline's call."""


RECIPES = {
    # LightX2V, configs/distill/wan22: timesteps 1000, 750, 500 and 250 under shift 5, two for each expert.
    "wan-4step": Recipe(
        "Wan 2.1 or 2.2 with a step-distilled LoRA or model: 4 steps, no guidance",
        "Wan",
        {"steps": 4, "guidance": 1.0, "scheduler": "euler", "shift": 5.0},
        spacing=lambda steps: np.linspace(1, 0, steps, endpoint=False),
        boundary=lambda levels: np.append(levels, 0)[(len(levels) - 1) // 2 :][:2].mean(),
    ),
    # Wan2GP, profiles/wan_2_2, "Lightning, 3 Phases - 8 Steps".
    "wan-lightning": Recipe(
        "Wan 2.2 with Lightning LoRAs, against slow motion: 8 steps, the first guided and without LoRAs",
        "Wan",
        {"steps": 8, "guidance": 3.5, "scheduler": "euler", "shift": 3.0},
        spacing=lambda steps: np.linspace(1, 0.001, steps),
        boundary=lambda _: 0.8,
        opening=0.965,
    ),
    # Wan2GP, models/ltx2, and diffusers' own DISTILLED_SIGMA_VALUES.
    "ltx2-distilled": Recipe(
        "Distilled LTX-2: 8 steps, no guidance of any kind",
        "LTX2",
        {"guidance": 1.0, "sigmas": (1.0, 0.99375, 0.9875, 0.98125, 0.975, 0.909375, 0.725, 0.421875)},
        arguments={
            f"{track}{name}": off
            for track in ("", "audio_")
            for name, off in {"stg_scale": 0.0, "modality_scale": 1.0, "guidance_rescale": 0.0}.items()
        },
    ),
}
NO_RECIPE = Recipe("The model's own settings", "", {})


def recipes_for(pipe: Any) -> dict[str, Recipe]:
    """Those of `RECIPES` that suit `pipe`."""
    return {
        name: recipe
        for name, recipe in RECIPES.items()
        if type(pipe).__name__.startswith(recipe.family) and (not recipe.opening or families.has_experts(pipe))
    }


def recipe_for(pipe: Any, name: str | None) -> Recipe:
    suitable = recipes_for(pipe)
    if name is None or name in suitable:
        return suitable.get(name or "", NO_RECIPE)
    if name in RECIPES:
        raise UserError(f"The recipe {name} is not for this model. It is for: {RECIPES[name].description}.")
    raise UserError(f"There is no recipe {name!r}. The recipes are {', '.join(RECIPES)}.")
