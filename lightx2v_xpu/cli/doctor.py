"""Show devices and versions, check and time each back end, and say what to install."""

import argparse
import json
from dataclasses import asdict


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--device", help="examine only this one, such as xpu:1 (default: all)")
    parser.add_argument("--full", action="store_true", help="also check masks, block lists, int8 and more head dims")
    parser.add_argument("--reset", action="store_true", help="forget the saved checks and choices of back end")
    parser.add_argument("--json", action="store_true", help="print JSON, for a bug report")


def run(args: argparse.Namespace) -> int:
    from lightx2v_xpu import doctor
    from lightx2v_xpu.placement.devices import pick_device

    devices = [pick_device(args.device)] if args.device else doctor.present_devices()
    findings = doctor.examine(devices, full=args.full, reset=args.reset)
    print(json.dumps(asdict(findings), indent=1) if args.json else "\n".join(doctor.lines(findings)))
    return 0 if findings.healthy else 1
