"""Spending the budget: the precision, and for each head the sparsity, that together take the least time."""

from typing import NamedTuple

import numpy as np

from lightx2v_xpu.attention.approx.forecast import Forecast

# The time of a block with int8 scores, relative to 16-bit.
INT8_TIME = 0.8
# The squared error of rounding the packed tensors and the output to bf16.
ROUNDING = 0.004**2
# What a block is worth in squared error, relative to the budget: every exchange rate worth trying.
PRICES = np.geomspace(1e-3, 1e3, 160)


class Plan(NamedTuple):
    int8: bool
    threshold: np.ndarray
    """[H]"""
    gain: np.ndarray
    """[H]"""
    density: float
    time: float
    """Relative to exact attention."""


def cheapest(forecast: Forecast, error: float, int8: bool) -> Plan | None:
    """The fastest plan expected to stay within the relative `error`, if there is one."""
    plans = [_plan(forecast, error**2 - ROUNDING, int8=False)]
    if int8:
        plans.append(_plan(forecast, error**2 - ROUNDING - forecast.int8_error, int8=True))
    return min(filter(None, plans), key=lambda plan: plan.time, default=None)


def _plan(forecast: Forecast, budget: float, int8: bool) -> Plan | None:
    """At one price for all heads, no head can save a block more cheaply than another."""
    if not (budget > 0 and np.isfinite(forecast.error).all()):
        return None
    heads = np.arange(len(forecast.error))
    offers = (forecast.error - budget * PRICES[:, None, None] * forecast.skipped).argmin(-1)
    affordable = offers[forecast.error[heads, offers].sum(-1) <= budget]
    levels = affordable[-1] if len(affordable) else np.zeros_like(heads)

    # What is left over goes to the one head that can do most with it.
    spent, saved = forecast.error[heads, levels], forecast.skipped[heads, levels]
    within = forecast.error - spent[:, None] <= budget - spent.sum()
    further = np.where(within, forecast.skipped - saved[:, None], -1)
    head, level = np.unravel_index(further.argmax(), further.shape)
    levels[head] = level

    density = 1 - float(forecast.skipped[heads, levels].sum())
    time = density * (INT8_TIME if int8 else 1)
    return Plan(int8, forecast.threshold[heads, levels], forecast.gain[heads, levels], density, time)
