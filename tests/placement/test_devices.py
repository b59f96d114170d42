from types import SimpleNamespace

import pytest
import torch

from lightx2v_xpu.errors import UserError
from lightx2v_xpu.placement import devices
from lightx2v_xpu.placement.devices import GB


def card(name, gigabytes, **more):
    return SimpleNamespace(name=name, total_memory=gigabytes * GB, **more)


@pytest.fixture
def machine(monkeypatch, tmp_path):
    """Describe the GPUs that torch sees, and the PCI devices that the system lists."""

    def describe(xpu=(), cuda=(), pci=()):
        for module, cards in ((torch.xpu, xpu), (torch.cuda, cuda)):
            monkeypatch.setattr(module, "is_available", lambda cards=cards: bool(cards))
            monkeypatch.setattr(module, "device_count", lambda cards=cards: len(cards))
            monkeypatch.setattr(module, "get_device_properties", lambda device, cards=cards: cards[device.index])
        monkeypatch.setattr(devices, "PCI_DEVICES", tmp_path)
        for slot, (vendor, number, kind) in enumerate(pci):
            (tmp_path / str(slot)).mkdir()
            alias = f"pci:v0000{vendor}d0000{number}sv00001849sd00006020bc{kind}sc00i00\n"
            (tmp_path / str(slot) / "modalias").write_text(alias)

    return describe


@pytest.mark.parametrize(
    "cards",
    [
        [card("", 28, is_integrated_gpu=True), card("", 12, is_integrated_gpu=False)],
        [card("Intel(R) Arc(TM) 140V GPU (16GB)", 16), card("Intel(R) Arc(TM) B580 Graphics", 12)],
        [card("Intel(R) Arc(TM) B390 GPU", 28), card("Intel(R) Arc(TM) A750 Graphics", 8)],
    ],
)
def test_a_discrete_intel_card_comes_first(machine, cards):
    machine(xpu=cards, cuda=[card("other", 80)])
    assert devices.pick_device() == devices.pick_device("xpu") == torch.device("xpu:1")
    assert devices.pick_device("xpu:0") == torch.device("xpu:0")


def test_then_cuda_even_beside_an_unusable_intel_gpu(machine):
    machine(cuda=[card("other", 8)], pci=[("8086", "7D55", "03")])
    assert devices.pick_device() == torch.device("cuda:0")


@pytest.mark.parametrize(("build", "fix"), [(None, "`pip install .*/whl/xpu`"), ("20250101", "driver")])
def test_an_intel_gpu_that_torch_cannot_use_stops_the_run(machine, monkeypatch, build, fix):
    machine(pci=[("8086", "E20B", "03")])
    monkeypatch.setattr(torch.version, "xpu", build)
    for name in (None, "xpu"):
        with pytest.raises(UserError, match=f"Arc B-series.*{fix}"):
            devices.pick_device(name)
    assert devices.pick_device("cpu") == torch.device("cpu")


def test_old_graphics_and_other_devices_do_not(machine):
    machine(pci=[("8086", "3E92", "03"), ("8086", "7D1D", "12"), ("1002", "5601", "03")])
    assert devices.pick_device() == torch.device("cpu")


@pytest.mark.parametrize("name", ["gpu", "xpu:x", "cuda:-1", "cuda:1", "xpu", "meta"])
def test_a_device_that_is_not_there(machine, name):
    machine(cuda=[card("other", 8)])
    with pytest.raises(UserError, match=name):
        devices.pick_device(name)


@pytest.mark.parametrize(("free", "expected"), [(None, 11.5), (5, 6), (40, 11.5)], ids=["unknown", "busy", "stale"])
def test_device_memory(machine, monkeypatch, free, expected):
    def mem_get_info(device):
        if free is None:
            raise RuntimeError("The device does not support querying the available free memory")
        return free * GB, 12 * GB

    machine(xpu=[card("", 12)])
    monkeypatch.setattr(torch.xpu, "mem_get_info", mem_get_info)
    monkeypatch.setattr(torch.xpu, "memory_reserved", lambda device: GB)
    monkeypatch.setattr(torch.xpu, "get_per_process_memory_fraction", lambda device: 1.0, raising=False)
    assert devices.device_memory(torch.device("xpu:0")) == expected * GB
