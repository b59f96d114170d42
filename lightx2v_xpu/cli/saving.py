"""The options that say where a video goes, and saving it there."""

import argparse
import logging
import sys
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from lightx2v_xpu.errors import UserError

log = logging.getLogger(__name__)


def add_output_options(parser: argparse.ArgumentParser, default: Path, existing: Any = None) -> None:
    """`existing` is a group for the options that say what to do about existing files."""
    parser.add_argument(
        "-o", "--output", type=Path, metavar="FILE.mp4", help=f"default: {default}, or the next free name"
    )
    (existing or parser).add_argument("--overwrite", action="store_true", help="replace files that exist")
    parser.add_argument(
        "--embed-prompt", action="store_true", help="put the prompts in the mp4 too, not only in FILE.json beside it"
    )


def single_output(args: argparse.Namespace, default: Path) -> Path:
    """Checked now, so that no work is wasted."""
    from lightx2v_xpu.generation import check_output, free_name

    output = args.output or (default if args.overwrite else free_name(default))
    check_output(output, args.overwrite)
    return output


def rescue_for(output: Path) -> Path:
    return output.with_suffix(".latents.safetensors")


def save(video: Any, output: Path, args: argparse.Namespace, load_seconds: float | None = None) -> tuple[Path, str]:
    """The file, and a line with the time of each stage."""
    from lightx2v_xpu.generation import SavedElsewhere, save_video

    while True:
        start = time.perf_counter()
        try:
            saved = save_video(video, output, args.overwrite, args.embed_prompt)
            break
        except UserError as error:
            if isinstance(error, SavedElsewhere) or not (sys.stdin and sys.stdin.isatty()):
                raise
            log.error("%s The video is still in memory. Free some space, then press Enter.", error)
            if not sys.stdin.readline():
                raise
    return saved, format_stages({"load": load_seconds, **video.stages, "save": time.perf_counter() - start})


def format_stages(stages: Mapping[str, float | None]) -> str:
    return ", ".join(f"{name} {seconds:.1f} s" for name, seconds in stages.items() if seconds is not None)
