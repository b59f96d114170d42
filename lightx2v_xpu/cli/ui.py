"""Serve a web page that queues videos, keeps them in a gallery, and compares stock with accelerated."""

import argparse
import socket
from importlib.util import find_spec

from lightx2v_xpu import assets
from lightx2v_xpu.cli.model_options import add_model_options, load
from lightx2v_xpu.cli.options import acceleration
from lightx2v_xpu.errors import UserError


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--port", type=int, help="on 127.0.0.1 (default: the first free one from 7860)")
    parser.add_argument("--output-dir", default="videos", metavar="FOLDER", help="keeps the videos (default: videos)")
    add_model_options(parser, str(assets.MODEL), "the bundled demonstration model")


def run(args: argparse.Namespace) -> int:
    if not find_spec("gradio"):
        raise UserError('The web page needs Gradio. In the clone, run: pip install -e ".[demo]"')
    try:
        socket.create_server(("127.0.0.1", args.port or 0)).close()
    except (OSError, OverflowError):
        raise UserError(f"Cannot listen on port {args.port}. Choose another, or leave --port out.") from None
    from lightx2v_xpu.ui import serve
    from lightx2v_xpu.ui.gallery import Gallery

    folder = Gallery(args.output_dir).folder  # A bad one is refused before the long wait for the model.
    serve(load(args), port=args.port or None, output_dir=folder, **acceleration(args))
    return 0
