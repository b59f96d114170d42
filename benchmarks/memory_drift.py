"""Check that memory stays flat over many generations whose size keeps changing.

    python benchmarks/memory_drift.py [--runs 200] [--model NAME] [--preset NAME] [--stock]

The first half of the runs lets bounded caches fill. It fails if memory grows in the second half.
For a reading without the heap's noise and oneDNN's caches, set MALLOC_MMAP_THRESHOLD_=131072,
ONEDNN_PRIMITIVE_CACHE_CAPACITY=0 and LRU_CACHE_CAPACITY=1.
"""

import argparse
import gc
import random
import statistics

import psutil
import torch

import lightx2v_xpu
from lightx2v_xpu import assets, families
from lightx2v_xpu.cli.options import acceleration, add_acceleration_options
from lightx2v_xpu.generation import Settings, generate

MB = 2**20
ALLOWED_GROWTH = 0.03


def memory(device: torch.device) -> dict[str, float]:
    gc.collect()
    tracked = gc.get_objects()
    return {
        "host MB": psutil.Process().memory_info().rss / MB,
        "device MB": 0 if device.type == "cpu" else torch.get_device_module(device).memory_allocated(device) / MB,
        "tensors": sum(issubclass(type(each), torch.Tensor) for each in tracked),
        "objects": len(tracked),
    }


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--runs", type=int, default=200)
    parser.add_argument("--model", default=assets.MODEL)
    parser.add_argument("--largest", type=int, default=8, help="the longest side, in tokens")
    parser.add_argument("--stock", action="store_true", help="without the plugin, for comparison")
    add_acceleration_options(parser)
    args = parser.parse_args()

    pipe = lightx2v_xpu.load_pipeline(args.model, args.device, int8=bool(args.int8))
    if not args.stock:
        pipe.enable_xpu_acceleration(**acceleration(args))
    token, sizes, samples = families.geometry(pipe), random.Random(0), []
    for run in range(1, args.runs + 1):
        height, width = (token.side * sizes.randint(2, args.largest) for _ in range(2))
        frames = 1 + token.frames * sizes.randint(0, args.largest // 2)
        generate(pipe, Settings(assets.PROMPT, height=height, width=width, frames=frames, steps=2), lambda *_: None)
        if run % max(args.runs // 20, 1) == 0:
            samples.append(memory(pipe._execution_device))
            print(run, *(f"{name} {value:.0f}" for name, value in samples[-1].items()), sep="  ", flush=True)

    # Medians, since the heap keeps some of whatever the latest video used.
    count = len(samples)
    middle, end = samples[count * 3 // 8 : count * 5 // 8], samples[count * 3 // 4 :]
    grown = []
    for name in samples[0]:
        before, after = (statistics.median(sample[name] for sample in part) for part in (middle, end))
        print(f"{name}: {before:.0f} in the middle, {after:.0f} at the end")
        grown += [name] * (after > before * (1 + ALLOWED_GROWTH))
    print(f"Grew: {', '.join(grown)}" if grown else "Flat")
    return bool(grown)


if __name__ == "__main__":
    raise SystemExit(main())
