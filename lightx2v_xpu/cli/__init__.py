"""The `lightx2v-xpu` command.

Each subcommand is a module here whose docstring is its help, with `configure(parser)` and
`run(args) -> int`. It imports torch and diffusers inside `run`, so that `--help` is instant.
"""

import argparse
import logging
import sys
from collections.abc import Sequence
from importlib import import_module

from lightx2v_xpu import __version__
from lightx2v_xpu.errors import UserError

COMMANDS = ("demo", "generate", "bench", "doctor", "ui")
INTERRUPTED = 130
# Wherever torchao is installed, diffusers imports it, and these then warn of things that no command here uses.
NOISY_LOGGERS = ("torchao", "torch.utils._pytree", "diffusers.quantizers.torchao")


class AboveTheBars(logging.Handler):
    """Writes to standard error without breaking a progress bar."""

    def emit(self, record: logging.LogRecord) -> None:
        from tqdm import tqdm

        tqdm.write(self.format(record), sys.stderr)


def build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="lightx2v-xpu", description="Fast attention for diffusers video pipelines on Intel GPUs."
    )
    parser.add_argument("--version", action="version", version=__version__)
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    for name in COMMANDS:
        module = import_module(f"{__name__}.{name}")
        command = commands.add_parser(name, help=module.__doc__, description=module.__doc__)
        module.configure(command)
        command.set_defaults(run=module.run)
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    args = build_parser().parse_args(argv)
    log = logging.getLogger("lightx2v_xpu")
    log.setLevel(logging.INFO)
    log.handlers = [AboveTheBars()]
    for name in NOISY_LOGGERS:
        logging.getLogger(name).setLevel(logging.ERROR)
    try:
        return int(args.run(args))
    except UserError as error:
        print(f"lightx2v-xpu: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        print("lightx2v-xpu: interrupted", file=sys.stderr)
        return INTERRUPTED
