"""The `lightx2v-xpu` command.

Each subcommand is a module here whose docstring is its help, with `configure(parser)` and
`run(args) -> int`. It imports torch and diffusers inside `run`, so that `--help` is instant.
"""

import argparse
import io
import logging
import sys
from collections.abc import Sequence
from importlib import import_module

from lightx2v_xpu import __version__
from lightx2v_xpu.errors import explain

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
    parser = argparse.ArgumentParser(prog="lightx2v-xpu", description="Faster diffusers video pipelines on Intel GPUs.")
    parser.add_argument("--version", action="version", version=__version__)
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    for name in COMMANDS:
        module = import_module(f"{__name__}.{name}")
        command = commands.add_parser(name, help=module.__doc__, description=module.__doc__)
        module.configure(command)
        command.set_defaults(run=module.run)
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    if isinstance(sys.stdout, io.TextIOWrapper):  # A pipe on Windows cannot encode every file name or prompt.
        sys.stdout.reconfigure(errors="backslashreplace")
    args = build_parser().parse_args(argv)
    log = logging.getLogger("lightx2v_xpu")
    log.setLevel(logging.INFO)
    log.handlers = [AboveTheBars()]
    for name in NOISY_LOGGERS:
        logging.getLogger(name).setLevel(logging.ERROR)
    try:
        return int(args.run(args))
    except Exception as error:
        if (line := explain(error)) is None:
            raise
        print(f"lightx2v-xpu: {line}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        print("lightx2v-xpu: interrupted", file=sys.stderr)
        return INTERRUPTED
