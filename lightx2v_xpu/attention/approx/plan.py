"""Spending the budget: the precision, and for each head the sparsity, that together take the least time."""

import math
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from lightx2v_xpu.attention.approx.forecast import Forecast
from lightx2v_xpu.attention.approx.replay import constant

# The time of a listed block, relative to exact attention, whose tiles on NVIDIA are taller.
INT8_TIME = 0.8
PLAIN_TIME = {"cuda": 1.13}
# The squared error of rounding the packed tensors and the output to bf16.
ROUNDING = 0.004**2
PRICES = 160


class Outline(NamedTuple):
    """What the host needs to know of a plan."""

    int8: bool
    density: float
    error: float
    """As forecast."""
    time: float
    """Relative to exact attention; infinite if no plan stays within the error."""


class Plan(NamedTuple):
    levels: Tensor
    """[H]: each head's column in the forecast. The next two are its entries there."""
    threshold: Tensor
    gain: Tensor
    figures: Tensor

    def outline(self) -> Outline:
        """This waits for the device."""
        int8, *rest = self.figures.tolist()
        return Outline(bool(int8), *rest)

    def runs_int8_within(self, time: float) -> Tensor:
        """What the outline would say, without the wait."""
        int8, *_, taken = self.figures
        return (int8 > 0) & (taken <= time)


def cheapest(forecast: Forecast, error: Tensor | float, precisions: tuple[bool, ...]) -> Plan:
    """The fastest plan expected to stay within the relative `error`. `precisions` says whether each is int8."""
    int8, prices = _choices(precisions, forecast.error.device)
    floor = int8 * forecast.int8_error + ROUNDING
    budget = error**2 - floor

    # At one price for all heads, no head can save a block more cheaply than another.
    offers = torch.addcmul(forecast.error, prices * error**2, forecast.skipped, value=-1).argmin(-1)
    affordable = _at(forecast.error, offers).sum(1) <= budget[:, None]
    levels = offers[affordable[:, 1:].sum(1)]

    # What is left over goes to the one head that can do most with it.
    spent, saved = _at(forecast.error, levels), _at(forecast.skipped, levels)
    within = forecast.error - spent[..., None] <= (budget - spent.sum(1))[:, None, None]
    further, level = (forecast.skipped - saved[..., None]).where(within, -1).max(2)
    head = further.argmax(1, keepdim=True)
    levels.scatter_(1, head, level.gather(1, head))

    density, expected = 1 - _at(forecast.skipped, levels).sum(1), floor + _at(forecast.error, levels).sum(1)
    possible = (budget > 0) & (forecast.error.sum() < math.inf)
    plain_time = PLAIN_TIME.get(int8.device.type, 1)
    time = (density * (plain_time + (INT8_TIME - plain_time) * int8)).where(possible, math.inf)
    best = time.argmin(0, keepdim=True)
    levels, figures = levels[best], torch.stack((int8, density, expected.sqrt(), time), dim=1)[best]
    return Plan(levels[0], _at(forecast.threshold, levels)[0], _at(forecast.gain, levels)[0], figures[0])


def tighter(forecast: Forecast, error: float, plan: Plan, int8: bool) -> Plan:
    """A plan for a lower `error` that keeps every block of `plan`. If there is none, it keeps all blocks."""
    levels = torch.arange(forecast.error.shape[1], device=plan.levels.device).minimum(plan.levels[:, None])
    threshold, gain, skipped, errors = (table.gather(1, levels) for table in forecast[:4])
    return cheapest(Forecast(threshold, gain, skipped, errors, forecast.int8_error), error, (int8,))


def _at(table: Tensor, levels: Tensor) -> Tensor:
    """The entries of `table` [H, levels] for each row of `levels` [n, H]."""
    return table.T.gather(0, levels)


@constant
def _choices(precisions: tuple[bool, ...], device: torch.device) -> tuple[Tensor, Tensor]:
    """The precisions, and every price worth trying: what skipping a block is worth, relative to the budget."""
    prices = F.pad(torch.logspace(-4, 3, PRICES, dtype=torch.float32, device=device), (1, 0))
    return torch.tensor(precisions, dtype=torch.float32, device=device), prices[:, None, None]
