"""The findings, for reading."""

from collections.abc import Iterator
from itertools import groupby
from operator import attrgetter

from lightx2v_xpu.cache import cache_folder
from lightx2v_xpu.choice.chooser import LEAD
from lightx2v_xpu.doctor.findings import DeviceFindings, Findings, KernelFindings, VideoFindings


def lines(findings: Findings) -> Iterator[str]:
    yield from (f"{name:<15}{version}" for name, version in findings.versions.items())
    yield f"{'IPEX':<15}{findings.ipex}"
    if findings.intel_gpu:
        yield f"\n{findings.intel_gpu}"
    for device in findings.devices:
        facts = (str(value) if key == "name" else f"{key} {value}" for key, value in device.hardware.items())
        yield f"\n{device.device}: {', '.join(facts)}"
        yield from (f"  {line}" for line in _device(device))


def _device(device: DeviceFindings) -> Iterator[str]:
    if device.error:
        yield f"It could not be examined: {device.error}"
    for operation in device.operations:
        if operation.error or operation.kernels:
            yield operation.name + (f" could not be examined: {operation.error}" if operation.error else "")
        for kernel in operation.kernels:
            first, *more = _kernel(kernel, operation.torch_seconds)
            yield f"  {kernel.name:<11} {first}"
            yield from (f"{'':<14}{line}" for line in more)
    for model, videos in groupby(device.videos, attrgetter("model")):
        yield model
        yield from (f"  {video.preset:<11} {_video(video)}" for video in videos)
    if saved := [(each.name, *entry) for each in device.operations for entry in each.remembered.items()]:
        yield f"Saved in {cache_folder()} (`doctor --reset` has them measured again):"
        yield from (f"  {name} {question} -> {answer}" for name, question, answer in saved)


def _kernel(kernel: KernelFindings, pytorch: dict[str, float]) -> Iterator[str]:
    if kernel.missing:
        yield f"out: {kernel.missing}"
        return
    checks = f"{len(kernel.passed)} checks passed, {len(kernel.faults)} failed ({kernel.build})"
    yield checks if kernel.passed or kernel.faults else "PyTorch's own operations, checked as they are timed"
    yield from (f"{variant}: out, because {fault}" for variant, fault in kernel.faults.items())
    for variant, seconds in kernel.seconds.items():
        comparison = ""
        if variant in pytorch:
            ratio = pytorch[variant] / seconds
            verdict = "" if ratio > LEAD else ": no faster, so passed over at this size"
            comparison = f", {ratio:.2f}x PyTorch{verdict}"
        yield f"{variant}: {seconds * 1000:.3g} ms{comparison}"


def _video(video: VideoFindings) -> str:
    if video.error or not (video.seconds and video.stock_seconds):
        return f"failed: {video.error}"
    likeness = ", the same frames" if video.same_frames else f", PSNR {video.psnr:.1f} dB" if video.psnr else ""
    return f"{video.seconds:.1f} s, {video.stock_seconds / video.seconds:.2f}x stock{likeness}"
