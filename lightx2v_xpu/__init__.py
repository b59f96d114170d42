"""Faster diffusers video pipelines on Intel GPUs.

Importing the package adds `enable_xpu_acceleration`, `enable_xpu_sdp` and their opposites to diffusers' pipelines.
Neither torch nor diffusers is loaded until it is needed, so the command line starts at once.
"""

from contextlib import suppress
from importlib import import_module
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    import assets as assets  # which setup.py installs inside this package
    from lightx2v_xpu.attention.api import sdp as sdp
    from lightx2v_xpu.attention.paged import paged_sdp as paged_sdp
    from lightx2v_xpu.generation import load_pipeline as load_pipeline
    from lightx2v_xpu.generation import place as place
    from lightx2v_xpu.integration import XPUAttnProcessor as XPUAttnProcessor
    from lightx2v_xpu.integration import disable_xpu_acceleration as disable_xpu_acceleration
    from lightx2v_xpu.integration import disable_xpu_sdp as disable_xpu_sdp
    from lightx2v_xpu.integration import enable_xpu_acceleration as enable_xpu_acceleration
    from lightx2v_xpu.integration import enable_xpu_sdp as enable_xpu_sdp
    from lightx2v_xpu.integration import report as report

__version__ = "0.1.0"

_HOMES = {
    "sdp": "attention.api",
    "paged_sdp": "attention.paged",
    "XPUAttnProcessor": "integration",
    "enable_xpu_acceleration": "integration",
    "disable_xpu_acceleration": "integration",
    "enable_xpu_sdp": "integration",
    "disable_xpu_sdp": "integration",
    "report": "integration",
    "load_pipeline": "generation",
    "place": "generation",
}
__all__ = list(_HOMES)

if not Path(__path__[0], "csrc").is_dir():  # a clone, where `assets` and `csrc` lie beside the package
    __path__.append(str(Path(__path__[0]).parent))


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    globals()[name] = value = getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)
    return value


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})


class _Pipeline:
    """The methods that diffusers' pipeline classes gain."""

    def enable_xpu_acceleration(self, preset: str = "exact", **keywords: Any) -> None:
        """Speed up this pipeline's whole video. See `lightx2v_xpu.enable_xpu_acceleration`."""
        __getattr__("enable_xpu_acceleration")(self, preset, **keywords)

    def disable_xpu_acceleration(self) -> None:
        """Restore this pipeline to stock, bit for bit."""
        __getattr__("disable_xpu_acceleration")(self)

    def enable_xpu_sdp(self, *, tolerance: float = 0.0, backend: str | None = None) -> None:
        """Route this pipeline's attention into lightx2v-xpu. See `lightx2v_xpu.enable_xpu_sdp`."""
        __getattr__("enable_xpu_sdp")(self, tolerance=tolerance, backend=backend)

    def disable_xpu_sdp(self) -> None:
        """Restore this pipeline's own attention processors."""
        __getattr__("disable_xpu_sdp")(self)


def _extend_on_import(module_name: str, class_name: str) -> None:
    def extend(module: ModuleType) -> None:
        for name, method in vars(_Pipeline).items():
            if not name.startswith("_"):
                setattr(getattr(module, class_name), name, method)

    with suppress(ModuleNotFoundError):  # ComfyUI has no wrapt, and its node needs no diffusers
        from wrapt import register_post_import_hook

        register_post_import_hook(extend, module_name)


_extend_on_import("diffusers.pipelines.pipeline_utils", "DiffusionPipeline")
_extend_on_import("diffusers.modular_pipelines.modular_pipeline", "ModularPipeline")
