"""Make a clip with the small bundled model, stock and accelerated, and compare the two."""

import argparse
import time
from pathlib import Path

from lightx2v_xpu import assets
from lightx2v_xpu.cli import saving
from lightx2v_xpu.cli.options import acceleration, add_acceleration_options, check_backend

DEFAULT_OUTPUT = Path("demo.mp4")


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("prompt", nargs="?", default=assets.PROMPT, metavar="PROMPT", help='default: "%(default)s"')
    saving.add_output_options(parser, DEFAULT_OUTPUT)
    parser.add_argument("--frames", type=int, metavar="N", help="fewer is quicker, such as 9 or 25 (default: 65)")
    parser.add_argument("--steps", type=int, metavar="N", help="with more, a preset can skip some (default: 8)")
    parser.add_argument("--seed", type=int, default=0, metavar="N", help="default: 0")
    add_acceleration_options(parser)


def run(args: argparse.Namespace) -> int:
    assets.check_prompt(args.prompt)  # before the slow imports
    from lightx2v_xpu import generation, report

    output = saving.single_output(args, DEFAULT_OUTPUT)
    check_backend(args.backend, args.device)
    settings = generation.Settings(args.prompt, frames=args.frames, steps=args.steps, seed=args.seed)
    from diffusers.utils import logging as diffusers_logging
    from transformers.utils import logging as transformers_logging

    diffusers_logging.disable_progress_bar()  # Loading takes no time worth showing.
    transformers_logging.disable_progress_bar()
    start = time.perf_counter()
    pipe = generation.load_pipeline(assets.MODEL, args.device, settings=settings, int8=bool(args.int8))
    load_seconds = time.perf_counter() - start
    comparison = generation.compare(pipe, settings, rescue=saving.rescue_for(output), **acceleration(args))
    saved, stages = saving.save(comparison.accelerated, output, args, load_seconds)
    stock = saving.format_stages(comparison.stock.stages)
    times = f"Stock:       {stock}\nAccelerated: {stages}"
    print(report(pipe), times, comparison, f"Saved {saved}", sep="\n\n")
    return 0
