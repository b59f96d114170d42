"""What to generate, completed from a recipe and the model's defaults, and checked before any long work.

Every setting takes effect or is refused.
"""

import itertools
import math
import secrets
from collections.abc import Sequence
from dataclasses import dataclass, replace
from numbers import Integral, Real
from typing import Any

from PIL import Image, ImageOps

from lightx2v_xpu import assets, families
from lightx2v_xpu.errors import UserError
from lightx2v_xpu.generation import schedulers
from lightx2v_xpu.generation.inputs import upright_rgb
from lightx2v_xpu.generation.origin import origin_of
from lightx2v_xpu.generation.recipes import RECIPES, recipe_for

MAX_PROMPT_CHARACTERS = 20_000
IMAGES = ("image", "last_image")
TEXTS = ("prompt", "negative_prompt", "scheduler", "recipe")
LISTS = ("sigmas", "lora_weights")


@dataclass(frozen=True)
class Settings:
    """One video. None stands for the recipe's value, or else the model's own."""

    prompt: str
    negative_prompt: str | None = None
    image: Image.Image | None = None
    """The first frame. It sets the default aspect ratio, and is cropped to the video's, never stretched."""
    height: int | None = None
    width: int | None = None
    frames: int | None = None
    steps: int | None = None
    guidance: float | Sequence[float] | None = None
    """For Wan 2.2 it may be two numbers: the high-noise expert's, then the low-noise one's."""
    fps: float | None = None
    seed: int = 0
    last_image: Image.Image | None = None
    scheduler: str | None = None
    """One of `SCHEDULERS`. It changes the solver, and leaves the noise levels as they are."""
    shift: float | None = None
    sigmas: Sequence[float] | None = None
    """Each step's noise level, falling from at most 1. They are used as given, with no shift."""
    recipe: str | None = None
    """One of `RECIPES`."""
    lora_weights: Sequence[float] | None = None
    """One for each LoRA that was loaded, for this video alone."""

    @property
    def size(self) -> tuple[int, int, int]:
        """(frames, height, width), once resolved."""
        assert self.frames is not None and self.height is not None and self.width is not None  # noqa: PT018
        return self.frames, self.height, self.width

    @property
    def guidances(self) -> tuple[float, float]:
        """Each expert's, once resolved. Under a recipe that guides only its opening, one number is the first's."""
        if isinstance(self.guidance, Sequence):
            return self.guidance[0], self.guidance[1]
        value = 1.0 if self.guidance is None else self.guidance
        return value, 1.0 if self.recipe and RECIPES[self.recipe].opening else value


def random_seed() -> int:
    return secrets.randbelow(2**31)


def resolve(pipe: Any, settings: Settings) -> Settings:
    """`settings` with everything filled in, or a `UserError` that says what to change."""
    pipe = families.for_task(pipe, settings.image is not None)
    given = {name: _checked(name, value) for name, value in vars(settings).items() if value is not None}
    if not given.get("prompt", "").strip():
        raise UserError("The prompt is empty.")
    if families.is_bundled(pipe):
        assets.check_prompt(settings.prompt)
    given = _with_schedule(pipe, given)

    own, token = families.defaults(pipe), families.geometry(pipe)
    locked = families.locked(pipe)
    if "image" in given and "height" not in locked:
        own |= _size_like(given["image"], settings, own["height"] * own["width"], token.side)
    for name in locked & given.keys():
        if given[name] not in (own.get(name), ""):
            raise UserError(f"This model ({type(pipe).__name__}) does not let you set {name.replace('_', ' ')}.")

    settings = _with_guidance(pipe, replace(settings, **(own | given)))
    if given.get("negative_prompt") not in (None, "", own.get("negative_prompt")):
        _check_negative_prompt(pipe, settings)
    frames, height, width = settings.size
    _check_multiple("Height", height, token.side, 0)
    _check_multiple("Width", width, token.side, 0)
    _check_multiple("Frames", frames, step := families.frame_step(pipe), own["frames"] % step)
    _check_last_image(pipe, settings)
    if settings.lora_weights is not None and len(settings.lora_weights) != (count := _count_loras(pipe)):
        raise UserError(f"{count} LoRAs are loaded, so give as many weights; got {len(settings.lora_weights)}.")
    if not families.keyword(pipe, "height"):
        return settings
    size, method = (width, height), Image.Resampling.LANCZOS
    fitted: dict[str, Any] = {name: ImageOps.fit(given[name], size, method) for name in IMAGES if name in given}
    return replace(settings, **fitted)


def call_arguments(pipe: Any, settings: Settings) -> dict[str, Any]:
    """Resolved settings under the names that `pipe` knows them by."""
    known = families.parameters(pipe)
    arguments = families.own_defaults(pipe) | dict(recipe_for(pipe, settings.recipe).arguments)
    for name in families.SCHEDULES:  # A model's own list would silently overrule another number of steps.
        if len(families.own_argument(pipe, name) or ()) not in (0, settings.steps):
            arguments[name] = None
    named = {families.keyword(pipe, name): getattr(settings, name) for name in families.KEYWORDS}
    named |= {name: getattr(settings, name) for name in ("prompt", *IMAGES)}
    high, low = settings.guidances
    if families.has_experts(pipe):
        # diffusers encodes the negative prompt only if the first is above 1. `sampling` drops the needless passes.
        named |= {"guidance_scale": max(high, math.nextafter(1, 2)) if low > 1 else high, "guidance_scale_2": low}
    if settings.guidance is not None and high <= 1:
        named["audio_guidance_scale"] = 1.0
    if getattr(pipe, "sound_tokenizer", None):
        named["enable_sound"] = True
    arguments.pop("fps", None)
    arguments |= {name: value for name, value in named.items() if name and value is not None}
    return {name: value for name, value in arguments.items() if name in known}


def _checked(name: str, value: Any) -> Any:
    """The value in Python's own types, which a record can hold."""
    label = name.replace("_", " ")
    if name in IMAGES:
        if not isinstance(value, Image.Image):
            raise UserError(f"The {label} must be a PIL image, such as `read_image` gives; got {type(value).__name__}.")
        return upright_rgb(value)
    if name in TEXTS:
        if not isinstance(value, str) or any("\ud800" <= character <= "\udfff" for character in value):
            raise UserError(f"The {label} must be text, in the system's encoding.")
        if len(value) > MAX_PROMPT_CHARACTERS:
            raise UserError(f"A {label} may have {MAX_PROMPT_CHARACTERS:,} characters; this one has {len(value):,}.")
        return value
    if name in LISTS or (name == "guidance" and isinstance(value, list | tuple)):
        values = value.tolist() if hasattr(value, "tolist") else value
        if not (
            isinstance(values, list | tuple) and all(isinstance(x, Real) and abs(float(x)) < math.inf for x in values)
        ):
            raise UserError(f"The {label} must be a list of numbers; got {value!r}.")
        for each in values:
            families.check_limits(name, each)
        return tuple(map(float, values))
    schedulers.check_shift(value) if name == "shift" else families.check_limits(name, value)
    return int(value) if isinstance(value, Integral) else float(value)


def _with_schedule(pipe: Any, given: dict[str, Any]) -> dict[str, Any]:
    """Add what the recipe says and the user did not, here or in the shift that the model was loaded with."""
    recipe = recipe_for(pipe, given.get("recipe"))
    filled = dict(recipe.settings)
    if "sigmas" in given:
        filled = {name: value for name, value in filled.items() if name not in ("steps", "shift")}
    elif "shift" in filled and (shift := origin_of(pipe).get("shift")):
        filled["shift"] = shift
    given = filled | given
    if given.get("scheduler") not in (None, *schedulers.SCHEDULERS):
        raise UserError(f"The scheduler must be one of {', '.join(schedulers.SCHEDULERS)}; got {given['scheduler']!r}.")
    if "scheduler" in given or "sigmas" in given:
        schedulers.check_replaceable(pipe.scheduler)
    if "sigmas" not in given:
        if "shift" in given and not recipe.spacing:
            schedulers.shifted(pipe.scheduler, given["shift"])
        return given
    sigmas = given["sigmas"][:-1] if given["sigmas"][-1:] == (0,) else given["sigmas"]
    if not (sigmas and sigmas[0] <= 1 and all(a > b for a, b in itertools.pairwise((*sigmas, 0)))):
        raise UserError("Sigmas must fall from at most 1 towards 0, as in 1,0.9,0.6. Divide timesteps by 1000.")
    if "shift" in given:
        raise UserError("Sigmas are used as they are given, so a shift would have no effect. Leave one of them out.")
    if given.get("steps", len(sigmas)) != len(sigmas):
        raise UserError(f"{len(sigmas)} sigmas make {len(sigmas)} steps, not {given['steps']}. Give other sigmas.")
    families.check_limits("steps", len(sigmas))
    return given | {"sigmas": sigmas, "steps": len(sigmas)}


def _with_guidance(pipe: Any, settings: Settings) -> Settings:
    guidance, second = settings.guidance, families.own_argument(pipe, "guidance_scale_2")
    if isinstance(guidance, Sequence):
        if not families.has_experts(pipe):
            raise UserError("This model has one transformer, so guidance is one number.")
        if len(guidance) != 2:
            raise UserError(f"Guidance is one number, or two: one for each expert; got {len(guidance)}.")
    elif guidance and guidance > 1 and second is not None and not settings.recipe:
        settings = replace(settings, guidance=(guidance, second))
    if "true_cfg_scale" not in families.parameters(pipe) and any(0 < each < 1 for each in settings.guidances):
        raise UserError(f"Guidance below 1 has no effect; got {guidance}. Use 1 to turn it off.")
    return settings


def _check_negative_prompt(pipe: Any, settings: Settings) -> None:
    if (scale := families.own_argument(pipe, "true_cfg_scale")) is not None:
        if scale <= 1:
            raise UserError(
                f"This model ({type(pipe).__name__}) has guidance built in, and takes no negative prompt unless "
                "its generation_defaults.json sets true_cfg_scale above 1. Leave the negative prompt out."
            )
    elif guider := getattr(pipe, "guider", None):
        if guider.num_conditions < 2:
            raise UserError("This model runs without guidance, so it takes no negative prompt. Leave it out.")
    elif settings.guidance is not None and max(settings.guidances) <= 1:
        raise UserError("A negative prompt has no effect without guidance. Leave it out, or set guidance above 1.")


def _check_last_image(pipe: Any, settings: Settings) -> None:
    if settings.last_image is None:
        if families.first_denoiser(pipe).config.get("pos_embed_seq_len"):
            raise UserError("This model joins a first frame to a last one, and no last image was given.")
    elif not families.takes_last_image(pipe):
        raise UserError(f"This model ({type(pipe).__name__}) takes no last image. Wan 2.2 I2V and Wan 2.1 FLF2V do.")
    elif settings.frames == 1:
        raise UserError("A video with a last image needs more than one frame.")


def _count_loras(pipe: Any) -> int:
    return len(origin_of(pipe).get("loras", ()))


def _size_like(image: Image.Image, settings: Settings, area: int, step: int) -> dict[str, int]:
    """The image's shape, at the side that the user gave or else at the model's usual area."""
    ratio = image.height / image.width
    height = settings.height or (settings.width * ratio if settings.width else math.sqrt(area * ratio))
    sides = {"height": height, "width": height / ratio}
    return {
        name: min(max(round(side / step), 1), families.LIMITS[name][1] // step) * step for name, side in sides.items()
    }


def _check_multiple(name: str, value: int, step: int, remainder: int) -> None:
    if below := (value - remainder) % step:
        nearest = " and ".join(str(each) for each in (value - below, value - below + step) if each > 0)
        rule = f"a multiple of {step}" + (f" plus {remainder}" if remainder else "")
        raise UserError(f"{name} must be {rule} for this model; got {value}. Nearest valid: {nearest}.")
