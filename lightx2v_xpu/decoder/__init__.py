"""Faster ways to run a video VAE's decoder, and the choice between them. README.md has the design."""
