"""Launchers for the Triton kernels. Only `kernels/` imports Triton, and only on a first launch."""
