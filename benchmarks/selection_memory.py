"""The memory that `tolerance=` takes at HunyuanVideo's size: 119,056 tokens and 24 heads, on synthetic inputs.

    python benchmarks/selection_memory.py --backend triton

Exits with 1 if choosing the blocks takes 1 GB or more beyond the reordered copies of Q, K and V.
"""

import argparse
import sys
from typing import Any
from unittest import mock

import torch

from lightx2v_xpu import sdp
from lightx2v_xpu.attention.approx import control
from lightx2v_xpu.bench.workload import video_qkv
from lightx2v_xpu.placement.devices import pick_device

GRID, TEXT, HEADS = (33, 45, 80), 256, 24
LIMIT = 1e9


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--backend", required=True)
    parser.add_argument("--device")
    args = parser.parse_args()
    device = pick_device(args.device)
    memory = torch.get_device_module(device)
    q, k, v = (torch.cat((x, x[:, :TEXT]), dim=1) for x in video_qkv(GRID, HEADS, device=str(device)))
    found: dict[str, int] = {}

    def pack_call(*arguments: Any, pack: Any = control.pack_call) -> Any:
        packing = pack(*arguments)
        copies = (x for part in (packing.q, packing.k, packing.v) for x in (part.rows, part.int8) if x is not None)
        found["copies"] = sum(x.nbytes for x in copies)
        return packing

    def held() -> int:
        """At the peak since the last reading."""
        peak: int = memory.max_memory_allocated(device)
        memory.reset_peak_memory_stats(device)
        peaks.append(peak - inputs)
        return peak - inputs - found["copies"]

    def carry_out(*arguments: Any, run: Any = control.carry_out) -> Any:
        before = held()
        done = run(*arguments)  # The stand-ins are made beside the kernel's output, which is not selection's.
        found.setdefault("selection", max(before, held() - done.kept.out.nbytes))
        return done

    memory.reset_peak_memory_stats(device)
    inputs, peaks = memory.memory_allocated(device), list[int]()
    with mock.patch.multiple(control, pack_call=pack_call, carry_out=carry_out):
        sdp(q, k, v, tolerance=0.1, backend=args.backend)
    held()
    found["whole call"] = max(peaks)
    print(", ".join(f"{name} {size / 1e9:.2f} GB" for name, size in found.items()))
    return int(found["selection"] >= LIMIT)


if __name__ == "__main__":
    sys.exit(main())
