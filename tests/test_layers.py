"""The layers in CONTRIBUTING.md."""

import ast
from pathlib import Path

import pytest

PACKAGE = Path(__file__).parents[1] / "lightx2v_xpu"
LAYERS = [
    {"cli"},
    {"ui", "bench", "comfyui", "doctor"},
    {"generation"},
    {"loading"},
    {"placement"},
    {"integration", "families", "diffusers"},
    {"attention", "linear", "steps", "decoder"},
    {"choice"},
    {"backends"},
]


def imported(path):
    """Each library, and each part of the package, that a file imports."""
    for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
        if isinstance(node, (ast.Import, ast.ImportFrom)):
            prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
            yield from ((prefix + alias.name).removeprefix("lightx2v_xpu.").partition(".")[0] for alias in node.names)


@pytest.mark.parametrize("depth", range(1, len(LAYERS)))
def test_imports_point_down(depth):
    above = set().union(*LAYERS[:depth])
    paths = [path for path in PACKAGE.rglob("*.py") if Path(path.relative_to(PACKAGE).parts[0]).stem in LAYERS[depth]]
    assert paths
    assert [(path, name) for path in paths for name in imported(path) if name in above] == []
