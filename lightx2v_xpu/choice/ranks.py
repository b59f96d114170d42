"""One choice for all the ranks of a process group: its first rank's.

The answer travels through the group's key-value store. A collective would hang as soon as one rank
met a class of call that another did not, as happens when tokens are split unevenly.
"""

from contextlib import suppress
from datetime import timedelta
from typing import Any

import torch

# Ranks that split one sequence reach a call together, but the first may then need minutes to check kernels.
ARRIVAL = timedelta(seconds=10)
DECISION = timedelta(seconds=900)


class Ranks:
    def __init__(self, group: Any) -> None:
        self.group = group
        self.leads = group.rank() == 0
        self._store = torch.distributed.distributed_c10d._get_process_group_store(group)  # torch 2.8 has no public way.

    def announce(self, question: str) -> None:
        self._set(f"asked/{question}", "1")

    def publish(self, question: str, answer: str) -> None:
        self._set(f"answered/{question}", answer)

    def receive(self, question: str) -> str | None:
        """The first rank's answer. None if it has no such question, or is gone."""
        with suppress(RuntimeError):
            self._store.wait([f"{__name__}/asked/{question}"], ARRIVAL)
            self._store.wait([key := f"{__name__}/answered/{question}"], DECISION)
            return str(self._store.get(key).decode())
        return None

    def _set(self, key: str, value: str) -> None:
        with suppress(RuntimeError):  # The group may have been destroyed.
            self._store.set(f"{__name__}/{key}", value)
