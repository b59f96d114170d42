"""What the choice needs to know of an operation and of its kernels."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping
from typing import ClassVar, NamedTuple, Protocol

import torch

from lightx2v_xpu.errors import is_circumstantial

TORCH = "torch"
"""The name of every operation's plain PyTorch form, which serves wherever no kernel is right and faster."""
LONGEST_MESSAGE = 300


class Kernel(Protocol):
    """One way to compute an operation. Its class takes no arguments, so that a child process can make another."""

    def missing(self, device: torch.device) -> str | None:
        """Why it cannot run on `device` and what to install, or None if it can. Cheap."""

    def describe(self, device: torch.device) -> str:
        """The build that runs on `device`. When this changes, the saved choices are stale."""


class Verdict(NamedTuple):
    fault: str | None = None
    lasting: bool = True
    """False when the circumstances are to blame, such as a full memory, so that the next process tries again."""

    @staticmethod
    def of(error: Exception) -> "Verdict":
        message = " ".join(f"{type(error).__name__}: {error}".split())[:LONGEST_MESSAGE]
        return Verdict(f"it raised {message}", lasting=not is_circumstantial(error))


class Standings(NamedTuple):
    seconds: dict[str, float]
    """Of the kernels that were right."""
    faults: dict[str, Verdict]
    representative: bool
    """False if the call's own result is not finite. Then nothing was verified, and the times may be unusual."""


type Trial = Callable[[list[str]], Standings]
"""Races the named kernels, of which the last is `TORCH`, usually by `contest`. One that it leaves out cannot win."""


class Operation[K: Kernel, V](ABC):
    """Work that kernels of type K can do. It has one instance, which holds no state.

    A variant, V, is the features of a call that lead a kernel down other code, such as its dtype. Each is checked by
    itself. It must pickle, and its `str` is its name in the cache and in messages.
    """

    name: ClassVar[str]

    @abstractmethod
    def kernels(self, device: torch.device) -> Mapping[str, K]:
        """The candidates for this type of device, by name, in order of preference."""

    @abstractmethod
    def fault(self, kernel: K, variant: V, device: torch.device, under_load: bool) -> str | None:
        """What `kernel` gets wrong on small, hard inputs, as in "it gave wrong values", or None. It may raise.

        `under_load` asks for one more call that fills the device, to draw out a crash or hang that small ones do not.
        """

    def examples(self, device: torch.device, full: bool) -> Iterable[tuple[V, Trial | None]]:
        """What `doctor` checks: a variant for each dtype, or with `full` for each path through the code.

        One that is worth timing comes with a trial on typical, synthetic inputs.
        """
        return ()

    def takes(self, kernel: K, variant: V, device: torch.device) -> bool:
        """False for a variant that `kernel` is never given, and so need not pass."""
        return True

    def check(self, kernel: K, variant: V, device: torch.device, under_load: bool = False) -> Verdict:
        try:
            return Verdict(self.fault(kernel, variant, device, under_load))
        except Exception as error:
            return Verdict.of(error)
