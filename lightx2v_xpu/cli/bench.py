"""Time our attention against PyTorch's best, on real models' shapes."""

import argparse
import json
import math
import sys
from dataclasses import replace
from functools import partial

from lightx2v_xpu.bench import cases
from lightx2v_xpu.cli.options import add_attention_options, add_dtype_option, check_backend
from lightx2v_xpu.errors import UserError


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "names",
        nargs="*",
        default=["quick"],
        metavar="SUITE_OR_CASE",
        help=f"{', '.join(cases.SUITES)}, or a case such as wan-1.3b (default: quick)",
    )
    add_attention_options(parser)
    add_dtype_option(parser, ("bf16", "fp16"), "run every case in this dtype")
    parser.add_argument("--inputs", choices=("normal", "video"), help="normal noise, or synthetic video tokens")
    parser.add_argument("--size", choices=cases.SIZES, help="size of the cases (default: what suits the device)")
    parser.add_argument("--seconds", type=float, default=1.0, help="time to spend on each case's samples (default: 1)")
    parser.add_argument("--rounds", type=int, default=3, help="fewest samples, however long they take (default: 3)")
    parser.add_argument("--json", action="store_true", help="print JSON; the table goes to standard error")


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


def run(args: argparse.Namespace) -> int:
    if args.rounds < 1 or not 0 <= args.seconds < math.inf:
        raise UserError(f"--rounds must be 1 or more and --seconds 0 or more; got {args.rounds} and {args.seconds}")

    from lightx2v_xpu.bench.figures import Settings
    from lightx2v_xpu.bench.run import Run, size_for
    from lightx2v_xpu.placement.devices import pick_device

    device = pick_device(args.device)
    check_backend(args.backend, device)
    chosen = _cases(args, args.size or size_for(device))
    record = Run(Settings(device, args.backend, args.seconds, args.rounds))
    try:
        record.add(chosen, partial(print, file=sys.stderr if args.json else sys.stdout, flush=True))
    finally:
        if args.json:  # An interrupted run keeps what it has measured.
            print(json.dumps(record.as_json(), indent=1))
    return 1 if record.failures else 0
