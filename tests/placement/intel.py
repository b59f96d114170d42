"""A machine with the GPUs of one's choice, which behave as torch's and Intel's sources say."""

import inspect
from dataclasses import dataclass
from functools import cache
from types import SimpleNamespace

import torch

from lightx2v_xpu.placement import devices
from lightx2v_xpu.placement.devices import GB

XPU = torch.device("xpu", 0)
ALDER_LAKE, BATTLEMAGE = 0x300C00000, 0x500400400


def card(name, gigabytes, **more):
    usual = {"architecture": BATTLEMAGE, "sub_group_sizes": [16, 32]}
    return SimpleNamespace(name=name, total_memory=gigabytes * GB, **usual | more)


@dataclass
class Driver:
    host: int = 64 * GB
    free: int | None = None
    reserved: int = 0
    share: float = 1.0
    mirrored: bool = False
    current: torch.device = XPU
    cached: int = 0

    def mem_get_info(self, device):
        if self.free is None:
            raise RuntimeError("The device does not support querying the available free memory")
        return self.free, torch.xpu.get_device_properties(device).total_memory


def describe(monkeypatch, folder, xpu=(), cuda=(), pci=()):
    """Have torch see these GPUs, and the system list the PCI devices in `pci`: (vendor, device, class)."""
    driver, zeros = Driver(), torch.zeros

    def allocate(size, *more, device=None, **options):
        if getattr(device, "type", None) != "xpu":
            return zeros(size, *more, device=device, **options)
        driver.cached += size
        return None

    for module, cards in ((torch.xpu, xpu), (torch.cuda, cuda)):
        monkeypatch.setattr(module, "is_available", lambda cards=cards: bool(cards))
        monkeypatch.setattr(module, "device_count", lambda cards=cards: len(cards))
        monkeypatch.setattr(module, "get_device_properties", lambda device, cards=cards: cards[device.index])
    functions = {
        "mem_get_info": driver.mem_get_info,
        "memory_reserved": lambda device: driver.reserved + driver.cached,
        "get_per_process_memory_fraction": lambda device: driver.share,
        "set_per_process_memory_fraction": lambda share, device: setattr(driver, "share", share),
        "set_device": lambda device: setattr(driver, "current", device),
        "empty_cache": lambda: setattr(driver, "cached", 0),
        "synchronize": lambda device: None,
    }
    for name, function in functions.items():
        monkeypatch.setattr(torch.xpu, name, function, raising=False)
    monkeypatch.setattr(torch, "zeros", allocate)
    monkeypatch.setattr(devices, "host_memory", lambda: driver.host - driver.mirrored * driver.cached)
    monkeypatch.setattr(devices, "_caps", {})
    monkeypatch.setattr(devices, "_mirrored", cache(inspect.unwrap(devices._mirrored)))
    monkeypatch.setattr(devices.pci, "DEVICES", folder)
    for slot, (vendor, number, kind) in enumerate(pci):
        (folder / str(slot)).mkdir()
        (folder / str(slot) / "modalias").write_text(
            f"pci:v0000{vendor}d0000{number}sv00001849sd00006020bc{kind}sc00i00\n"
        )
    return driver
