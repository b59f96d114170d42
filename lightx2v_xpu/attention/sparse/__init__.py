"""Attention within an error budget: skip blocks, round to int8, and check the result. README.md has the design."""

from lightx2v_xpu.attention.sparse.control import approximate, declined

__all__ = ["approximate", "declined"]
