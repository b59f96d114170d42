"""The main job at real size: a WanPipeline with Wan 2.1 1.3B's transformer configuration and random weights.

It passes if our kernel serves all the attention, and the result is as close to stock as two of
PyTorch's own SDPA kernels are to each other. On a processor it runs one block at 14,040 tokens.

    python benchmarks/real_size.py --backend triton
    python benchmarks/real_size.py --backend cpu --device cpu
"""

import argparse
import sys
import time
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from diffusers import WanPipeline
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.overrides import TorchFunctionMode

import lightx2v_xpu
from lightx2v_xpu.bench import wan
from lightx2v_xpu.bench.figures import relative_error
from lightx2v_xpu.choice.timing import wait
from lightx2v_xpu.placement.devices import pick_device

# Both distances are rounding noise of one size, so either may come out a little the larger.
SLACK = 1.1


class MathByRows(TorchFunctionMode):
    """SDPA's math kernel, on a few rows at a time because it holds all their scores."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = dict(kwargs or {})
        if func is not torch.nn.functional.scaled_dot_product_attention:
            return func(*args, **kwargs)
        query = kwargs.pop("query")
        with sdpa_kernel(SDPBackend.MATH):
            return torch.cat([func(query=rows, **kwargs) for rows in query.split(512, dim=2)], dim=2)


def pytorch_kernels(device: torch.device) -> dict[str, AbstractContextManager[Any]]:
    """Stock first, then a second opinion."""
    if device.type == "cuda":
        return {"cudnn": sdpa_kernel(SDPBackend.CUDNN_ATTENTION), "flash": sdpa_kernel(SDPBackend.FLASH_ATTENTION)}
    return {"stock": nullcontext(), "math": MathByRows()}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--backend", required=True)
    parser.add_argument("--device")
    args = parser.parse_args()
    device = pick_device(args.device)
    layers, frames, steps, guidance = (
        (1, 33, 1, 1.0) if device.type == "cpu" else (wan.CONFIG["num_layers"], 81, 2, 5.0)
    )

    pipe = WanPipeline(None, None, None, wan.scheduler(), transformer=wan.transformer(device, num_layers=layers))
    pipe.set_progress_bar_config(disable=True)
    text_shape = (2, 1, wan.TEXT_TOKENS, pipe.transformer.config.text_dim)
    prompt, negative = torch.randn(text_shape, generator=torch.Generator().manual_seed(1)).to(device)

    def latents(label: str) -> Tensor:
        start = time.perf_counter()
        result: Tensor = pipe(
            prompt_embeds=prompt, negative_prompt_embeds=negative, height=480, width=832, num_frames=frames,
            num_inference_steps=steps, guidance_scale=guidance, generator=torch.Generator().manual_seed(2),
            output_type="latent",
        ).frames  # fmt: skip
        wait(device)
        print(f"{label}: {time.perf_counter() - start:.1f} s, with any compilation", flush=True)
        return result

    results = {}
    for name, kernel in pytorch_kernels(device).items():
        with kernel:
            results[name] = latents(name)
    pipe.enable_xpu_sdp(backend=args.backend)
    ours = latents(args.backend)

    (stock_name, stock), (other_name, other) = results.items()
    distance, allowed = relative_error(ours, stock), relative_error(other, stock)
    served, expected = lightx2v_xpu.report(pipe).calls, 2 * layers * steps * (2 if guidance > 1 else 1)
    print(f"480x832x{frames}, {layers} blocks, {steps} steps. Attention calls: {served} of {expected}")
    print(f"Relative distance from {stock_name}: {args.backend} {distance:.3e}, {other_name} {allowed:.3e}")
    passed = served == {args.backend: expected} and distance <= SLACK * allowed
    print("passed" if passed else "FAILED")
    return 0 if passed else 1


if __name__ == "__main__":
    sys.exit(main())
