"""What this machine has, and how each back end fares on it."""

import platform
from collections.abc import Iterator
from dataclasses import dataclass, field

import torch

from lightx2v_xpu import backends
from lightx2v_xpu.attention import dispatch
from lightx2v_xpu.attention.dispatch.check import ATTENTION, CANDIDATES
from lightx2v_xpu.attention.dispatch.kinds import Variant
from lightx2v_xpu.attention.dispatch.probe import flops, typical
from lightx2v_xpu.backends.contract import DTYPES, Backend
from lightx2v_xpu.choice import machine
from lightx2v_xpu.choice.chooser import LEAD, Chooser, undisturbed
from lightx2v_xpu.placement import ipex
from lightx2v_xpu.placement.devices import unusable_intel_gpu

FORMAT = 1
LIBRARIES = ("diffusers", "transformers", "accelerate", "peft", "torchao", "gradio", "intel-sycl-rt")
HEAD_DIM = 128


@dataclass
class BackendFindings:
    name: str
    variant: str | None = None
    missing: str | None = None
    """Why it cannot run, and what to install."""
    passed: list[str] = field(default_factory=list)
    faults: dict[str, str] = field(default_factory=dict)
    tflops: dict[str, float] = field(default_factory=dict)
    """By dtype, on unmasked self-attention."""


@dataclass
class DeviceFindings:
    device: str
    hardware: dict[str, str | int] = field(default_factory=dict)
    backends: list[BackendFindings] = field(default_factory=list)
    cache: str | None = None
    remembered: dict[str, str] = field(default_factory=dict)
    error: str | None = None


@dataclass
class Findings:
    versions: dict[str, str]
    intel_gpu: str | None
    """What to do about one that torch cannot use."""
    ipex: str
    devices: list[DeviceFindings]
    format: int = FORMAT

    @property
    def healthy(self) -> bool:
        faulty = any(each.error or any(backend.faults for backend in each.backends) for each in self.devices)
        return not (self.intel_gpu or faulty)


def present_devices() -> list[torch.device]:
    gpus = [(kind, index) for kind in ("xpu", "cuda") for index in range(torch.get_device_module(kind).device_count())]
    return [*(torch.device(*gpu) for gpu in gpus), torch.device("cpu")]


def examine(devices: list[torch.device], *, full: bool = False, reset: bool = False) -> Findings:
    """Check and time each back end afresh. Saved choices are shown, and change only with `reset`."""
    system = {"python": platform.python_version(), "system": platform.platform()}
    found = [DeviceFindings(str(device)) for device in devices]
    for device, findings in zip(devices, found, strict=True):
        try:
            with undisturbed(device):
                _examine_device(findings, Chooser(ATTENTION, device), full, reset)
        except Exception as error:  # A broken driver is a finding.
            findings.error = f"{type(error).__name__}: {error}"
    versions = machine.versions() | machine.installed(*LIBRARIES) | system
    return Findings(versions, unusable_intel_gpu(), ipex.status().message, found)


def _variants(dtype: torch.dtype, full: bool, int8: bool) -> list[Variant]:
    plain = Variant(dtype, HEAD_DIM)
    if not full:
        return [plain]
    return [
        *(plain._replace(head_dim=head_dim) for head_dim in (HEAD_DIM, 64, 72, 256)),
        plain._replace(mask=torch.bool),
        plain._replace(mask=torch.bool, dense=True),
        plain._replace(mask=dtype, dense=True, causal=True),
        plain._replace(listed=True),
        *([plain._replace(listed=True, int8=True)] if int8 else []),
    ]


def _examine_device(findings: DeviceFindings, chooser: Chooser[Backend, Variant], full: bool, reset: bool) -> None:
    device = chooser.device
    if reset:
        chooser.store.path.unlink(missing_ok=True)
    findings.hardware = machine.hardware(device)
    findings.cache, findings.remembered = str(chooser.store.path), chooser.remembered()
    usable = {name: BackendFindings(name, backends.get(name).describe(device)) for name in (*chooser.kernels, "torch")}
    findings.backends = [
        usable.get(name) or BackendFindings(name, missing=chooser.missing.get(name) or _not_for_here(name))
        for name in dict.fromkeys((*chooser.kernels, *backends.NAMES))
    ]
    for dtype in DTYPES:
        for name in chooser.kernels:
            for variant in _variants(dtype, full, backends.get(name).takes_int8(device)):
                if fault := chooser.run_check(name, variant).fault:
                    usable[name].faults[str(variant)] = fault
                else:
                    usable[name].passed.append(str(variant))
        plain = Variant(dtype, HEAD_DIM)
        call = typical(plain, device)
        standings = dispatch.race([name for name in usable if str(plain) not in usable[name].faults], call)
        for name, verdict in standings.faults.items():
            usable[name].faults[f"{plain}, {call.q.shape[1]} tokens"] = str(verdict.fault)
        for name, seconds in standings.seconds.items():
            usable[name].tflops[str(dtype).removeprefix("torch.")] = flops(call) / seconds / 1e12


def _not_for_here(name: str) -> str:
    kinds = [kind for kind, names in CANDIDATES.items() if name in names]
    return f"it is for {' and '.join(kinds)} devices" if kinds else "it runs only when named"


def lines(findings: Findings) -> Iterator[str]:
    yield from (f"{name:<15}{version}" for name, version in findings.versions.items())
    yield f"{'IPEX':<15}{findings.ipex}"
    if findings.intel_gpu:
        yield f"\n{findings.intel_gpu}"
    for device in findings.devices:
        facts = (str(value) if key == "name" else f"{key} {value}" for key, value in device.hardware.items())
        yield f"\n{device.device}: {', '.join(facts)}"
        if device.error:
            yield f"  It could not be examined: {device.error}"
        pytorch = next((backend.tflops for backend in device.backends if backend.name == "torch"), {})
        for backend in device.backends:
            first, *more = _backend_lines(backend, pytorch)
            yield f"  {backend.name:<8}{first}"
            yield from (f"{'':<10}{line}" for line in more)
        if device.remembered:
            yield f"  Saved in {device.cache} (`doctor --reset` has them measured again):"
            yield from (f"    {question} -> {answer}" for question, answer in device.remembered.items())


def _backend_lines(backend: BackendFindings, pytorch: dict[str, float]) -> Iterator[str]:
    if backend.missing:
        yield f"out: {backend.missing}"
        return
    if backend.name == "torch":
        yield "PyTorch's SDPA"
    else:
        yield f"{backend.variant}: {len(backend.passed)} checks passed, {len(backend.faults)} failed"
    yield from (f"{variant}: out, because {fault}" for variant, fault in backend.faults.items())
    for dtype, tflops in backend.tflops.items():
        comparison = ""
        if backend.name != "torch" and dtype in pytorch:
            ratio = tflops / pytorch[dtype]
            verdict = "" if ratio > LEAD else ": no faster, so passed over at this size"
            comparison = f", {ratio:.2f}x PyTorch{verdict}"
        yield f"{dtype}: {tflops:.3g} TFLOP/s{comparison}"
