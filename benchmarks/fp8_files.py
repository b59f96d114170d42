"""Make a 4-step 480p video with Wan 2.2 A14B from scaled fp8 files of the real size, with random weights.

    python -m benchmarks.fp8_files FOLDER [--small] [--preset NAME ...]

The files, 37 GB, are written to FOLDER unless they are there: two experts, a rank-64 LoRA for each, umt5 and the VAE.
They are loaded with no model named, under a cap of 12 GB on the device. The host's cap of 30 GB is what the planner is
told, and the run fails if its anonymous memory passes it. Each preset makes two videos, and prints a line of JSON for
each. Files that were just written are in the page cache, so the times leave out the disk. Linux only.
"""

import argparse
import json
import multiprocessing
import os
import re
import threading
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

os.environ["HF_HUB_OFFLINE"] = "1"

import torch
from diffusers import AutoencoderKLWan, WanTransformer3DModel
from safetensors.torch import save_file
from sentencepiece.sentencepiece_model_pb2 import ModelProto  # type: ignore[attr-defined]
from torch import Tensor, nn
from transformers import UMT5Config, UMT5EncoderModel

from lightx2v_xpu.bench import wan
from lightx2v_xpu.generation import Lora, Settings, generate, load_pipeline
from lightx2v_xpu.loading.components import weightless
from lightx2v_xpu.placement import devices
from lightx2v_xpu.placement.devices import GB
from lightx2v_xpu.placement.place import placement_of

DEVICE_GB, HOST_GB, RANK = 12, 30, 64
EXPERTS = {"transformer": "high_noise", "transformer_2": "low_noise"}
FP8 = torch.float8_e4m3fn


def scaled_fp8(model: Any, device: torch.device) -> dict[str, Tensor]:
    """ComfyUI's older form: each linear layer in fp8 with one scale, and the rest in fp16."""
    tensors = {"scaled_fp8": torch.zeros(2, dtype=FP8)}

    def keep(name: str, weight: Tensor) -> Tensor:
        layer = name.removesuffix(".weight")
        if layer != name and isinstance(model.get_submodule(layer), nn.Linear):
            scale = weight.abs().max() / torch.finfo(FP8).max
            tensors.update({name: (weight / scale).to(FP8).cpu(), f"{layer}.scale_weight": scale.cpu()})
        else:
            tensors[name] = weight.half().cpu()
        return weight.to("meta")

    wan.fill(model, torch.float32, device, keep)
    return tensors


def lora(model: Any) -> dict[str, Tensor]:
    """As the distilled ones: factors for the linear layers, and differences for the biases and norms."""
    tensors = {}
    for name, weight in model.named_parameters():
        layer, _, leaf = f"transformer.{name}".rpartition(".")
        if weight.ndim == 2:
            tensors[f"{layer}.lora_down.weight"] = torch.randn(RANK, weight.shape[1]) * 0.01
            tensors[f"{layer}.lora_up.weight"] = torch.randn(len(weight), RANK) * 0.01
        elif weight.ndim == 1:
            tensors[f"{layer}.{'diff_b' if leaf == 'bias' else 'diff'}"] = torch.randn(len(weight)) * 0.01
    return {name: tensor.half() for name, tensor in tensors.items()}


def vocabulary() -> Tensor:
    model = ModelProto()
    for piece, kind in [("<pad>", 3), ("</s>", 3), ("<unk>", 2), *((letter, 1) for letter in "▁abcdefghijklmnopqrst")]:
        model.pieces.add(piece=piece, score=-1, type=kind)
    return torch.tensor(list(model.SerializeToString()), dtype=torch.uint8)


def write(file: Path, small: bool, device: torch.device) -> None:
    if file.stem == "vae":
        tensors = AutoencoderKLWan(base_dim=4 if small else 96).bfloat16().state_dict()
    elif file.stem == "umt5":
        encoder = weightless(UMT5EncoderModel, UMT5Config(**wan.UMT5_SMALL if small else wan.UMT5_XXL))
        tensors = scaled_fp8(encoder, device) | {"spiece_model": vocabulary()}
    else:
        model = weightless(WanTransformer3DModel, wan.MODELS["small" if small else "14b"])
        tensors = lora(model) if "lora" in file.stem else scaled_fp8(model, device)
    save_file(tensors, partial := file.with_suffix(".partial"))
    partial.replace(file)


def anonymous() -> int:
    """Bytes that no file backs, pinned ones included. Sandboxed kernels give them only for each mapping."""
    found = re.findall(r"Rss(?:Anon|Shmem):\s+(\d+)", Path("/proc/self/status").read_text())
    return 1024 * sum(map(int, found or re.findall(r"Anonymous:\s+(\d+)", Path("/proc/self/smaps").read_text())))


def show(**figures: Any) -> None:
    print(json.dumps(json.loads(json.dumps(figures), parse_float=lambda text: round(float(text), 2))), flush=True)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--small", action="store_true", help="the same code on toy sizes, on any device")
    parser.add_argument("--preset", nargs="+", default=["exact"])
    parser.add_argument("--videos", type=int, default=2, help="for each preset; the first is cold")
    parser.add_argument("--device")
    args = parser.parse_args()
    device, start = devices.pick_device(args.device), time.perf_counter()
    stems = [*EXPERTS.values(), "umt5", "vae", *(f"lora_{each}" for each in EXPERTS.values())]
    files = {stem: args.folder / f"{stem}.safetensors" for stem in stems}
    args.folder.mkdir(parents=True, exist_ok=True)
    # In other processes, so that this one's memory is the loader's alone.
    workers = max(min(devices.host_memory() // (20 * GB), len(files)), 1)
    with ProcessPoolExecutor(workers, multiprocessing.get_context("spawn")) as pool:
        for job in [pool.submit(write, file, args.small, device) for file in files.values() if not file.exists()]:
            job.result()
    sizes = {stem: file.stat().st_size / GB for stem, file in files.items()}
    show(device=devices.device_name(device), torch=torch.__version__, write_s=time.perf_counter() - start, gb=sizes)

    samples = [anonymous()]

    def watch() -> None:
        while True:
            samples.append(anonymous())
            time.sleep(0.25)

    threading.Thread(target=watch, daemon=True).start()
    devices.host_memory = lambda: HOST_GB * GB - anonymous()
    frames, height, width = (5, 64, 96) if args.small else (81, 480, 832)
    settings, start = (
        Settings("a cat", frames=frames, height=height, width=width, recipe="wan-4step"),
        time.perf_counter(),
    )
    pipe = load_pipeline(
        device=device,
        settings=settings,
        transformer=[files[stem] for stem in EXPERTS.values()],
        text_encoder=files["umt5"],
        vae=files["vae"],
        loras=[Lora(files[f"lora_{stem}"], 1.0, name) for name, stem in EXPERTS.items()],
        max_memory=DEVICE_GB,
    )
    show(load_s=time.perf_counter() - start, anonymous_gb=max(samples) / GB)
    for preset in args.preset:
        pipe.enable_xpu_acceleration(preset)
        for _ in range(args.videos):
            video, placement = generate(pipe, settings, lambda *_: None, rescue=None), placement_of(pipe)
            show(
                preset=preset,
                plan=placement and placement.summary,
                video_s=video.seconds,
                stages_s=video.stages,
                steps_s=video.step_seconds,
                device_gb=device.type != "cpu" and torch.get_device_module(device).max_memory_reserved(device) / GB,
                anonymous_gb=max(samples) / GB,
                pixel_std=float(video.frames[::8].std()),
            )
    return not 0 < max(samples) <= HOST_GB * GB


if __name__ == "__main__":
    raise SystemExit(main())
