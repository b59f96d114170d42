"""Options that several subcommands share."""

import argparse
from typing import Any

from lightx2v_xpu.errors import UserError
from lightx2v_xpu.presets import PRESETS

BACKENDS = ("xe", "triton", "cpu", "torch")
"""`backends.NAMES`, which `--help` cannot import without waiting for torch."""
DTYPE_NAMES = (("bf16", "bfloat16"), ("fp16", "float16"), ("fp32", "float32"))


def tolerance(text: str) -> float:
    value = float(text)
    if not 0 <= value < 1:
        raise argparse.ArgumentTypeError(f"must be at least 0 and below 1; got {text}")
    return value


def add_attention_options(parser: argparse._ActionsContainer, default: float | None = 0.0) -> None:
    parser.add_argument("--device", help="such as xpu, xpu:1, cuda or cpu (default: the best one present)")
    parser.add_argument("--backend", choices=BACKENDS, help="attention kernel (default: the fastest)")
    parser.add_argument(
        "--tolerance",
        type=tolerance,
        default=default,
        help="relative error allowed in each attention call, such as 0.05 "
        + ("(default: the preset's)" if default is None else "(default: 0, exact)"),
    )


def add_acceleration_options(parser: argparse._ActionsContainer) -> None:
    """Each is None unless it is given."""
    parser.add_argument("--preset", choices=PRESETS, help="fast and fastest approximate (default: exact)")
    add_attention_options(parser, None)
    parser.add_argument(
        "--step-cache",
        type=tolerance,
        metavar="T",
        help="skip steps whose output can be predicted within this error, such as 0.04 (default: the preset's)",
    )
    parser.add_argument(
        "--int8", action="store_true", default=None, help="keep the blocks' weights in 8 bits, and use int8 products"
    )
    parser.add_argument(
        "--compile", action=argparse.BooleanOptionalAction, help="compile the blocks (default: when the job repays it)"
    )
    parser.set_defaults(int8_products=None)  # --int8 reaches them through the model that it loads.


def acceleration(args: argparse.Namespace) -> dict[str, Any]:
    """The keywords of `enable_xpu_acceleration` and of `compare`."""
    as_given = {name: getattr(args, name) for name in ("tolerance", "step_cache", "compile", "backend")}
    return {"preset": args.preset or "exact", "int8": args.int8_products, **as_given}


def check_backend(name: str | None, device: Any) -> None:
    """Refuse, before any weights are loaded, a kernel that cannot run on the device."""
    from lightx2v_xpu import backends
    from lightx2v_xpu.placement.devices import pick_device

    device = pick_device(device)
    if name and (reason := backends.get(name).missing(device)):
        raise UserError(f"The {name} back end cannot run on {device}: {reason}")


def add_dtype_option(parser: argparse._ActionsContainer, names: tuple[str, ...], help: str) -> None:
    """Each dtype has two names, and the option gives the one in `names`."""
    other = {a: b for pair in DTYPE_NAMES for a, b in (pair, pair[::-1]) if b in names}
    parser.add_argument("--dtype", type=lambda name: other.get(name, name), choices=names, help=help)
