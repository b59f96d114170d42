"""Fast attention for diffusers video pipelines on Intel GPUs.

Importing the package adds `enable_xpu_sdp` and `disable_xpu_sdp` to diffusers' pipeline classes.
Neither torch nor diffusers is loaded until it is needed, so the command line starts at once.
"""

from importlib import import_module
from importlib.util import find_spec
from types import ModuleType
from typing import TYPE_CHECKING, Any

from wrapt import register_post_import_hook

if TYPE_CHECKING:
    import assets as assets  # which setup.py installs inside this package
    from lightx2v_xpu.attention.api import sdp as sdp
    from lightx2v_xpu.attention.paged import paged_sdp as paged_sdp
    from lightx2v_xpu.generation import load_pipeline as load_pipeline
    from lightx2v_xpu.generation import place as place
    from lightx2v_xpu.integration import XPUAttnProcessor as XPUAttnProcessor
    from lightx2v_xpu.integration import disable_xpu_sdp as disable_xpu_sdp
    from lightx2v_xpu.integration import enable_xpu_sdp as enable_xpu_sdp
    from lightx2v_xpu.integration import report as report

__version__ = "0.1.0"

_HOMES = {
    "sdp": "attention.api",
    "paged_sdp": "attention.paged",
    "XPUAttnProcessor": "integration",
    "enable_xpu_sdp": "integration",
    "disable_xpu_sdp": "integration",
    "report": "integration",
    "load_pipeline": "generation",
    "place": "generation",
}
__all__ = list(_HOMES)
_INSTALLED_INSIDE = ("assets", "csrc")
"""In a clone these lie beside the package, and only an installation puts them inside it."""


def __getattr__(name: str) -> Any:
    if name in _INSTALLED_INSIDE and not find_spec(f"{__name__}.{name}"):
        raise ImportError(
            f"Python took {__name__} from the clone's {__path__[0]}, which is not installed. "
            "Run `pip install -e .` in the clone, or start Python in another folder."
        )
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    globals()[name] = value = getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)
    return value


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})


class _Pipeline:
    """The methods that diffusers' pipeline classes gain."""

    def enable_xpu_sdp(self, *, tolerance: float = 0.0, backend: str | None = None) -> None:
        """Route this pipeline's attention into lightx2v-xpu. See `lightx2v_xpu.enable_xpu_sdp`."""
        __getattr__("enable_xpu_sdp")(self, tolerance=tolerance, backend=backend)

    def disable_xpu_sdp(self) -> None:
        """Restore this pipeline's own attention processors."""
        __getattr__("disable_xpu_sdp")(self)


def _extend_on_import(module_name: str, class_name: str) -> None:
    def extend(module: ModuleType) -> None:
        pipeline_class = getattr(module, class_name)
        pipeline_class.enable_xpu_sdp = _Pipeline.enable_xpu_sdp
        pipeline_class.disable_xpu_sdp = _Pipeline.disable_xpu_sdp

    register_post_import_hook(extend, module_name)


_extend_on_import("diffusers.pipelines.pipeline_utils", "DiffusionPipeline")
_extend_on_import("diffusers.modular_pipelines.modular_pipeline", "ModularPipeline")
