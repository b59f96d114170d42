"""The memory that `tolerance=` takes at HunyuanVideo's size: 119,056 tokens and 24 heads, on synthetic inputs.

    python benchmarks/selection_memory.py --backend triton

Exits with 1 if choosing the blocks takes 1 GB or more beyond the reordered copies of Q, K and V.
"""

import argparse
import sys
from typing import Any
from unittest import mock

import torch

from lightx2v_xpu import backends, sdp
from lightx2v_xpu.attention.approx import control
from lightx2v_xpu.bench.workload import video_qkv
from lightx2v_xpu.generation.devices import pick_device

GRID, TEXT, HEADS = (33, 45, 80), 256, 24
LIMIT = 1e9


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--backend", required=True)
    parser.add_argument("--device")
    args = parser.parse_args()
    device = pick_device(args.device)
    memory, backend = torch.get_device_module(device), backends.get(args.backend)
    q, k, v = (torch.cat((x, x[:, :TEXT]), dim=1) for x in video_qkv(GRID, HEADS, device=str(device)))
    found: dict[str, int] = {}

    def pack_call(*arguments: Any, pack: Any = control.pack_call) -> Any:
        packing = pack(*arguments)
        copies = (x for part in (packing.q, packing.k, packing.v) for x in (part.rows, part.int8) if x is not None)
        found["copies"] = sum(x.nbytes for x in copies)
        return packing

    def run(call: Any, kernel: Any = backend.run) -> Any:
        if call.q.shape == q.shape:  # Selection ends where the kernel starts on all the rows.
            found.setdefault("selection", memory.max_memory_allocated(device) - inputs - found["copies"])
        return kernel(call)

    memory.reset_peak_memory_stats(device)
    inputs = memory.memory_allocated(device)
    with mock.patch.object(control, "pack_call", pack_call), mock.patch.object(backend, "run", run):
        sdp(q, k, v, tolerance=0.1, backend=args.backend)
    found["whole call"] = memory.max_memory_allocated(device) - inputs
    print(", ".join(f"{name} {size / 1e9:.2f} GB" for name, size in found.items()))
    return int(found["selection"] >= LIMIT)


if __name__ == "__main__":
    sys.exit(main())
