"""The web page: a thin front end over `generation.generate` and `generation.compare`."""

from lightx2v_xpu.ui.page import serve

__all__ = ["serve"]
