"""Heavy tails: a median that ignores them, and what normal scores imply about the keys that no sample covers."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from lightx2v_xpu.attention.approx.replay import constant


def median(x: Tensor, dim: int) -> Tensor:
    """It keeps `dim`. PyTorch's raises on a GPU if the user has asked for deterministic algorithms."""
    return x.topk(x.shape[dim] // 2 + 1, dim, sorted=False).values.amin(dim, keepdim=True)


def log_mean_exp(deviation: Tensor, count: int) -> Tensor:
    """Of `count` scores with mean 0: deviation^2 / 2, turning linear once the largest score dominates."""
    return F.huber_loss(deviation, torch.zeros_like(deviation), reduction="none", delta=math.sqrt(2 * math.log(count)))


def rare_key_error(mass: Tensor, variance: Tensor, keys: int) -> Tensor:
    """A row's squared error per unit of skipped `mass` and of the values' variance, at this variance of scores.

    In a peaked head most of the error comes from one row in a thousand, where a skipped key happens to score
    very high. A sample misses such rows, but the mass is easy to measure, and it fixes their rate.
    """
    deviation = variance.sqrt()
    points, density = _normal(mass.device)
    mean = (mass * (2 / keys)).log_() - log_mean_exp(deviation, keys)
    share = torch.addcmul(mean[..., None], deviation[..., None], points).sigmoid_()
    weights = share * density
    return (weights * share).sum(-1) / weights.sum(-1).clamp_(min=1e-30)


@constant
def _normal(device: torch.device) -> tuple[Tensor, Tensor]:
    points = torch.linspace(0, 8, 17, dtype=torch.float32, device=device)
    return points, (-(points**2) / 2).exp()
