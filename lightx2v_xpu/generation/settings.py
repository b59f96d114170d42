"""What to generate, completed from the model's defaults and checked before any long work."""

import math
from dataclasses import dataclass, replace
from typing import Any

from PIL import Image, ImageOps

from lightx2v_xpu import assets, families
from lightx2v_xpu.errors import UserError
from lightx2v_xpu.generation.inputs import upright_rgb

MAX_PROMPT_CHARACTERS = 20_000


@dataclass(frozen=True)
class Settings:
    """One video. None stands for the model's own default."""

    prompt: str
    negative_prompt: str | None = None
    image: Image.Image | None = None
    """The first frame. It sets the default aspect ratio, and is cropped to the video's, never stretched."""
    height: int | None = None
    width: int | None = None
    frames: int | None = None
    steps: int | None = None
    guidance: float | None = None
    fps: float | None = None
    seed: int = 0

    @property
    def size(self) -> tuple[int, int, int]:
        """(frames, height, width), once resolved."""
        assert self.frames is not None and self.height is not None and self.width is not None  # noqa: PT018
        return self.frames, self.height, self.width


def resolve(pipe: Any, settings: Settings) -> Settings:
    """`settings` with the model's defaults filled in, or a `UserError` that says what to change."""
    pipe = families.for_task(pipe, settings.image is not None)
    given = {name: value for name, value in vars(settings).items() if value is not None}
    for name, value in given.items():
        families.check_limits(name, value)
    if (length := max(len(settings.prompt), len(settings.negative_prompt or ""))) > MAX_PROMPT_CHARACTERS:
        raise UserError(f"A prompt may have {MAX_PROMPT_CHARACTERS:,} characters; this one has {length:,}.")
    if not settings.prompt.strip():
        raise UserError("The prompt is empty.")
    if families.is_bundled(pipe):
        assets.check_prompt(settings.prompt)

    own, token = families.defaults(pipe), families.geometry(pipe)
    image = settings.image and upright_rgb(settings.image)
    locked = {name for name in families.KEYWORDS if name != "fps" and not families.keyword(pipe, name)}
    locked |= {"height", "width"} if families.has_fixed_size(pipe) else set()
    if image and "height" not in locked:
        own |= _size_like(image, settings, own["height"] * own["width"], token.side)
    for name in locked & given.keys():
        if given[name] != own.get(name):
            raise UserError(f"This model ({type(pipe).__name__}) does not let you set {name.replace('_', ' ')}.")

    settings = replace(settings, **(own | given))
    frames, height, width = settings.size
    _check_multiple("Height", height, token.side, 0)
    _check_multiple("Width", width, token.side, 0)
    _check_multiple("Frames", frames, token.frames, own["frames"] % token.frames)
    if image and families.keyword(pipe, "height"):
        image = ImageOps.fit(image, (width, height), Image.Resampling.LANCZOS)
    return replace(settings, image=image)


def call_arguments(pipe: Any, settings: Settings) -> dict[str, Any]:
    """Resolved settings under the names that `pipe` knows them by."""
    named = {families.keyword(pipe, name): getattr(settings, name) for name in families.KEYWORDS}
    arguments = {"prompt": settings.prompt, "image": settings.image, **named}
    kept = {name: value for name, value in arguments.items() if name and value is not None}
    return {name: value for name, value in families.own_defaults(pipe).items() if name != "fps"} | kept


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
