"""The page's pieces of HTML. Whatever comes from a user or a model is escaped here."""

import math
from html import escape

from lightx2v_xpu.ui.jobs import Finished


def header(model: str, placement: str) -> str:
    chips = "".join(f"<span class='chip'>{escape(text)}</span>" for text in (model, placement) if text)
    return f"<header><h1>lightx2v-xpu</h1><div>{chips}</div></header>"


def notice(text: str, kind: str = "hint") -> str:
    return f"<p class='notice {kind}' role='{'alert' if kind == 'problem' else 'status'}'>{escape(text)}</p>"


def figures(finished: Finished) -> str:
    video, both = finished.video, finished.comparison
    if both:
        tiles = {
            "Stock": f"{both.stock.seconds:.1f} s",
            "Accelerated": f"{video.seconds:.1f} s",
            "Speed-up": f"{both.speedup:.2f}\N{MULTIPLICATION SIGN}",
            "PSNR": "identical" if math.isinf(both.psnr) else f"{both.psnr:.1f} dB",
        }
    else:
        frames, height, width, _ = video.frames.shape
        tiles = {
            "Time": f"{video.seconds:.1f} s",
            "Size": f"{width}\N{MULTIPLICATION SIGN}{height}",
            "Frames": str(frames),
            "Attention": ", ".join(video.metadata["backend"]),
        }
    cells = "".join(f"<div><dt>{name}</dt><dd>{escape(value)}</dd></div>" for name, value in tiles.items())
    return f"<dl class='figures'>{cells}</dl>"
