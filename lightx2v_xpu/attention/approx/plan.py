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
    levels: np.ndarray
    """[H]: each head's column in the forecast."""
    threshold: np.ndarray
    """[H]"""
    gain: np.ndarray
    """[H]"""
    density: float
    error: float
    """As forecast."""
    time: float
    """Relative to exact attention."""


def cheapest(forecast: Forecast, error: float, int8: bool) -> Plan | None:
    """The fastest plan expected to stay within the relative `error`, if there is one."""
    plans = [_plan(forecast, error, precision) for precision in {False, int8}]
    return min(filter(None, plans), key=lambda plan: plan.time, default=None)


def tighter(forecast: Forecast, error: float, plan: Plan) -> Plan | None:
    """A plan for a lower `error` that builds on `plan`: the same precision, its blocks, and more."""
    levels = np.minimum(np.arange(forecast.error.shape[1]), plan.levels[:, None])
    tables = (np.take_along_axis(table, levels, axis=1) for table in forecast[:4])
    found = _plan(Forecast(*tables, forecast.int8_error), error, plan.int8)
    return found if found is not None and found.density > plan.density else None


def _plan(forecast: Forecast, error: float, int8: bool) -> Plan | None:
    """At one price for all heads, no head can save a block more cheaply than another."""
    floor = ROUNDING + (forecast.int8_error if int8 else 0)
    budget = error**2 - floor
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
    expected = float(np.sqrt(floor + forecast.error[heads, levels].sum()))
    return Plan(int8, levels, forecast.threshold[heads, levels], forecast.gain[heads, levels], density, expected, time)
