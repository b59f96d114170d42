"""The speed of a call with a tolerance, as medians over seeds of synthetic video tokens, and its memory.

    python -m benchmarks.tolerance wan-1.3b wan-14b hunyuan cogvideox noise steep [--seeds 16] [--backend triton]

`noise` has nothing to skip, and `steep` has scores of standard deviation 30. `small` suits a processor.
"""

import argparse
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from lightx2v_xpu.attention.layer_state import Budget, Grid, Outcome
from lightx2v_xpu.bench import baseline
from lightx2v_xpu.bench.calls import served
from lightx2v_xpu.bench.figures import relative_error, with_peak
from lightx2v_xpu.bench.inputs import PROMPT_TOKENS
from lightx2v_xpu.bench.workload import video_qkv
from lightx2v_xpu.choice.timing import Rival, race, seconds
from lightx2v_xpu.placement.devices import pick_device

FIRST_SEED = 10_000

type Inputs = tuple[Tensor, Tensor, Tensor, Tensor | None]


class Shape(NamedTuple):
    grid: Grid
    heads: int
    head_dim: int = 128
    profile: str = "wan-1.3b"
    text_before: int = 0
    text_after: int = 0
    """Mostly padding, under a key mask."""
    deviation: float = 0
    """Of the scores, on noise. 0 gives video tokens."""


SHAPES = {
    "wan-1.3b": Shape((21, 30, 52), 12),
    "wan-14b": Shape((21, 45, 80), 40, profile="wan-14b"),
    "hunyuan": Shape((17, 34, 60), 24, profile="hunyuan", text_after=256),
    "cogvideox": Shape((13, 30, 45), 30, 64, text_before=226),
    "small": Shape((9, 30, 52), 12),
    "noise": Shape((21, 30, 52), 12, deviation=1),
    "steep": Shape((21, 30, 52), 12, deviation=30),
}


def inputs(shape: Shape, seed: int, device: torch.device) -> Inputs:
    rng = torch.Generator(device).manual_seed(seed)

    def noise(tokens: int) -> Tensor:
        return torch.randn(1, tokens, shape.heads, shape.head_dim, generator=rng, device=device).bfloat16()

    if shape.deviation:
        q, k, v = (noise(int(np.prod(shape.grid))) for _ in range(3))
        return q * shape.deviation, k, v, None
    video = video_qkv(shape.grid, shape.heads, shape.head_dim, shape.profile, seed, device=str(device))
    q, k, v = (torch.cat((noise(shape.text_before), x, noise(shape.text_after)), dim=1) for x in video)
    allowed = torch.arange(k.shape[1], device=device) < k.shape[1] - shape.text_after + PROMPT_TOKENS
    return q, k, v, allowed[None, None, None] if shape.text_after else None


def measure(name: str, args: argparse.Namespace, device: torch.device) -> None:
    shape, figures, fastest = SHAPES[name], [], None
    results: dict[float, tuple[Tensor, Outcome]] = {}

    def ours(given: Inputs, tolerance: float) -> None:
        results.pop(tolerance, None)
        results[tolerance] = served(*given, Budget(tolerance, shape.grid, shape.text_before), args.backend)

    for seed in range(FIRST_SEED, FIRST_SEED + args.seeds):
        given = inputs(shape, seed, device)
        rivals = {str(tolerance): Rival(partial(ours, given, tolerance)) for tolerance in (0, *args.tolerances)}
        if fastest is None:
            for rival in rivals.values():
                rival.call()
            theirs = baseline.contenders(*given)
            fastest = min(theirs, key=lambda key: seconds(theirs[key], device))
        samples = race({"stock": baseline.variants(*given)[fastest], **rivals}, device, 0, args.rounds)
        stock, *times = map(np.median, samples.values())
        found = (results[tolerance] for tolerance in (0, *args.tolerances))
        figures.append(
            [
                (outcome.density, relative_error(out, results[0][0]), taken, stock / taken, times[0] / taken)
                for (out, outcome), taken in zip(found, times, strict=True)
            ]
        )
    print(f"{name}, {args.seeds} seeds, against {fastest}")
    print("  tolerance  kept  error       ms  over stock (worst)  over our exact  peak MB")
    for key, rows in zip(rivals, np.swapaxes(figures, 0, 1), strict=True):
        kept, error, taken, over_stock, over_exact = np.median(rows, axis=0)
        peak = with_peak(rivals[key], device)[1]
        print(
            f"  {key:>9} {kept:5.0%} {error:6.3f} {taken * 1e3:8.2f} {over_stock:11.2f} ({rows[:, 3].min():5.2f})"
            f" {over_exact:15.2f} {peak or np.nan:8.0f}"
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("shapes", nargs="+", choices=SHAPES)
    parser.add_argument("--tolerances", nargs="+", type=float, default=[0.02, 0.05, 0.1])
    parser.add_argument("--seeds", type=int, default=16)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--device")
    parser.add_argument("--backend")
    args = parser.parse_args()
    for name in args.shapes:
        measure(name, args, pick_device(args.device))


if __name__ == "__main__":
    with torch.no_grad():
        main()
