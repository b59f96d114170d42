"""Check and time every kernel of every operation afresh, and make a short video with each preset."""

import logging
import platform
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pkgutil import resolve_name
from typing import Any

import psutil
import torch

from lightx2v_xpu.cache import cache_folder
from lightx2v_xpu.choice import TORCH, machine
from lightx2v_xpu.choice.chooser import Chooser, undisturbed
from lightx2v_xpu.doctor.findings import DeviceFindings, Findings, KernelFindings, OperationFindings, VideoFindings
from lightx2v_xpu.doctor.videos import makers
from lightx2v_xpu.errors import explain
from lightx2v_xpu.placement import devices, ipex
from lightx2v_xpu.presets import PRESETS

log = logging.getLogger(__name__)

OPERATIONS = (
    "attention.dispatch.check:ATTENTION",
    "attention.sparse.check:SPARSE",
    "linear.dispatch:INT8",
    "integration.wan_block:WAN_BLOCK",
    "decoder.forms:WAN",
)
"""By name, so that one which cannot be imported is a finding like any other."""
LIBRARIES = ("diffusers", "transformers", "accelerate", "gradio", "intel-sycl-rt")


def examine(
    chosen: list[torch.device],
    *,
    full: bool = False,
    reset: bool = False,
    videos: bool = False,
    on_progress: Callable[[Findings], object] = lambda findings: None,
) -> Findings:
    """Saved choices are shown, and go only with `reset`. Videos are made on the first device.

    `on_progress` is called as each stage begins, since a driver may end the process in any of them.
    """
    system = {"python": platform.python_version(), "system": platform.platform()}
    versions = machine.versions() | machine.installed(*LIBRARIES) | system
    findings = Findings(
        versions, devices.unusable_intel_gpu() or devices.unsupported_intel_gpu(), ipex.status().message
    )

    @contextmanager
    def stage[F: (DeviceFindings, OperationFindings, VideoFindings)](among: list[F], found: F) -> Iterator[F]:
        among.append(found)
        on_progress(findings)
        try:
            yield found
        except Exception as error:  # A broken driver is a finding.
            found.error = explain(error) or f"{type(error).__name__}: {error}"

    for device in chosen:
        with stage(findings.devices, DeviceFindings(str(device))) as here:
            for saved in cache_folder().glob(f"choices/{device.type}-*.json") if reset else ():
                saved.unlink()
            here.hardware = _hardware(device)
            for name in OPERATIONS:
                with stage(here.operations, OperationFindings(name)) as found, undisturbed(device):
                    _examine(found, Chooser(resolve_name(f"lightx2v_xpu.{name}"), device), full)
            for model, make in makers(device).items() if videos and device == chosen[0] else ():
                for preset in PRESETS:
                    with stage(here.videos, VideoFindings(model, preset)) as video:
                        log.info("Timing %s, with the preset %s and stock", model, preset)
                        make(video)
    findings.finished = True
    return findings


def _hardware(device: torch.device) -> dict[str, Any]:
    facts: dict[str, Any] = {**machine.hardware(device)}
    if device.type == "cpu":
        return facts | {"threads": torch.get_num_threads(), "memory_mb": psutil.virtual_memory().total >> 20}
    if number := getattr(torch.get_device_module(device).get_device_properties(device), "device_id", None):
        facts["id"] = hex(number)
    facts["uses_host_memory"] = devices.uses_host_memory(device)
    return facts | {"usable_mb": devices.device_memory(device) >> 20}


def _examine(found: OperationFindings, chooser: Chooser[Any, Any], full: bool) -> None:
    operation, device = chooser.operation, chooser.device
    found.name, found.remembered = operation.name, chooser.remembered()
    usable = {name: KernelFindings(name, kernel.describe(device)) for name, kernel in chooser.kernels.items()}
    found.kernels = [*usable.values(), *(KernelFindings(name, missing=why) for name, why in chooser.missing.items())]
    for variant, trial in operation.examples(device, full):
        label = str(variant).removeprefix("torch.")
        for name, kernel in chooser.kernels.items():
            if not operation.takes(kernel, variant, device):
                continue
            if fault := chooser.run_check(name, variant).fault:
                usable[name].faults[label] = fault
            else:
                usable[name].passed.append(label)
        if trial and (names := [name for name in usable if label not in usable[name].faults]):
            standings = trial([*names, TORCH])
            for name in names:
                if name in standings.faults:
                    usable[name].faults[f"{label}, at a typical size"] = str(standings.faults[name].fault)
                elif name in standings.seconds:
                    usable[name].seconds[label] = standings.seconds[name]
            if TORCH in standings.seconds:
                found.torch_seconds[label] = standings.seconds[TORCH]
