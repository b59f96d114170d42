"""Show devices and versions, check and time each kernel, and say what to install."""

import argparse
import sys
from pathlib import Path
from typing import Any

REPORT = Path("lightx2v-xpu-report.json")


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--device", help="examine only this one, such as xpu:1 (default: all)")
    parser.add_argument("--full", action="store_true", help="also check masks, block lists, int8 and more shapes")
    parser.add_argument("--reset", action="store_true", help="forget the saved checks and choices of kernel")
    parser.add_argument("--json", action="store_true", help="print JSON")
    parser.add_argument(
        "--report",
        nargs="?",
        type=Path,
        const=REPORT,
        metavar="FILE",
        help=f"do --full, time short videos against stock, and write a file for a bug report (default: {REPORT})",
    )


def run(args: argparse.Namespace) -> int:
    from lightx2v_xpu.doctor import examine, sharing, text
    from lightx2v_xpu.placement.devices import pick_device, present_devices

    written: Path | None = None

    def save(findings: Any) -> None:
        """The first time under a name that is free, and then over that file."""
        nonlocal written
        if args.report:
            from lightx2v_xpu.generation.files import write_whole

            content = sharing.as_json(findings)
            written = write_whole(
                written or args.report, lambda path: path.write_text(content), overwrite=bool(written)
            )

    devices = [pick_device(args.device)] if args.device else present_devices()
    whole = args.report is not None
    findings = examine.examine(devices, full=args.full or whole, reset=args.reset, videos=whole, on_progress=save)
    print(sharing.as_json(findings) if args.json else "\n".join(text.lines(findings)))
    save(findings)
    if written:
        print(f"\nAttach {written} to your bug report. It holds no prompts, user names or paths.", file=sys.stderr)
    return 0 if findings.healthy else 1
