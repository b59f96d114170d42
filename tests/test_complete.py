"""Elsewhere, a test skips when an optional part is missing. In CI, every such part must be there."""

import os
from importlib import import_module

import pytest
import torch

from lightx2v_xpu import backends
from lightx2v_xpu.backends import xe
from tools.xe import simulate, spirv

pytestmark = pytest.mark.skipif(not os.environ.get("CI"), reason="only CI installs everything")


@pytest.mark.parametrize("name", ["cpu", "triton"])
def test_the_kernel_runs_here(name):
    assert backends.get(name).missing(torch.device("cpu")) is None


@pytest.mark.parametrize("family", xe.FAMILIES)
def test_the_xe_twin_runs_here(family):
    assert xe.XeBackend(family).missing(torch.device("cpu")) is None


@pytest.mark.parametrize("tool", [spirv, simulate])
def test_the_xe_tool_runs_here(tool):
    assert tool.missing() is None


@pytest.mark.parametrize("module", ["comfy_kitchen", "gradio", "matplotlib", "optimum.quanto", "peft", "playwright"])
def test_the_extra_is_installed(module):
    assert import_module(module).__name__ == module
