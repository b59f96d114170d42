"""Kernel sources, and the SPIR-V that the Xe launcher loads."""
