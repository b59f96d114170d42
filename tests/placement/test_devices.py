import sys
from contextlib import nullcontext
from functools import partial
from types import SimpleNamespace
from unittest import mock

import pytest
import torch

from lightx2v_xpu.errors import UserError
from lightx2v_xpu.placement import devices, pci
from lightx2v_xpu.placement.devices import GB
from tests.placement.intel import ALDER_LAKE, XPU, card, describe


@pytest.fixture
def machine(monkeypatch, tmp_path):
    return partial(describe, monkeypatch, tmp_path)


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


def test_so_does_one_that_is_counted_but_cannot_be_opened(machine, monkeypatch):
    machine(xpu=[card("B580", 12)], pci=[("8086", "E20B", "03")])
    monkeypatch.setattr(torch.version, "xpu", "20260101")
    monkeypatch.setattr(torch.xpu, "get_device_properties", mock.Mock(side_effect=RuntimeError("No XPU devices")))
    with pytest.raises(UserError, match="install Intel's current graphics driver"):
        devices.pick_device()


def test_old_graphics_and_other_devices_do_not(machine):
    machine(pci=[("8086", "3E92", "03"), ("8086", "7D1D", "12"), ("1002", "5601", "03")])
    assert devices.pick_device() == torch.device("cpu")


@pytest.mark.parametrize("name", ["gpu", "xpu:x", "cuda:-1", "cuda:1", "xpu", "meta"])
def test_a_device_that_is_not_there(machine, name):
    machine(cuda=[card("other", 8)])
    with pytest.raises(UserError, match=name):
        devices.pick_device(name)


@pytest.mark.parametrize("number", ["FD80", "D740", "B080", "64A0", "7D55", "56A0", "4F80", "E211", "0BD5"])
def test_every_family_since_arc_is_noticed(machine, number):
    machine(pci=[("8086", number, "03")])
    assert "without support" in devices.unusable_intel_gpu()


def test_windows_lists_its_adapters_in_the_registry(machine, monkeypatch):
    def open_key(_, path):
        if not path.endswith("0001"):
            raise FileNotFoundError(path)
        return nullcontext()

    machine()
    registry = SimpleNamespace(
        HKEY_LOCAL_MACHINE=0, OpenKey=open_key, QueryValueEx=lambda *_: (r"PCI\VEN_8086&DEV_56A0&SUBSYS_10208086", 1)
    )
    monkeypatch.setitem(sys.modules, "winreg", registry)
    monkeypatch.setattr(pci, "sys", SimpleNamespace(platform="win32"))
    assert pci.supported_gpu() == "Arc A-series"


def test_graphics_that_torch_lists_but_does_not_support(machine, caplog):
    iris = card("Intel(R) Iris(R) Xe Graphics", 14, architecture=ALDER_LAKE, device_id=0x46A6)
    machine(xpu=[iris], pci=[("8086", "46A6", "03")])
    assert devices.pick_device() == torch.device("cpu")
    assert devices.present_devices() == [torch.device("cpu")]
    (line,) = caplog.messages
    assert "does not support Intel(R) Iris(R) Xe Graphics: it needs an Arc card" in line
    with pytest.raises(UserError, match=r"Iris.*--device cpu"):
        devices.pick_device("xpu")
    assert devices.pick_device("xpu:0") == XPU
    machine(xpu=[iris], cuda=[card("other", 8)])
    assert devices.pick_device() == torch.device("cuda:0")


def test_a_gpu_that_is_newer_than_sycl_is_used(machine):
    machine(xpu=[card("Intel(R) Graphics", 14, architecture=0x9900000000000000)])
    assert devices.pick_device() == XPU


@pytest.mark.parametrize(
    ("name", "more", "integrated"),
    [
        ("Intel(R) Arc(TM) Pro B390 GPU", {}, True),
        ("Intel(R) Arc(TM) Pro B60 Graphics", {}, False),
        ("Intel(R) Arc(TM) Pro A60M Graphics", {}, False),
        ("Intel(R) Graphics [0xe211]", {}, False),
        ("Intel(R) Graphics [0x7d67]", {}, True),
        ("Intel(R) Graphics", {"device_id": 0xE211}, False),
        ("Intel(R) Graphics", {"device_id": 0xFD80}, True),
    ],
)
def test_integrated_or_not_when_torch_does_not_say(machine, name, more, integrated):
    machine(xpu=[card(name, 12, **more)])
    assert devices.is_integrated(XPU) == integrated


@pytest.mark.parametrize(
    ("more", "limited"),
    [
        ({"device_id": 0x56A0}, True),
        ({"device_id": 0x7D51}, True),
        ({"device_id": 0xE20B}, False),
        ({"sub_group_sizes": [8, 16, 32]}, True),
        ({}, False),
    ],
)
def test_the_limit_on_one_allocation(machine, more, limited):
    machine(xpu=[card("", 16, **more)])
    assert devices.largest_allocation(XPU) == (4 * GB - 8192 if limited else None)


@pytest.mark.parametrize(("free", "expected"), [(None, 11), (5, 5.75), (12, 11)], ids=["unknown", "busy", "all free"])
def test_device_memory(machine, free, expected):
    gpu = machine(xpu=[card("B580", 12)])
    gpu.free, gpu.reserved = free and free * GB, GB
    assert devices.device_memory(XPU) == expected * GB


def test_an_integrated_gpu_has_only_what_the_host_can_spare(machine):
    gpu = machine(xpu=[card("", 30, is_integrated_gpu=True)])
    gpu.host, gpu.reserved = 10 * GB, 2 * GB
    assert devices.device_memory(XPU) == 11 * GB
    assert devices.device_memory(XPU, on_host=3 * GB) == 14 * GB


@pytest.mark.parametrize("mirrored", [False, True])
def test_so_has_a_card_whose_driver_keeps_a_copy_on_the_host(machine, mirrored):
    gpu = machine(xpu=[card("B580", 24)])
    gpu.host, gpu.mirrored = 10 * GB, mirrored
    assert devices.uses_host_memory(XPU) == mirrored
    assert devices.device_memory(XPU) == (9 if mirrored else 23) * GB


def test_our_cap_can_rise_again_but_never_past_the_programs_own(machine):
    gpu = machine(xpu=[card("B580", 12)])
    gpu.share = 0.75
    devices.cap_memory(XPU, 3 * GB)
    assert (gpu.share, devices.device_memory(XPU)) == (0.25, 9 * GB)
    devices.cap_memory(XPU, 6 * GB)
    assert devices.device_memory(XPU) == 9 * GB
    gpu.share = 0.125
    assert devices.device_memory(XPU) == 1.5 * GB
