"""Time whole videos against stock, or our attention against PyTorch's best, at real models' sizes."""

import argparse
import json
import math
import sys
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

from lightx2v_xpu.bench import cases, video_cases
from lightx2v_xpu.cli.options import add_attention_options, add_dtype_option, check_backend
from lightx2v_xpu.errors import UserError


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "names",
        nargs="*",
        default=["quick"],
        metavar="SUITE_OR_CASE",
        help=f"video, {', '.join(cases.SUITES)}, or a case such as wan-1.3b (default: quick)",
    )
    add_attention_options(parser)
    add_dtype_option(parser, ("bf16", "fp16"), "run every case in this dtype")
    parser.add_argument("--inputs", choices=("normal", "video"), help="normal noise, or synthetic video tokens")
    parser.add_argument("--size", choices=cases.SIZES, help="size of the cases (default: what suits the device)")
    parser.add_argument("--seconds", type=float, default=1.0, help="time to spend on each case's samples (default: 1)")
    parser.add_argument("--rounds", type=int, default=3, help="fewest samples, however long they take (default: 3)")
    parser.add_argument("--json", action="store_true", help="print JSON; the table goes to standard error")
    video = parser.add_argument_group("for the suite video")
    video.add_argument("--model", choices=("1.3b", "14b"), help="Wan of this size only")
    video.add_argument(
        "--variants",
        nargs="+",
        choices=video_cases.VARIANTS,
        metavar="NAME",
        help=f"to time beside stock: {', '.join(video_cases.VARIANTS[1:])} (default: all)",
    )
    video.add_argument("--max-memory", type=float, metavar="GB", help="stay within this much of the device's memory")


def _cases(args: argparse.Namespace, size: str) -> list[cases.Case]:
    def adjusted(case: cases.Case) -> cases.Case:
        return replace(
            case,
            dtype=args.dtype or case.dtype,
            inputs=args.inputs if args.inputs and case.grid else case.inputs,
            tolerance=args.tolerance if args.tolerance and case.kind != "paged" else case.tolerance,
        )

    try:
        return list(dict.fromkeys(map(adjusted, cases.select(args.names, size))))
    except ValueError as error:
        raise UserError(error) from None


def _check_suite(args: argparse.Namespace) -> None:
    """Each option takes effect or is refused."""
    if "video" in args.names and args.names != ["video"]:
        raise UserError(f"The suite video runs by itself; got {' '.join(args.names)}.")
    unused = ("tolerance", "dtype", "inputs") if args.names == ["video"] else ("model", "variants", "max_memory")
    if given := [name for name in unused if getattr(args, name)]:
        raise UserError(f"--{given[0].replace('_', '-')} does not apply to `bench {' '.join(args.names)}`.")


def _videos(args: argparse.Namespace, device: Any, size: str, show: Callable[[str], None]) -> dict[str, Any]:
    from lightx2v_xpu.bench.video import Setup
    from lightx2v_xpu.bench.video_run import run_videos
    from lightx2v_xpu.placement.place import check_options

    check_options(None, None, args.max_memory)
    if not (chosen := [case for case in video_cases.CASES[size] if args.model in (None, case.model)]):
        raise UserError(f"There is no {size} video of Wan {args.model}: name a larger --size.")
    setup = Setup(device, args.backend, args.max_memory, args.rounds)
    return run_videos(chosen, args.variants or video_cases.VARIANTS, setup, show)


def run(args: argparse.Namespace) -> int:
    if args.rounds < 1 or not 0 <= args.seconds < math.inf:
        raise UserError(f"--rounds must be 1 or more and --seconds 0 or more; got {args.rounds} and {args.seconds}")
    _check_suite(args)

    from lightx2v_xpu.bench.figures import Settings
    from lightx2v_xpu.bench.run import Run, size_for
    from lightx2v_xpu.placement.devices import pick_device

    device = pick_device(args.device)
    check_backend(args.backend, device)
    size = args.size or size_for(device)
    show = partial(print, file=sys.stderr if args.json else sys.stdout, flush=True)
    if args.names == ["video"]:
        found = _videos(args, device, size, show)
        if args.json:
            print(json.dumps(found, indent=1))
        return 1 if found["failures"] else 0
    chosen = _cases(args, size)
    record = Run(Settings(device, args.backend, args.seconds, args.rounds))
    try:
        record.add(chosen, show)
    finally:
        if args.json:  # An interrupted run keeps what it has measured.
            print(json.dumps(record.as_json(), indent=1))
    return 1 if record.failures else 0
