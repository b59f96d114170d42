"""Builds and checks the Xe kernel without an Intel GPU. docs/xe.md says when to run which."""

from pathlib import Path

BUILD = Path(__file__).parents[2] / "build"
