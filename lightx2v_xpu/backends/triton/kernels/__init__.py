"""The kernels themselves, each named after its launcher in the folder above."""
