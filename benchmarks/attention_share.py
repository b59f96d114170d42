"""How concentrated the bundled model's attention is, beside the real models' published figures.

    python -m benchmarks.attention_share [--prompts N]

Prints twelve quantiles, over prompts, steps, layers and heads, of the share of keys that holds 95% of a query's
attention. The lower they are, the more a tolerance can skip.
"""

import argparse
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lightx2v_xpu import assets
from lightx2v_xpu.bench.workload import PROFILES, mass_share
from lightx2v_xpu.generation import Settings, generate, load_pipeline
from tests.dinov2 import Capture

SAMPLED_QUERIES = 128


def self_attention_inputs(pipe: Any, settings: Settings) -> list[list[Tensor]]:
    """Q, K and V as [1, tokens, heads, head dim], for each step and layer of one stock generation."""
    with Capture() as capture:
        generate(pipe, settings, decode=False)
    tokens = max(k.shape[1] for _, k, _ in capture.calls)
    return [call for call in capture.calls if call[1].shape[1] == tokens]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--prompts", type=int, default=3)
    parser.add_argument("--device")
    args = parser.parse_args()
    torch.manual_seed(0)
    pipe, shares = load_pipeline(assets.MODEL, args.device), list[float]()
    for seed, prompt in enumerate(assets.EXAMPLES[: args.prompts]):
        for q, k, _ in self_attention_inputs(pipe, Settings(prompt, seed=seed)):
            rows = q[0, torch.randperm(q.shape[1])[:SAMPLED_QUERIES]].float()
            shares += map(mass_share, torch.einsum("qhd,khd->hqk", rows, k[0].float()) / q.shape[-1] ** 0.5)
    levels = (np.arange(12) + 0.5) / 12
    table: dict[str, Any] = {"quantile": levels, "bundled": np.quantile(shares, levels), **PROFILES}
    for name, quantiles in table.items():
        print(f"{name:10}", *(f"{each:6.1%}" for each in quantiles))


if __name__ == "__main__":
    main()
