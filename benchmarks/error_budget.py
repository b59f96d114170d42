"""Does `tolerance=` keep its promise? The true error of many calls, over all rows, as a share of the budget.

    python -m benchmarks.error_budget video hard distant dinov2 trained [--seeds 3] [--backend cpu]

Also how far the reported error is from the true one. Exits with 1 if any call exceeds its budget.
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
from lightx2v_xpu.attention.layer_state import Budget, Grid
from lightx2v_xpu.bench.calls import served
from lightx2v_xpu.bench.hard_inputs import HARD_INPUTS, distant_keys
from lightx2v_xpu.bench.workload import PROFILES, video_qkv
from lightx2v_xpu.generation import Settings
from lightx2v_xpu.placement.devices import pick_device
from tests.attention.free_planning import free_planning
from tests.dinov2 import attention_inputs

TOLERANCES = (0.02, 0.05, 0.10)
GRIDS = {"cpu": ((7, 24, 40), (13, 20, 22)), "gpu": ((13, 30, 45), (17, 34, 40), (31, 24, 42), (7, 45, 80))}
BUNDLED_GRID = (17, 16, 24)
ROUNDING = 0.005
"""A call with less error than this counts as exact: two exact kernels differ by nearly as much."""
FIRST_SEED = 20_000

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


def distant(device: torch.device, seeds: int) -> Iterator[Case]:
    """From one pair to a twentieth of the tokens, weak to strong."""
    rng, draws = torch.Generator(device).manual_seed(FIRST_SEED), np.random.default_rng(FIRST_SEED)
    for _, (q, k, v), grid in _workloads(device, seeds):
        for changed in ("both", "query", "key"):
            count, strength = round((q.shape[1] / 20) ** draws.random()), draws.uniform(0.3, 2)
            yield f"distant keys, {changed} changed", distant_keys(q, k, v, rng, count, strength, changed), grid


def dinov2(device: torch.device, _seeds: int) -> Iterator[Case]:
    for layer in attention_inputs(896, device):
        yield "DINOv2 at 896 pixels", tuple(x.bfloat16() for x in layer), None


def trained(device: torch.device, seeds: int) -> Iterator[Case]:
    """Every self-attention of the bundled model, at every step of a generation."""
    pipe = load_pipeline(assets.MODEL, device)
    for seed, prompt in enumerate(assets.EXAMPLES[:seeds], FIRST_SEED):
        for inputs in self_attention_inputs(pipe, Settings(prompt, seed=seed)):
            yield "the bundled model", inputs, BUNDLED_GRID


SOURCES = {source.__name__: source for source in (video, hard, distant, dinov2, trained)}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("sources", nargs="+", choices=SOURCES)
    parser.add_argument("--seeds", type=int, default=1)
    parser.add_argument("--device")
    parser.add_argument("--backend")
    args = parser.parse_args()
    device = pick_device(args.device)

    found = defaultdict(list)
    for source in args.sources:
        for name, (q, k, v), grid in SOURCES[source](device, args.seeds):
            exact = sdp(q, k, v, backend=args.backend).float()
            for tolerance in TOLERANCES:
                out, outcome = served(q, k, v, None, Budget(tolerance, grid), args.backend)
                error = ((out - exact).norm() / exact.norm()).item()
                found[name].append((error / tolerance, outcome.error / error if error > ROUNDING else np.nan))

    print(f"{'':49} | true error / budget | reported / true error")
    print(f"{'':32} calls  ran exact | median  worst  over | least  most  off by 30%")
    found["all"] = [row for rows in found.values() for row in rows]
    for name, rows in found.items():
        used, told = np.array(rows).T
        exact_calls, told = np.isnan(told).sum(), told[~np.isnan(told)]
        print(
            f"{name:32} {len(used):5} {exact_calls:10} | {np.median(used):6.2f} {used.max():6.2f} {(used > 1).sum():5}",
            f"| {told.min(initial=1):5.2f} {told.max(initial=1):5.2f} {(abs(told - 1) > 0.3).sum():11}",
        )
    return int(max(used for used, _ in found["all"]) > 1)


if __name__ == "__main__":
    with torch.no_grad(), free_planning():
        raise SystemExit(main())
