"""What `doctor` finds, as data. The fields are the keys of its JSON."""

from dataclasses import dataclass, field
from typing import Any

FORMAT = 2


@dataclass
class KernelFindings:
    name: str
    build: str | None = None
    missing: str | None = None
    """Why it cannot run, and what to install."""
    passed: list[str] = field(default_factory=list)
    faults: dict[str, str] = field(default_factory=dict)
    seconds: dict[str, float] = field(default_factory=dict)
    """Of one typical call, by variant."""


@dataclass
class OperationFindings:
    name: str
    kernels: list[KernelFindings] = field(default_factory=list)
    torch_seconds: dict[str, float] = field(default_factory=dict)
    remembered: dict[str, str] = field(default_factory=dict)
    error: str | None = None


@dataclass
class VideoFindings:
    model: str
    preset: str
    stock_seconds: float | None = None
    seconds: float | None = None
    psnr: float | None = None
    """In dB against stock, unless the weights are random or the frames are the same."""
    same_frames: bool = False
    served: list[str] = field(default_factory=list)
    """The memory plan, and what each part did."""
    error: str | None = None


@dataclass
class DeviceFindings:
    device: str
    hardware: dict[str, Any] = field(default_factory=dict)
    operations: list[OperationFindings] = field(default_factory=list)
    videos: list[VideoFindings] = field(default_factory=list)
    error: str | None = None

    @property
    def healthy(self) -> bool:
        errors = (self.error, *(each.error for each in self.operations), *(each.error for each in self.videos))
        return not (any(errors) or any(kernel.faults for each in self.operations for kernel in each.kernels))


@dataclass
class Findings:
    versions: dict[str, str]
    intel_gpu: str | None
    """What to do about one that torch cannot use."""
    ipex: str
    devices: list[DeviceFindings] = field(default_factory=list)
    finished: bool = False
    """False in a report whose process ended early. The last entry is then what ended it."""
    format: int = FORMAT

    @property
    def healthy(self) -> bool:
        return not self.intel_gpu and all(each.healthy for each in self.devices)
