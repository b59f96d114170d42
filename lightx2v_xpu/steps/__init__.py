"""Skipping whole passes of a denoiser, by extrapolating its output. README.md has the design."""

from lightx2v_xpu.steps.skipper import Skipper, Tally

__all__ = ["Skipper", "Tally"]
