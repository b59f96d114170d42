"""The user's own files: a first frame, and a list of prompts."""

from pathlib import Path

from PIL import Image, ImageOps

from lightx2v_xpu.errors import UserError

MAX_PROMPT_FILE_BYTES = 10 * 2**20


def read_image(path: str | Path) -> Image.Image:
    """The picture as a viewer shows it."""
    try:
        with Image.open(path) as image:
            return upright_rgb(image)
    except Image.UnidentifiedImageError:
        raise UserError(f"{Path(path).name} is not an image that can be read. Use JPEG, PNG, WebP or AVIF.") from None
    except (OSError, Image.DecompressionBombError) as error:
        raise UserError(f"Cannot read the image {path}: {getattr(error, 'strerror', None) or error}") from None


def upright_rgb(image: Image.Image) -> Image.Image:
    """Turned as its EXIF data says, in 8-bit RGB, with anything transparent laid over white."""
    image = ImageOps.exif_transpose(image)
    if image.mode.startswith("I;16"):  # `convert` would clip it to white.
        image = image.point(lambda value: value / 257)
    return Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA")).convert("RGB")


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
