"""Does `tolerance=` keep its promise? The true error of many calls, over all rows, as a share of the budget.

    python -m benchmarks.error_budget video hard dinov2 trained [--seeds 3] [--backend cpu]

Exits with 1 if over 1% of the calls exceed their budget, or any exceeds it by a quarter.
"""

import argparse
import itertools
from collections import defaultdict
from collections.abc import Iterator, Sequence

import numpy as np
import torch
from torch import Tensor

from benchmarks.attention_share import self_attention_inputs
from lightx2v_xpu import assets, load_pipeline, sdp
from lightx2v_xpu.attention.approx import limits
from lightx2v_xpu.attention.layer_state import Grid
from lightx2v_xpu.bench.hard_inputs import HARD_INPUTS
from lightx2v_xpu.bench.workload import PROFILES, video_qkv
from lightx2v_xpu.generation import Settings
from lightx2v_xpu.placement.devices import pick_device
from tests.dinov2 import attention_inputs

TOLERANCES = (0.02, 0.05, 0.10)
GRIDS = {"cpu": ((7, 24, 40), (13, 20, 22)), "gpu": ((13, 30, 45), (17, 34, 40), (31, 24, 42), (7, 45, 80))}
BUNDLED_GRID = (17, 16, 24)
FIRST_SEED = 100

Case = tuple[str, Sequence[Tensor], Grid | None]


def _workloads(device: torch.device, seeds: int) -> Iterator[Case]:
    grids = itertools.cycle(GRIDS["cpu" if device.type == "cpu" else "gpu"])
    for seed, (_, profile) in enumerate(itertools.product(range(seeds), PROFILES), FIRST_SEED):
        grid = next(grids)
        yield profile, video_qkv(grid, 12, profile=profile, seed=seed, device=str(device)), grid


def video(device: torch.device, seeds: int) -> Iterator[Case]:
    for profile, inputs, grid in _workloads(device, seeds):
        yield f"synthetic {profile}", inputs, grid


def hard(device: torch.device, seeds: int) -> Iterator[Case]:
    rng = torch.Generator(device).manual_seed(FIRST_SEED)
    for _, (q, k, v), grid in itertools.islice(_workloads(device, seeds), seeds):
        for name, change in HARD_INPUTS.items():
            yield f"synthetic {name}", change(q, k, v, rng), grid


def dinov2(device: torch.device, _seeds: int) -> Iterator[Case]:
    for layer in attention_inputs(896, device):
        yield "DINOv2 at 896 pixels", tuple(x.bfloat16() for x in layer), None


def trained(device: torch.device, seeds: int) -> Iterator[Case]:
    """Every self-attention of the bundled model, at every step of a generation."""
    pipe = load_pipeline(assets.MODEL, device)
    for seed, prompt in enumerate(assets.EXAMPLES[:seeds], FIRST_SEED):
        for inputs in self_attention_inputs(pipe, Settings(prompt, seed=seed)):
            yield "the bundled model", inputs, BUNDLED_GRID


SOURCES = {source.__name__: source for source in (video, hard, dinov2, trained)}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("sources", nargs="+", choices=SOURCES)
    parser.add_argument("--seeds", type=int, default=1)
    parser.add_argument("--device")
    parser.add_argument("--backend")
    args = parser.parse_args()
    device = pick_device(args.device)
    for table in (limits.MIN_FLOPS, limits.MIN_TOKENS_BY_KERNEL):
        table.clear()  # approximate even the calls that are too small to gain

    used = defaultdict(list)
    for source in args.sources:
        for name, inputs, grid in SOURCES[source](device, args.seeds):
            exact = sdp(*inputs, backend=args.backend).float()
            for tolerance in TOLERANCES:
                out = sdp(*inputs, tolerance=tolerance, grid=grid, backend=args.backend)
                used[name].append(((out - exact).norm() / exact.norm()).item() / tolerance)

    print(f"{'true error / budget':32} calls  median  worst  over  ran exact")
    everything = np.concatenate(list(used.values()))
    for name, shares in (*used.items(), ("all", everything)):
        x = np.array(shares)
        print(f"{name:32} {len(x):5} {np.median(x):7.2f} {x.max():6.2f} {(x > 1).sum():5} {(x == 0).sum():10}")
    return int((everything > 1).mean() > 0.01 or everything.max() > 1.25)


if __name__ == "__main__":
    with torch.no_grad():
        raise SystemExit(main())
