"""Synthetic changes to Q, K and V that make attention hard to approximate, or its error hard to estimate."""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Generator, Tensor

Inputs = tuple[Tensor, Tensor, Tensor]
FEW = 8


def _few(x: Tensor, rng: Generator) -> Tensor:
    return torch.randperm(x.shape[1], generator=rng, device=x.device)[:FEW]


def _normal(x: Tensor, rng: Generator) -> Tensor:
    return torch.randn(x.shape, generator=rng, device=x.device).to(x.dtype)


def noise(q: Tensor, k: Tensor, v: Tensor, rng: Generator) -> Inputs:
    """No structure at all."""
    return _normal(q, rng), _normal(k, rng), _normal(v, rng)


def outlier_channels(q: Tensor, k: Tensor, v: Tensor, rng: Generator) -> Inputs:
    """One channel of K has a mean of 200, and another 30 times the usual spread."""
    q, k = q.clone(), k.clone()
    k[..., 3] += 200
    k[..., 7] *= 30
    q[..., 7] /= 30
    return q, k, v


def outlier_keys(q: Tensor, k: Tensor, v: Tensor, rng: Generator) -> Inputs:
    """A few keys are ten times as long as the rest."""
    k = k.clone()
    k[:, _few(k, rng)] *= 10
    return q, k, v


def sink_keys(q: Tensor, k: Tensor, v: Tensor, rng: Generator) -> Inputs:
    """Every query adds 10 to its scores for a few keys, whose values are near zero."""
    q, k, v = q.clone(), k.clone(), v.clone()
    sinks = _few(k, rng)
    q[..., 0], k[..., 0] = 2 * q.shape[-1] ** 0.5, 0
    k[:, sinks, :, 0] = 5
    v[:, sinks] *= 0.1
    return q, k, v


def loud_rows(q: Tensor, k: Tensor, v: Tensor, rng: Generator) -> Inputs:
    """A few rows each single out one distant key, whose value is a hundred times the usual size."""
    q, v = q.clone(), v.clone()
    keys = _few(k, rng)
    q[:, _few(q, rng)] = 3 * (k[:, keys] - k.mean(1, keepdim=True))
    v[:, keys] *= 100
    return q, k, v


def sharp_rows(q: Tensor, k: Tensor, v: Tensor, rng: Generator) -> Inputs:
    """Most rows average the values away; a few pick out single ones, and so have far larger outputs."""
    rows = _few(q, rng)
    flat = q * 0.1
    flat[:, rows] = 20 * _normal(q[:, rows], rng)
    return flat, k, _normal(v, rng)


def distant_keys(
    q: Tensor, k: Tensor, v: Tensor, rng: Generator, count: int = 16, strength: float = 1.2, changed: str = "both"
) -> Inputs:
    """Each of `count` queries matches one distant key of ordinary size, as when a model tracks an object.

    What is `changed` to make a pair is its "query", its "key" or "both".
    """
    rows, keys = torch.randperm(k.shape[1], generator=rng, device=k.device)[: 2 * count].chunk(2)
    centre = k.float().mean(1, keepdim=True)
    own, other = q[:, rows].float(), k[:, keys] - centre
    direction = F.normalize({"query": other, "key": own, "both": _normal(own, rng)}[changed], dim=-1)
    q, k = q.clone(), k.clone()
    k[:, keys] = (centre + direction * other.norm(dim=-1, keepdim=True)).to(k.dtype)
    if changed != "key":
        q[:, rows] = (0.9 * own + strength * direction * own.norm(dim=-1, keepdim=True)).to(q.dtype)
    return q, k, v


HARD_INPUTS: dict[str, Callable[[Tensor, Tensor, Tensor, Generator], Inputs]] = {
    make.__name__.replace("_", " "): make
    for make in (noise, outlier_channels, outlier_keys, sink_keys, loud_rows, sharp_rows, distant_keys)
}
