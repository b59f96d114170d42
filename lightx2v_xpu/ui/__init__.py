"""The web page: a queue and a gallery over `generation.generate` and `generation.compare`."""

from lightx2v_xpu.ui.server import serve

__all__ = ["serve"]
