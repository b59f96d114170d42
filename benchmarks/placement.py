"""Time the memory plans on full-size Wan pipelines with random weights, at 480x832 and 81 frames.

    python -m benchmarks.placement [CASE ...] [--small] [--backend NAME] [--preset NAME]

Each case prints one line of JSON. A step is one transformer pass, without guidance; its time is the
fastest after the first. The bf16 14B cases take 40 GB of host memory. `--small` runs the same code on toy sizes,
on any device. Without `--preset`, only attention is accelerated.
"""

import argparse
import contextlib
import functools
import json
import threading
import time
import traceback
from collections.abc import Callable, Iterator
from types import SimpleNamespace
from typing import Any

import diffusers
import psutil
import torch
from gguf import GGMLQuantizationType

import lightx2v_xpu
from benchmarks import random_wan
from lightx2v_xpu.bench.wan import Converter
from lightx2v_xpu.generation import Settings, generate
from lightx2v_xpu.integration.int8 import block_layers
from lightx2v_xpu.linear import Stored, adopt, quantise
from lightx2v_xpu.loading.forms import from_gguf
from lightx2v_xpu.placement import devices, offload, planning
from lightx2v_xpu.placement.devices import GB
from lightx2v_xpu.placement.place import placement_of
from lightx2v_xpu.presets import PRESETS

# name: (transformer, weights, steps, whether to decode, arguments of `place`)
RUNS: dict[str, tuple[str, str, int, bool, dict[str, Any] | None]] = {
    "uncapped": ("1.3b", "bf16", 3, True, {}),
    "12gb": ("1.3b", "bf16", 3, True, {"max_memory": 12}),
    "8gb": ("1.3b", "bf16", 3, True, {"max_memory": 8}),
    "model-offload": ("1.3b", "bf16", 3, False, {"max_memory": 8, "plan": "model-offload"}),
    "block-offload": ("1.3b", "bf16", 3, False, {"max_memory": 8, "plan": "block-offload"}),
    "step-down": ("1.3b", "bf16", 2, False, {}),
    "sequential": ("1.3b", "bf16", 3, False, None),
    "14b-int8": ("14b", "int8", 2, False, {"max_memory": 16}),
    "14b-gguf": ("14b", "gguf", 2, False, {"max_memory": 16}),
    "14b": ("14b", "bf16", 2, False, {"max_memory": 16}),
    "14b-sequential": ("14b", "bf16", 2, False, None),
}
HOST_GB = {"14b-int8": 32, "14b-gguf": 32, "14b": 64}
"""These cases are planned as on a machine with this much memory."""


class Bench:
    def __init__(self, args: argparse.Namespace) -> None:
        self.small, self.backend, self.device = args.small, args.backend, devices.pick_device(args.device)
        self.preset = args.preset
        self.gpu = None if self.device.type == "cpu" else torch.get_device_module(self.device)
        self.size: dict[str, Any] = {"frames": 5, "height": 64, "width": 96} if args.small else {}
        self.kept: tuple = (None, None)

    @functools.cached_property
    def parts(self) -> dict:
        return random_wan.other_parts(self.small, self.device)

    def pipeline(self, size: str, kind: str) -> diffusers.WanPipeline:
        """Only one transformer exists at a time, so that the host's peak is that of one pipeline."""
        if self.kept[0] != (size, kind):
            self.kept = None, None
            devices.release_cache(self.device)
            model = random_wan.empty_transformer("small" if self.small else size)
            forms = {"int8": quantise, "gguf": as_q8_0}
            convert = storing(model, forms[kind]) if kind in forms else lambda _, weight: weight
            random_wan.fill(model, torch.bfloat16, self.device, convert)
            self.kept = (size, kind), diffusers.WanPipeline(**self.parts, transformer=model)
        return self.kept[1]

    def run(self, name: str) -> dict:
        size, kind, steps, decode, options = RUNS[name]
        if self.gpu:
            self.gpu.set_per_process_memory_fraction(1.0, self.device)
        elif options is None:
            return {"skipped": "sequential offload needs a GPU"}
        pipe = self.pipeline(size, kind)
        offload.remove_hooks(pipe, self.device)
        vars(pipe).pop("_xpu_placement", None)
        pipe.vae.disable_tiling()
        if self.preset:
            pipe.enable_xpu_acceleration(self.preset, backend=self.backend)
        else:
            pipe.enable_xpu_sdp(backend=self.backend)
        with host_peak() as host, smaller_host(HOST_GB.get(name)):
            start = time.perf_counter()
            if options is None:
                pipe.enable_sequential_cpu_offload(device=self.device)
            else:
                lightx2v_xpu.place(pipe, self.device, size=(5, 64, 96) if self.small else None, **options)
            placing = time.perf_counter() - start
            if self.gpu and name == "step-down":  # As if another program took the memory after planning.
                devices.cap_memory(self.device, planning.estimate(pipe, 1, 16, 16).weights + GB // 2)
            devices.release_cache(self.device)
            if self.gpu:
                self.gpu.reset_peak_memory_stats(self.device)
            settings = Settings("a cat", steps=steps, guidance=1, **self.size)
            video = generate(pipe, settings, lambda *_: None, rescue=None, decode=decode)
        plan = placement.plan if (placement := placement_of(pipe)) else None
        needs = planning.estimate(pipe, *(video.metadata[key] for key in ("frames", "height", "width")))
        return {
            "plan": plan and plan._asdict(),
            "place_s": placing,
            "encode_and_first_step_s": video.step_seconds[0],
            "step_s": min(video.step_seconds[1:]),
            "decode_s": video.seconds - sum(video.step_seconds) if decode else None,
            "frames": video.frames.shape,
            "estimated_gb": plan and needs.peak(plan.name, plan.tiled) / GB,
            "allocated_gb": self.gpu and self.gpu.max_memory_allocated(self.device) / GB,
            "reserved_gb": self.gpu and self.gpu.max_memory_reserved(self.device) / GB,
            "host_gb": max(host) / GB,
            "backend": video.metadata["backend"],
        }


def storing(model: Any, form: Callable[[torch.Tensor], Stored]) -> Converter:
    """Give the blocks' projections a stored form as each is drawn, as loading does."""
    layers = {f"{name}.weight": layer for name, layer in block_layers(model).items()}

    def convert(name: str, weight: torch.Tensor) -> torch.Tensor:
        if name not in layers:
            return weight
        stored, layer = form(weight), adopt(layers[name])
        scale = None if stored.scale is None else stored.scale.cpu()
        layer.store(stored._replace(data=stored.data.cpu(), scale=scale), weight.dtype)
        return layer.weight

    return convert


def as_q8_0(weight: torch.Tensor) -> Stored:
    """GGUF's form with an fp16 scale and then int8 in each 32 values."""
    groups = weight.float().unflatten(1, (-1, 32))
    scale = groups.abs().amax(-1, keepdim=True) / 127
    packed = torch.cat([scale.half().view(torch.int8), (groups / scale).round().to(torch.int8)], -1)
    data = packed.flatten(1).view(torch.uint8).cpu().numpy()
    return from_gguf(SimpleNamespace(data=data, tensor_type=GGMLQuantizationType.Q8_0))


@contextlib.contextmanager
def host_peak() -> Iterator[list[int]]:
    """Samples of this process's resident memory."""
    process, done = psutil.Process(), threading.Event()
    samples = [process.memory_info().rss]

    def sample() -> None:
        while not done.wait(0.25):
            samples.append(process.memory_info().rss)

    threading.Thread(target=sample, daemon=True).start()
    try:
        yield samples
    finally:
        done.set()


@contextlib.contextmanager
def smaller_host(gigabytes: int | None) -> Iterator[None]:
    """Show the planner only what a smaller machine would have left."""
    real = devices.host_memory
    if gigabytes:
        devices.host_memory = lambda: gigabytes * GB - psutil.Process().memory_info().rss
    try:
        yield
    finally:
        devices.host_memory = real


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("cases", nargs="*", metavar="CASE", help=f"default: {' '.join(RUNS)}")
    parser.add_argument("--small", action="store_true")
    parser.add_argument("--device")
    parser.add_argument("--backend")
    parser.add_argument("--preset", choices=PRESETS)
    args = parser.parse_args()
    bench, failures = Bench(args), 0
    print(json.dumps({"device": devices.device_name(bench.device), "torch": torch.__version__}), flush=True)
    for name in args.cases or RUNS:
        start = time.perf_counter()
        try:
            result = bench.run(name)
        except Exception as error:
            traceback.print_exc(limit=-8)
            result, failures = {"error": repr(error)[:300]}, failures + 1
        line = json.dumps({"case": name, **result, "case_s": time.perf_counter() - start})
        print(json.dumps(json.loads(line, parse_float=lambda text: float(f"{float(text):.4g}"))), flush=True)
    return failures


if __name__ == "__main__":
    raise SystemExit(main())
