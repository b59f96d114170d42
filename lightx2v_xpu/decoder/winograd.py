"""Winograd's minimal filtering along time (Lavin and Gray, 2016).

A convolution with three taps makes n frames from n + 2. Done directly, that is 3n convolutions of single pictures.
Done as a product of polynomials at n + 2 points, it is n + 2: half as many for four frames.
"""

from typing import NamedTuple

import numpy as np

from lightx2v_xpu.backends.triton.activation import Matrix


class Transform(NamedTuple):
    """frames = mix @ [convolve(picture, kernel) for picture, kernel in zip(spread @ inputs, taps @ weight)]"""

    spread: Matrix
    taps: Matrix
    mix: Matrix


def _at(*points: float) -> Transform:
    def powers(count: int) -> np.ndarray:
        """The last point is infinity, where a polynomial's value is its leading coefficient."""
        return np.vstack([np.vander(points, count, increasing=True), np.eye(count)[-1]])

    size = len(points) + 1
    spread, taps, mix = np.linalg.inv(powers(size)).T, powers(3), powers(size - 2).T
    # Rows of unit length keep pictures and kernels in the range of the originals, which fp16 needs.
    a, b = (np.linalg.norm(matrix, axis=1, keepdims=True) for matrix in (spread, taps))
    return Transform(*(tuple(map(tuple, each.round(12).tolist())) for each in (spread / a, taps / b, mix * (a * b).T)))


# By the number of frames. These points magnify rounding 1.3 and 2.2 times; the textbook's 0, ±1, ±2 give 3.3.
TRANSFORMS = {2: _at(0, 1, -1), 4: _at(0, 2 / 3, -2 / 3, 3 / 2, -3 / 2)}
