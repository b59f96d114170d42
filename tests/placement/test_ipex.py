import sys

import pytest
import torch

from lightx2v_xpu.placement import ipex
from tests import tiny

NAME = "intel_extension_for_pytorch"


@pytest.mark.parametrize(
    ("version", "torch_version", "imported", "message"),
    [
        ("2.8.0", "2.8.0+cpu", True, "matches"),
        ("2.8.10+xpu", "2.8.0+xpu", True, "matches"),
        ("2.8.10+xpu", "2.13.0+xpu", False, "needs torch 2.8"),
        ("2.1.0", "2.10.0", False, "needs torch 2.1 "),
        ("2.8.0", "2.8.0+xpu", False, "different devices"),
    ],
)
def test_it_is_imported_only_beside_its_own_torch(tmp_path, monkeypatch, version, torch_version, imported, message):
    (tmp_path / f"{NAME}.py").touch()
    (record := tmp_path / f"{NAME}-{version}.dist-info").mkdir()
    (record / "METADATA").write_text(f"Name: {NAME}\nVersion: {version}\n")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(torch, "__version__", torch_version)
    monkeypatch.setattr(torch.version, "xpu", "20250101" if "xpu" in torch_version else None)
    monkeypatch.delitem(sys.modules, NAME, raising=False)
    ipex.import_if_usable()
    assert (sys.modules.pop(NAME, None) is not None) == imported
    assert message in ipex.status().message


def test_placement_imports_it(monkeypatch):
    calls = []
    monkeypatch.setattr(ipex, "import_if_usable", lambda: calls.append(1))
    tiny.load()
    assert calls
