"""The user's own files: images, and a list of prompts."""

import hashlib
import io
import warnings
from contextlib import suppress
from pathlib import Path

import numpy as np
from PIL import ExifTags, Image, ImageCms, ImageOps

from lightx2v_xpu.errors import UserError
from lightx2v_xpu.loading.sources import first_line

MAX_PROMPT_FILE_BYTES = 10 * 2**20
SOURCE = "lightx2v_xpu.path"
"""In the `info` of an image from `read_image`: its file."""
PROFILE_MODES = {"RGB ": ("RGB", {"RGB", "RGBA", "P"}), "GRAY": ("L", {"L", "LA"}), "CMYK": ("CMYK", {"CMYK"})}
"""For each kind of colour profile: the mode that it reads, and the modes of the pictures that it suits."""


def read_image(path: str | Path) -> Image.Image:
    """The picture as a viewer shows it."""
    import pillow_heif

    pillow_heif.register_heif_opener()
    try:
        with warnings.catch_warnings(action="ignore"), Image.open(path) as image:
            shown = upright_rgb(image)
    except Image.UnidentifiedImageError:
        raise UserError(
            f"{Path(path).name} is not an image that can be read. Use JPEG, PNG, HEIC, WebP or AVIF."
        ) from None
    except Exception as error:  # Each of Pillow's plug-ins has its own.
        reason = getattr(error, "strerror", None) or first_line(error)
        raise UserError(f"Cannot read the image {path}: {reason}") from None
    shown.info[SOURCE] = Path(path).absolute()
    return shown


def upright_rgb(image: Image.Image) -> Image.Image:
    """Turned as its EXIF data says, in 8-bit sRGB, with anything transparent laid over white."""
    white, profile = _white(image), image.info.get("icc_profile")
    image.load()
    with suppress(Exception):  # A viewer shows a picture whose EXIF data is damaged.
        image = ImageOps.exif_transpose(image)
    if image.mode[0] in "IF":  # `convert` would clip it.
        values = np.asarray(image).view(np.uint32) if white == 2**32 - 1 else np.asarray(image)
        grey = np.nan_to_num(values * (255 / white)).clip(0, 255).round()
        alpha = np.where(values == image.info.get("transparency", np.nan), 0, 255)
        image = Image.fromarray(np.dstack([grey, alpha]).astype(np.uint8))
    opaque = image.convert("RGBA") if image.has_transparency_data else None
    shown = Image.new("RGB", image.size, "white")
    shown.paste(_srgb(opaque if image.mode == "P" and opaque else image, profile), mask=opaque)
    return shown


def digest(image: Image.Image) -> str:
    """Tells pictures apart by their pixels."""
    return hashlib.sha256(image.tobytes()).hexdigest()[:16]


def _white(image: Image.Image) -> float:
    """The brightest value of a picture of more than 8 bits. Only a TIFF may have other than 16."""
    tags = getattr(image, "tag_v2", {})
    bits, signed = tags.get(ExifTags.Base.BitsPerSample, (16,))[0], tags.get(ExifTags.Base.SampleFormat) == (2,)
    return 1.0 if image.mode == "F" else 2 ** (bits - signed) - 1


def _srgb(image: Image.Image, profile: bytes | None) -> Image.Image:
    # Like a viewer, pass over a profile that is damaged, or is for another kind of picture.
    with suppress(OSError, KeyError, ImageCms.PyCMSError):
        if profile:
            own = ImageCms.ImageCmsProfile(io.BytesIO(profile))
            mode, suited = PROFILE_MODES[own.profile.xcolor_space]
            if image.mode in suited:
                return ImageCms.buildTransform(own, ImageCms.createProfile("sRGB"), mode, "RGB").point(
                    image.convert(mode)
                )
    return image.convert("RGB")


def read_prompts(path: str | Path) -> list[str]:
    """One prompt from each line that is not blank, with every kind of space made a plain one."""
    try:
        if Path(path).stat().st_size > MAX_PROMPT_FILE_BYTES:
            raise UserError(f"{path} is over {MAX_PROMPT_FILE_BYTES // 2**20} MB, too large for a list of prompts.")
        text = Path(path).read_text(encoding="utf-8-sig")
    except OSError as error:
        raise UserError(f"Cannot read the prompts in {path}: {error.strerror}.") from None
    except UnicodeDecodeError:
        raise UserError(f"{path} is not UTF-8 text. Save it again with the encoding UTF-8.") from None
    if "\0" in text:
        raise UserError(f"{path} is not UTF-8 text. Save it again with the encoding UTF-8.")
    prompts = [" ".join(line.split()) for line in text.split("\n") if line.strip()]
    if not prompts:
        raise UserError(f"{path} holds no prompts.")
    return prompts
