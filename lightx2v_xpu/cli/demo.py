"""Make a clip with the small bundled model, stock and accelerated, and compare the two."""

import argparse
from pathlib import Path

from lightx2v_xpu import assets
from lightx2v_xpu.cli.options import add_attention_options, check_backend

DEFAULT_OUTPUT = Path("demo.mp4")


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("prompt", nargs="?", default=assets.PROMPT, metavar="PROMPT", help='default: "%(default)s"')
    parser.add_argument(
        "-o", "--output", type=Path, metavar="FILE.mp4", help=f"default: {DEFAULT_OUTPUT}, or the next free name"
    )
    parser.add_argument("--overwrite", action="store_true", help="replace the file if it exists")
    parser.add_argument("--frames", type=int, metavar="N", help="fewer is quicker, such as 9 or 25 (default: 65)")
    parser.add_argument("--seed", type=int, default=0, metavar="N", help="default: 0")
    add_attention_options(parser)


def run(args: argparse.Namespace) -> int:
    assets.check_prompt(args.prompt)  # before the slow imports
    from lightx2v_xpu import generation, report

    output = args.output or (DEFAULT_OUTPUT if args.overwrite else generation.free_name(DEFAULT_OUTPUT))
    generation.check_output(output, args.overwrite)
    check_backend(args.backend, args.device)
    settings = generation.Settings(args.prompt, frames=args.frames, seed=args.seed)
    from diffusers.utils import logging as diffusers_logging
    from transformers.utils import logging as transformers_logging

    diffusers_logging.disable_progress_bar()  # Loading takes no time worth showing.
    transformers_logging.disable_progress_bar()
    pipe = generation.load_pipeline(assets.MODEL, args.device, settings=settings)
    comparison = generation.compare(
        pipe,
        settings,
        tolerance=args.tolerance,
        backend=args.backend,
        rescue=output.with_suffix(".latents.safetensors"),
    )
    saved = generation.save_video(comparison.accelerated, output, args.overwrite)
    print(report(pipe), comparison, f"Saved {saved}", sep="\n\n")
    return 0
