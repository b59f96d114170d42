"""Attention within an error budget. `control` runs the steps; docs/tolerance.md explains them."""
