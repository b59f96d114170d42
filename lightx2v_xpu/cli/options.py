"""Options that several subcommands share."""

import argparse


def tolerance(text: str) -> float:
    value = float(text)
    if not 0 <= value < 1:
        raise argparse.ArgumentTypeError(f"must be at least 0 and below 1; got {text}")
    return value


def add_attention_options(parser: argparse._ActionsContainer) -> None:
    parser.add_argument("--device", help="such as xpu, xpu:1, cuda or cpu (default: the best one present)")
    parser.add_argument(
        "--backend", choices=("xe", "triton", "cpu", "torch"), help="attention kernel (default: the fastest)"
    )
    parser.add_argument(
        "--tolerance",
        type=tolerance,
        default=0.0,
        help="relative error allowed in each attention call, such as 0.05 (default: 0, exact)",
    )
