"""Spending the budget: the precision, and for each head the sparsity, that together take the least time."""

import math
from functools import partial
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from lightx2v_xpu.attention.approx.forecast import Forecast
from lightx2v_xpu.attention.approx.parts import head_numbers
from lightx2v_xpu.attention.approx.replay import constant, together

# The time of a listed block, relative to exact attention, whose tiles on NVIDIA are taller.
INT8_TIME = 0.8
PLAIN_TIME = {"cuda": 1.13}
# The squared error of rounding the packed tensors and the output to bf16.
ROUNDING = 0.004**2
PRICES = 256
# The further off a forecast was, the more a mend overshoots, by this power.
OVERSHOOT = 1.25


class Outline(NamedTuple):
    """What the host needs to know of a plan."""

    int8: bool
    density: float
    error: float
    """As forecast."""
    floor: float
    """The part of it that no block can mend."""
    time: float
    """Relative to exact attention; infinite if no plan stays within the error."""

    def lowered(self, measured: float, wanted: float) -> float:
        """The error to plan for, if skipped blocks are the reason that a higher one than `wanted` was `measured`."""
        floor = min(self.floor, wanted) ** 2
        cut = ((wanted**2 - floor) / (measured**2 - floor)) ** OVERSHOOT
        return math.sqrt(floor + max(self.error**2 - floor, 0) * cut)


class Plan(NamedTuple):
    levels: Tensor
    """[H]: each head's column in the forecast. The next three are its entries there."""
    threshold: Tensor
    gain: Tensor
    skipped: Tensor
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
    int8, block_time, prices = _choices(precisions, forecast.error.device)
    heads = head_numbers(len(forecast.error), int8.device)

    def by_price() -> tuple[Tensor, Tensor]:
        """At one price for all heads, no head can save a block more cheaply than another."""
        offers = torch.addcmul(forecast.error, prices, forecast.skipped, value=-1).argmin(-1)
        return offers, _at(forecast.error, offers).sum(1)

    def room() -> tuple[Tensor, Tensor]:
        floor = int8 * forecast.int8_error + ROUNDING
        return floor, error**2 - floor

    (offers, totals), (floor, budget), table = together(by_price, room, partial(torch.stack, forecast[:4]))

    def spend() -> Tensor:
        levels = offers.index_select(0, torch.searchsorted(totals[1:], budget, right=True))
        # What is left over goes to the one head that can do most with it.
        saved, spent = _at(table[2:], levels)
        within = forecast.error <= (spent + (budget - spent.sum(1))[:, None])[..., None]
        further, level = (forecast.skipped * within).max(2)
        return level.where(heads == (further - saved).argmax(1, keepdim=True), levels)

    levels, possible = together(spend, lambda: (budget > 0) & (forecast.error.sum() < math.inf))
    entries = _at(table, levels)
    saved, spent = entries[2:].sum(2)
    time = torch.addcmul(block_time, block_time, saved, value=-1).masked_fill_(~possible, math.inf)
    best = time.argmin(0, keepdim=True)
    (threshold, gain, skipped, _), chosen, figures = together(
        lambda: entries.index_select(1, best)[:, 0],
        lambda: levels.index_select(0, best)[0],
        lambda: torch.stack((int8, 1 - saved, (floor + spent).sqrt_(), floor.sqrt(), time), dim=1).index_select(
            0, best
        )[0],
    )
    return Plan(chosen, threshold, gain, skipped, figures)


def tighter(forecast: Forecast, error: float, plan: Plan, int8: bool) -> Plan:
    """A plan for a lower `error` that keeps every block of `plan`. If there is none, it keeps all blocks."""
    levels = torch.arange(forecast.error.shape[1], device=plan.levels.device).minimum(plan.levels[:, None])
    threshold, gain, skipped, errors = (table.gather(1, levels) for table in forecast[:4])
    return cheapest(forecast._replace(threshold=threshold, gain=gain, skipped=skipped, error=errors), error, (int8,))


def _at(table: Tensor, levels: Tensor) -> Tensor:
    """The entries of `table` [..., H, levels] for each row of `levels` [n, H]."""
    return table.mT.gather(-2, levels.expand(*table.shape[:-2], -1, -1))


@constant
def _choices(precisions: tuple[bool, ...], device: torch.device) -> tuple[Tensor, ...]:
    """The precisions, a block's time in each, and every price worth trying for a skipped block."""
    times = [INT8_TIME if int8 else PLAIN_TIME.get(device.type, 1) for int8 in precisions]
    prices = F.pad(torch.logspace(-9, 3, PRICES, dtype=torch.float32, device=device), (1, 0))
    int8, block_time = torch.tensor((precisions, times), dtype=torch.float32, device=device)
    return int8, block_time, prices[:, None, None]
