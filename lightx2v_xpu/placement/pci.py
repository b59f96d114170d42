"""Intel's GPUs by PCI device ID, and those that the operating system lists.

The Makefile runs this file before anything is installed, so it imports from the standard library only.
"""

import contextlib
import re
import sys
from pathlib import Path
from typing import NamedTuple

DEVICES = Path("/sys/bus/pci/devices")
WINDOWS_ADAPTERS = r"SYSTEM\CurrentControlSet\Control\Class\{4d36e968-e325-11ce-bfc1-08002be10318}"


class Family(NamedTuple):
    name: str
    integrated: bool
    largest_allocation: int | None = None
    """The driver's limit on one tensor, where that is less than the memory (gfx_core_helper_base.inl)."""


LIMIT_OF_32_BITS = 2**32 - 2**13
# By the ID's high byte, from devices_base.inl in Intel's compute-runtime. torch supports none from before Arc.
FAMILIES = {
    0x0B: Family("Data Center GPU Max", integrated=False),
    0x67: Family("Crescent Island", integrated=False),
    0xE2: Family("Arc B-series", integrated=False),
    **dict.fromkeys((0x4F, 0x56), Family("Arc A-series", integrated=False, largest_allocation=LIMIT_OF_32_BITS)),
    0x7D: Family("Meteor Lake or Arrow Lake", integrated=True, largest_allocation=LIMIT_OF_32_BITS),
    0x64: Family("Lunar Lake", integrated=True),
    0xB0: Family("Panther Lake", integrated=True),
    0xFD: Family("Wildcat Lake", integrated=True),
    0xD7: Family("Nova Lake", integrated=True),
}


def family(device_id: int) -> Family | None:
    return FAMILIES.get(device_id >> 8)


def supported_gpu() -> str | None:
    """The family of a GPU in this machine that torch's XPU build can use."""
    return next((found.name for found in map(family, _display_ids()) if found), None)


def _display_ids() -> list[int]:
    ids = []
    if sys.platform == "win32":
        import winreg

        for index in range(16):
            with (
                contextlib.suppress(OSError),
                winreg.OpenKey(winreg.HKEY_LOCAL_MACHINE, rf"{WINDOWS_ADAPTERS}\{index:04}") as key,
            ):
                ids += re.findall(r"ven_8086&dev_(\w{4})", winreg.QueryValueEx(key, "MatchingDeviceId")[0].lower())
    for alias in DEVICES.glob("*/modalias"):
        ids += re.findall(r"pci:v00008086d0000(\w{4})\w*bc03", alias.read_text())
    return [int(number, 16) for number in ids]


if __name__ == "__main__":
    print(supported_gpu() or "")
