"""Timing of rival calls, in turns, so that a drifting clock or a busy machine treats them alike."""

import math
import time
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, nullcontext
from typing import Any, NamedTuple

import torch

# Shorter calls are timed in a burst, as a model issues them: waiting for the device would swamp one.
SHORTEST_SAMPLE = 2e-3
MOST_ROUNDS = 51


class Rival(NamedTuple):
    call: Callable[[], Any]
    setting: Callable[[], AbstractContextManager[Any]] = nullcontext
    """Entered around the calls, outside the timed span."""


def wait(device: torch.device) -> None:
    if device.type != "cpu":
        torch.get_device_module(device).synchronize(device)


def seconds(rival: Rival, device: torch.device, calls: int = 1) -> float:
    """Wall time per call, the host's share included."""
    with rival.setting():
        wait(device)
        start = time.perf_counter()
        for _ in range(calls):
            rival.call()
        wait(device)
        return (time.perf_counter() - start) / calls


def race(rivals: Mapping[str, Rival], device: torch.device, budget: float, rounds: int) -> dict[str, list[float]]:
    """Samples of each warm rival's time: at least `rounds`, and more until `budget` seconds have passed."""
    deadline = time.perf_counter() + budget
    samples: dict[str, list[float]] = {name: [] for name in rivals}
    first = {name: seconds(rival, device) for name, rival in rivals.items()}
    fastest = min(first.values())
    # The host's start counts for less in a longer burst, so close rivals get bursts of one length.
    bursts = {name: math.ceil(SHORTEST_SAMPLE / (fastest if t < 2 * fastest else t)) for name, t in first.items()}
    order = list(rivals)
    for turn in range(max(rounds, MOST_ROUNDS)):
        if turn >= rounds and time.perf_counter() > deadline:
            break
        for name in order:
            timed_already = turn == 0 and bursts[name] == 1
            samples[name].append(first[name] if timed_already else seconds(rivals[name], device, bursts[name]))
        order.append(order.pop(0))
    return samples
