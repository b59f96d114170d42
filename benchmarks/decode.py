"""Wan's decoders at their real size, through `vae.decode`: stock fp32, the fast decode, and each of its forms.

    python -m benchmarks.decode wan2.1 wan2.2 bundled [--device cuda] [--size 81x480x832]

wan2.1 and wan2.2 have random weights and latents. bundled is the trained model, on its own default clip.
Times are medians of warm calls. PSNR is against stock fp32. Memory is the peak beyond the output.
"""

import argparse
import statistics
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from diffusers import AutoencoderKLWan, WanPipeline
from torch import Tensor

import lightx2v_xpu
from lightx2v_xpu import assets
from lightx2v_xpu.bench.wan import fill
from lightx2v_xpu.choice.machine import hardware, versions
from lightx2v_xpu.choice.timing import Rival, seconds
from lightx2v_xpu.decoder.forms import WAN
from lightx2v_xpu.integration import decoder

CONFIGS: dict[str, dict[str, Any]] = {
    "wan2.1": {},
    "wan2.2": {"base_dim": 160, "decoder_base_dim": 256, "z_dim": 48, "is_residual": True}
    | {"in_channels": 12, "out_channels": 12, "patch_size": 2, "scale_factor_spatial": 16},
}


def subject(name: str, size: tuple[int, ...], device: torch.device) -> tuple[Any, Tensor]:
    """A VAE and latents for it."""
    rng = torch.Generator().manual_seed(0)
    if name == "bundled":
        pipe = WanPipeline.from_pretrained(assets.MODEL).to(device)
        clip = {"height": 256, "width": 384, "num_frames": 65, "num_inference_steps": 8, "guidance_scale": 1.0}
        latents = pipe(assets.PROMPT, generator=rng, output_type="latent", **clip).frames
        mean, deviation = (latents.new_tensor(pipe.vae.config[f"latents_{key}"]) for key in ("mean", "std"))
        return pipe.vae, latents * deviation.view(-1, 1, 1, 1) + mean.view(-1, 1, 1, 1)
    with torch.device("meta"):
        vae = AutoencoderKLWan(**CONFIGS[name])
    frames, *sides = size
    shape = 1, vae.config.z_dim, (frames + 3) // 4, *(side // vae.spatial_compression_ratio for side in sides)
    return fill(vae, torch.float32, device), torch.randn(shape, generator=rng).to(device)


def measure(decode: Callable[[Tensor], Any], latents: Tensor, rounds: int) -> tuple[Tensor, float, str]:
    """The frames, the seconds, and on a GPU the memory."""
    decode(latents[:, :, :2])
    device = latents.device
    outputs: list[Tensor] = []
    gpu: Any = None if latents.is_cpu else torch.get_device_module(device)

    def call() -> None:
        outputs.clear()
        outputs.append(decode(latents)[0])

    if gpu:
        gpu.reset_peak_memory_stats(device)
        before = gpu.memory_allocated(device)
    taken = statistics.median(seconds(Rival(call), device) for _ in range(rounds))
    memory = f"{(gpu.max_memory_allocated(device) - before - outputs[0].nbytes) / 1e9:6.2f} GB" if gpu else ""
    return outputs[0], taken, memory


def compare(name: str, size: tuple[int, ...], device: torch.device, rounds: int) -> None:
    vae, latents = subject(name, size, device)
    exact, stock, memory = measure(vae.decode, latents, rounds)
    print(f"\n{name}, {'x'.join(map(str, exact.shape[2:]))}")
    print(f"  {'stock fp32':24} {stock:7.3f} s {'':16} {memory}")

    def show(label: str, decode: Callable[[Tensor], Any]) -> None:
        frames, taken, memory = measure(decode, latents, rounds)
        psnr = float(10 * (4 / (frames - exact).square().mean()).log10())
        print(f"  {label:24} {taken:7.3f} s {stock / taken:5.2f}x {psnr:6.1f} dB {memory}", flush=True)

    lightx2v_xpu.enable_xpu_acceleration(vae)
    first = seconds(Rival(lambda: vae.decode(latents[:, :, :2])), device)
    show("enable_xpu_acceleration", vae.decode)
    report = decoder.describe(vae)
    assert report
    print(f"    {report.summary}; its first call, of two latent frames, took {first:.1f} s")
    lightx2v_xpu.disable_xpu_acceleration(vae)
    for label, form in WAN.kernels(device).items():
        if label not in report.details["decodes"] and not form.missing(device):
            show(label, partial(decoder.Decode(vae, vae.decode), form=form))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("models", nargs="+", choices=[*CONFIGS, "bundled"])
    parser.add_argument("--device", type=torch.device, default=torch.accelerator.current_accelerator(True) or "cpu")
    parser.add_argument("--size", default="81x480x832", help="frames x height x width (default: %(default)s)")
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()
    device = torch.empty(0, device=args.device).device
    print(hardware(device), versions())
    with torch.no_grad():
        for name in args.models:
            compare(name, tuple(map(int, args.size.split("x"))), device, args.rounds)


if __name__ == "__main__":
    main()
