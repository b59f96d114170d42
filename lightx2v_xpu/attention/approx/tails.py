"""What normally distributed scores imply about the keys of skipped blocks, which no sample can cover."""

import math

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

POINTS = np.linspace(0, 8, 17)
NORMAL_DENSITY = np.exp(-(POINTS**2) / 2)


def log_mean_exp(deviation: Tensor, count: int) -> Tensor:
    """Of `count` scores with mean 0: deviation^2 / 2, turning linear once the largest score dominates."""
    return F.huber_loss(deviation, torch.zeros_like(deviation), reduction="none", delta=math.sqrt(2 * math.log(count)))


def rare_key_error(mass: np.ndarray, variance: np.ndarray, keys: int) -> np.ndarray:
    """A row's squared error per unit of skipped `mass` and of the values' variance, at this variance of scores.

    In a peaked head most of the error comes from one row in a thousand, where a skipped key happens to score
    very high. A sample misses such rows, but the mass is easy to measure, and it fixes their rate.
    """
    deviation = np.sqrt(variance)
    with np.errstate(all="ignore"):
        mean = np.log(2 * mass / keys) - log_mean_exp(torch.from_numpy(deviation), keys).numpy()
        share = 1 / (1 + np.exp(-mean[..., None] - deviation[..., None] * POINTS))
        return np.asarray(share**2 @ NORMAL_DENSITY / (share @ NORMAL_DENSITY + 1e-300))
