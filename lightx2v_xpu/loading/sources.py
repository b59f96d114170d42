"""Finding a model's files, in a folder or on the Hugging Face Hub."""

import logging
import re
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from pathlib import Path

from lightx2v_xpu.errors import UserError

log = logging.getLogger(__name__)


def first_line(error: BaseException) -> str:
    return next((line.strip() for line in str(error).splitlines() if line.strip()), type(error).__name__)[:300]


def some(names: Collection[str]) -> str:
    """The first few of `names`, for a message of one line."""
    shown = ", ".join(ascii(name)[1:-1][:120] for name in sorted(names)[:3])
    return shown + (f" and {len(names) - 3} more" if len(names) > 3 else "")


@contextmanager
def loading(what: str) -> Iterator[None]:
    """Turn the many ways in which weights fail to load into one line that names `what`."""
    try:
        yield
    except UserError:
        raise
    except Exception as error:
        log.debug("Loading %s failed", what, exc_info=True)
        raise UserError(f"Cannot load {what}: {first_line(error)}") from error


def model_file(model: str, name: str) -> Path:
    """One file of a model, which is a folder or a name on the Hub."""
    from huggingface_hub import errors, get_hf_file_metadata, hf_hub_download, hf_hub_url, try_to_load_from_cache

    if Path(model).is_dir():
        if not (path := Path(model, name)).is_file():
            raise UserError(f"{model} is not a diffusers pipeline: it has no {name}.")
        return path
    if Path(model).is_file():
        raise UserError(f"{model} is a single file. Pass it as --transformer, and its pipeline as --model.")
    if not re.fullmatch(r"\w[\w.-]*/[\w.-]+", model, re.ASCII):
        raise UserError(f"There is no folder {model}, and it is not a Hub name such as owner/model.")
    try:
        if not try_to_load_from_cache(model, name):
            get_hf_file_metadata(hf_hub_url(model, name))  # Fails at once, where a download retries for 20 seconds.
        return Path(hf_hub_download(model, name))
    except errors.GatedRepoError:
        raise UserError(f"{model} is gated. Accept its licence on the Hub, then run `hf auth login`.") from None
    except errors.RepositoryNotFoundError:
        raise UserError(f"There is no folder {model}, and no public model of that name on the Hub.") from None
    except errors.RemoteEntryNotFoundError:
        raise UserError(f"{model} has no {name}. A pipeline must be in diffusers' format.") from None
    except Exception as error:  # Their classes depend on the HTTP library that this version of the client uses.
        raise UserError(
            f"There is no folder {model}, and it cannot be downloaded from the Hub: {first_line(error)}"
        ) from None


def weights_file(source: str | Path) -> Path:
    """A safetensors or GGUF file, given as a path or as owner/repository/file on the Hub."""
    path = Path(source).expanduser()
    if path.suffix.lower() not in (".safetensors", ".gguf"):
        raise UserError(f"{source} must be a .safetensors or .gguf file.")
    if path.is_file():
        return path
    if path.is_absolute() or len(path.parts) < 3 or Path(path.parts[0]).exists():
        raise UserError(f"There is no file {source}.")
    return model_file("/".join(path.parts[:2]), "/".join(path.parts[2:]))
