"""What ComfyUI loads when this clone lies in its custom_nodes folder. The node is in lightx2v_xpu/comfyui."""

import os
import sys
from importlib import import_module
from importlib.machinery import PathFinder
from importlib.util import module_from_spec
from pathlib import Path
from typing import Any


def __getattr__(name: str) -> Any:
    """pytest imports this file too, so nothing happens until ComfyUI asks for the nodes."""
    if not name.startswith("NODE_"):
        raise AttributeError(name)
    clone = Path(__file__).parent
    os.environ.setdefault("LIGHTX2V_XPU_CACHE", str(clone / ".cache"))
    # Not through sys.path, where the clone's `tools`, `assets` and `training` would pass for other nodes' own.
    if "lightx2v_xpu" not in sys.modules:
        spec: Any = PathFinder.find_spec("lightx2v_xpu", [str(clone)])
        sys.modules[spec.name] = module_from_spec(spec)
        spec.loader.exec_module(sys.modules[spec.name])
    return getattr(import_module("lightx2v_xpu.comfyui"), name)
