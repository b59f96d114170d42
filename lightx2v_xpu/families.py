"""What a pipeline is made of, and what its model asks for by default.

Nearly all of it is read from the pipeline, so a family that diffusers adds needs no entry here.
"""

import inspect
from collections.abc import Mapping
from numbers import Integral, Real
from pathlib import Path
from typing import Any, NamedTuple

from torch import nn

from lightx2v_xpu import assets
from lightx2v_xpu.errors import UserError

DEFAULTS_KEY = "_generation_defaults"

KEYWORDS = {
    "negative_prompt": ("negative_prompt",),
    "height": ("height",),
    "width": ("width",),
    "frames": ("num_frames", "video_length", "frames"),
    "steps": ("num_inference_steps",),
    "guidance": ("guidance_scale",),
    "fps": ("frame_rate", "fps"),
}
"""Each setting's names among the pipelines' arguments."""

LIMITS = {
    "height": (1, 4096),
    "width": (1, 4096),
    "frames": (1, 2049),
    "steps": (1, 1000),
    "guidance": (0, 100),
    "fps": (1, 240),
    "seed": (0, 2**63 - 1),
}
FRACTIONAL = ("guidance", "fps")
SCHEDULES = ("sigmas", "timesteps")
"""Arguments that list the steps, and so overrule their number."""

# By the start of the pipeline's class name: what diffusers gives only in its examples, or works out late.
FAMILY_DEFAULTS: dict[str, dict[str, Any]] = {
    "Allegro": {"height": 720, "width": 1280, "frames": 88, "fps": 15},
    "CogVideoX": {"height": 480, "width": 720, "frames": 49, "fps": 8},
    "EasyAnimate": {"fps": 8},
    "Hunyuan": {"fps": 24},
    "Kandinsky5": {"fps": 24},
    "Latte": {"fps": 8},
    "Mochi": {"height": 480, "width": 848, "fps": 30},
    "SkyReels": {"fps": 24},
}
COGVIDEOX_1_5_DEFAULTS = {"height": 768, "width": 1360, "frames": 81, "fps": 16}
WAN_5B_DEFAULTS = {"height": 704, "width": 1280, "frames": 121, "fps": 24}
FALLBACK_DEFAULTS = {"height": 480, "width": 832, "frames": 121, "fps": 16}


class Geometry(NamedTuple):
    """How many pixels and frames one token, or one latent, covers."""

    side: int
    frames: int


def modules(pipe: Any) -> dict[str, nn.Module]:
    return {name: part for name, part in pipe.components.items() if isinstance(part, nn.Module)}


def denoisers(pipe: Any) -> dict[str, Any]:
    return {name: part for name, part in modules(pipe).items() if name.startswith(("transformer", "unet"))}


def first_denoiser(pipe: Any) -> Any:
    """It stands for both of Wan 2.2's, which are alike."""
    return next(iter(denoisers(pipe).values()))


def block_lists(model: nn.Module) -> dict[str, nn.ModuleList]:
    return {name: child for name, child in model.named_children() if isinstance(child, nn.ModuleList)}


def dtype_name(pipe: Any) -> str:
    return str(first_denoiser(pipe).dtype).removeprefix("torch.")


def encoders(pipe: Any) -> dict[str, nn.Module]:
    """The text and image encoders, which run once, before the first step."""
    return {name: part for name, part in modules(pipe).items() if "encoder" in name}


def parameters(pipe: Any) -> Mapping[str, inspect.Parameter]:
    return inspect.signature(pipe.__call__).parameters


def keyword(pipe: Any, setting: str) -> str | None:
    """What `pipe` calls a setting, or None if it has no such argument."""
    return next((name for name in KEYWORDS[setting] if name in parameters(pipe)), None)


def check_limits(name: str, value: Any) -> None:
    """Refuse a value that no model takes, if the setting is a number."""
    if name not in LIMITS:
        return
    low, high = LIMITS[name]
    kind, noun = (Real, "a number") if name in FRACTIONAL else (Integral, "an integer")
    is_that_kind = isinstance(value, kind)
    if not (is_that_kind and low <= value <= high):
        raise UserError(f"{name.capitalize()} must be {noun} from {low} to {high}; got {value!r}.")


def as_settings(arguments: Mapping[str, Any]) -> dict[str, Any]:
    """Those of a pipeline's arguments that are settings, under the settings' names."""
    return {setting: arguments[name] for setting, names in KEYWORDS.items() for name in names if name in arguments}


def own_defaults(pipe: Any) -> dict[str, Any]:
    """What the model's folder states, by the names of the pipeline's arguments."""
    return dict(pipe.config.get(DEFAULTS_KEY) or {})


def is_bundled(pipe: Any) -> bool:
    return Path(pipe.config.get("_name_or_path", "")).resolve() == assets.MODEL.resolve()


def vae_ratio(pipe: Any) -> Geometry:
    def first(default: int, *names: str) -> int:
        return next((int(getattr(pipe, name)) for name in names if hasattr(pipe, name)), default)

    pixels = first(8, "vae_scale_factor_spatial", "vae_spatial_compression_ratio", "vae_spatial_scale_factor")
    frames = first(1, "vae_scale_factor_temporal", "vae_temporal_compression_ratio", "vae_temporal_scale_factor")
    return Geometry(pixels, frames)


def geometry(pipe: Any) -> Geometry:
    latent, patch = vae_ratio(pipe), first_denoiser(pipe).config.get("patch_size") or 1
    return Geometry(latent.side * (patch if isinstance(patch, int) else patch[-1]), latent.frames)


def frame_step(pipe: Any) -> int:
    """Between one valid number of frames and the next. CogVideoX's VAE adds three to an even number of latents."""
    return vae_ratio(pipe).frames * (2 if type(pipe.vae).__name__ == "AutoencoderKLCogVideoX" else 1)


def has_experts(pipe: Any) -> bool:
    """Whether, like Wan 2.2, it has a transformer for high noise and another for low."""
    return pipe.config.get("boundary_ratio") is not None and "guidance_scale_2" in parameters(pipe)


def sound_rate(pipe: Any) -> int | None:
    """Samples a second, if the model makes sound."""
    if vocoder := getattr(pipe, "vocoder", None):
        return int(getattr(pipe, "audio_sample_rate", None) or vocoder.config.output_sampling_rate)
    tokenizer = getattr(pipe, "sound_tokenizer", None)
    return None if tokenizer is None else int(tokenizer.config.sampling_rate)


def defaults(pipe: Any) -> dict[str, Any]:
    """The model's own value for each setting that has one."""
    name = type(pipe).__name__
    found: dict[str, Any] = dict(FALLBACK_DEFAULTS)
    found |= next((values for family, values in FAMILY_DEFAULTS.items() if name.startswith(family)), {})
    for setting in KEYWORDS:
        if (argument := keyword(pipe, setting)) and (value := parameters(pipe)[argument].default) is not None:
            found[setting] = value
    if name.startswith("CogVideoX") and pipe.transformer.config.patch_size_t:
        found |= COGVIDEOX_1_5_DEFAULTS
    if pipe.config.get("expand_timesteps"):
        found |= WAN_5B_DEFAULTS
    if frames := first_denoiser(pipe).config.get("video_length"):
        found["frames"] = frames
    found |= as_settings(own_defaults(pipe))
    if schedule := next(filter(None, (own_argument(pipe, name) for name in SCHEDULES)), None):
        found["steps"] = len(schedule)
    return found


def own_argument(pipe: Any, name: str) -> Any:
    """What the model's folder, or else the pipeline, gives an argument. None if there is no such argument."""
    return own_defaults(pipe).get(name, parameters(pipe)[name].default) if name in parameters(pipe) else None


def locked(pipe: Any) -> set[str]:
    """The settings that would have no effect on `pipe`, or that it cannot run with."""
    config = first_denoiser(pipe).config
    names = {name for name in KEYWORDS if name != "fps" and not keyword(pipe, name)}
    # These learned one position for each token of their default size.
    names |= {"height", "width"} if config.get("use_learned_positional_embeddings") else set()
    names |= {"frames"} if config.get("video_length") else set()
    # Here guidance is an input of the model, which not every checkpoint has.
    return names | ({"guidance"} if "true_cfg_scale" in parameters(pipe) and not config.guidance_embeds else set())


def for_task(pipe: Any, with_image: bool) -> Any:
    """`pipe`, or the pipeline over the same components that does the other of text- and image-to-video."""
    import diffusers

    name = type(pipe).__name__
    image = parameters(pipe).get("image")
    # These models are trained for both tasks, and diffusers has one class for each.
    if name.startswith("LTX") or pipe.config.get("expand_timesteps"):
        family = name.removesuffix("Pipeline").removesuffix("ImageToVideo")
        wanted = getattr(diffusers, family + ("ImageToVideoPipeline" if with_image else "Pipeline"), type(pipe))
        if wanted is not type(pipe):
            parts = {**pipe.config, **pipe.components}
            sibling = wanted(**{key: parts[key] for key in inspect.signature(wanted).parameters if key in parts})
            sibling.register_to_config(**{DEFAULTS_KEY: own_defaults(pipe)})
            vars(sibling).update({key: value for key, value in vars(pipe).items() if "xpu_" in key})
            return sibling
    if with_image and image is None:
        raise UserError(f"This model ({name}) makes video from text alone. Leave the image out, or load an I2V model.")
    required = {
        key for key, each in parameters(pipe).items() if each.default is each.empty and each.kind < each.VAR_POSITIONAL
    }
    if "prompt" not in parameters(pipe) or required - {"prompt", "image"}:
        raise UserError(f"This model ({name}) does not make video from a prompt, or a prompt and an image, alone.")
    if not with_image and "image" in required:
        raise UserError(f"This model ({name}) animates an image, and none was given.")
    return pipe


def takes_image(pipe: Any) -> bool:
    try:
        for_task(pipe, with_image=True)
    except UserError:
        return False
    return True


def takes_last_image(pipe: Any) -> bool:
    """Wan's pipeline has the argument for every checkpoint. The 5B ignores it, and Wan 2.1 I2V fails on it."""
    config = first_denoiser(pipe).config
    unable = pipe.config.get("expand_timesteps") or (config.get("image_dim") and not config.get("pos_embed_seq_len"))
    return "last_image" in parameters(pipe) and not unable
