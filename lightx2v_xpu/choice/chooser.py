"""From a kind of call to a kernel: remembered, read from disk, heard from the first rank, or measured."""

import logging
import threading
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch.autograd import forward_ad

from lightx2v_xpu.choice import isolation
from lightx2v_xpu.choice.operation import TORCH, Kernel, Operation, Trial, Verdict
from lightx2v_xpu.choice.ranks import Ranks
from lightx2v_xpu.choice.store import Store
from lightx2v_xpu.errors import is_out_of_memory

logger = logging.getLogger(__name__)

# A kernel must beat PyTorch by this much, since other calls of the kind may favour it less.
LEAD = 1.03
PASSED, FAILED = "passed", "failed: "
SLOWER = "it is no faster than PyTorch for such calls"
TRANSFORMED = "the kernels do not support forward-mode autodiff, vmap or torch.func's other transforms"


class Choice(NamedTuple):
    name: str
    reason: str | None = None
    """Why no kernel serves, if the name is `TORCH`."""


_choices: dict[tuple[str, torch.device, Hashable], Choice] = {}
_choosers: dict[tuple[str, torch.device], "Chooser[Any, Any]"] = {}
_timings: dict[tuple[str, torch.device, Hashable], Sequence[float]] = {}
_ranks: Ranks | None = None
_lock = threading.RLock()


def choose[K: Kernel, V](
    operation: Operation[K, V], device: torch.device, kind: Hashable, variants: Sequence[V], trial: Trial | None = None
) -> Choice:
    """The kernel for calls of one `kind`, whose `str` names it in the cache. After the first call, one lookup.

    A kernel must pass its check for all `variants` and win the `trial`. Without one, the first to pass serves.
    """
    key = (operation.name, device, kind)
    if is_transformed():
        return Choice(TORCH, TRANSFORMED)
    if known := _choices.get(key):
        return known
    with _lock:
        if key in _choices:
            return _choices[key]
        chooser = _chooser(operation, device)
        if not chooser.kernels:
            return _choices.setdefault(key, Choice(TORCH, chooser.reasons({})))
        if is_capturing(device):
            untimed = Choice(TORCH, "kernels cannot be timed during graph capture; make one call before it")
            return chooser.saved(kind) or untimed
        with undisturbed(device):
            return _choices.setdefault(key, _agree(chooser, kind, variants, trial))


def recall(
    operation: Operation[Any, Any], device: torch.device, kind: Hashable, measure: Callable[[], Sequence[float]]
) -> Sequence[float]:
    """Timings for calls of one `kind`, where no one kernel is the answer. They are measured once, and kept on disk."""
    key = (operation.name, device, kind)
    if known := _timings.get(key):
        return known
    with _lock:
        store, question = _chooser(operation, device).store, f"timing: {kind}"
        with store.exclusive(), undisturbed(device):
            try:
                found = [float(word) for word in store.read()[question].split(" ")]
            except (KeyError, ValueError):
                logger.info("Timing the %s kernels on %s (%s)", operation.name, device, kind)
                found = [round(seconds, 4) for seconds in measure()]
                store.add(question, " ".join(map(str, found)))
        return _timings.setdefault(key, found)


def is_transformed() -> bool:
    """Whether tensors may carry what no kernel sees: a tangent, or a batch dimension of `vmap`'s."""
    return forward_ad._current_level >= 0 or torch._C._are_functorch_transforms_active()


def follow(group: Any = None) -> None:
    """Let the first rank of `group`, or of the world, choose for all. Every rank calls this; it does not wait."""
    global _ranks
    group = group or torch.distributed.group.WORLD
    with _lock:
        if _ranks is None or _ranks.group is not group:
            _ranks = Ranks(group)
            _choices.clear()


class Chooser[K: Kernel, V]:
    """The kernels of one operation on one device, and what is known of them."""

    def __init__(self, operation: Operation[K, V], device: torch.device) -> None:
        self.operation, self.device = operation, device
        candidates = operation.kernels(device)
        self.missing = {name: reason for name, kernel in candidates.items() if (reason := kernel.missing(device))}
        self.kernels = {name: kernel for name, kernel in candidates.items() if name not in self.missing}
        self.store = Store(operation, device, {name: kernel.describe(device) for name, kernel in self.kernels.items()})
        self._verdicts: dict[str, Verdict] = {}

    def run_check(self, name: str, variant: V) -> Verdict:
        # A GPU's check compiles kernels. That pause deserves a line even if logging was never set up.
        level = logging.INFO if self.device.type == "cpu" else logging.WARNING
        logger.log(level, "Checking the %s %s kernel on %s (%s)", name, self.operation.name, self.device, variant)
        if isolation.needed(self.device):
            return isolation.check_in_child(self.operation, self.kernels[name], variant, self.device)
        return self.operation.check(self.kernels[name], variant, self.device)

    def remembered(self) -> dict[str, str]:
        """The saved choices, and the saved checks that failed."""
        return {question: answer for question, answer in self.store.read().items() if answer != PASSED}

    def verdict(self, name: str, variants: Sequence[V]) -> Verdict:
        """The first failure among the variants that this kernel would be given, if there is one."""
        for variant in variants:
            if not self.operation.takes(self.kernels[name], variant, self.device):
                continue
            key = f"check {name}: {variant}"
            if key not in self._verdicts:
                saved = self.store.read().get(key, "")
                if saved == PASSED:
                    self._verdicts[key] = Verdict()
                elif saved.startswith(FAILED):
                    self._note(name, key, Verdict(saved.removeprefix(FAILED)))
                else:
                    self._note(name, key, self.run_check(name, variant))
            if self._verdicts[key].fault:
                return self._verdicts[key]
        return Verdict()

    def _note(self, name: str, key: str, verdict: Verdict) -> None:
        self._verdicts[key] = verdict
        if verdict.lasting:
            self.store.add(key, FAILED + verdict.fault if verdict.fault else PASSED)
        if verdict.fault:
            message = "Passing over the %s %s kernel: %s. See `lightx2v-xpu doctor`."
            logger.warning(message, name, self.operation.name, verdict.fault)

    def parse(self, answer: str | None) -> Choice | None:
        """An answer from the disk or another rank, if it is one that can hold here."""
        name, _, reason = (answer or "").partition(": ")
        return Choice(name, reason or None) if name in self.kernels or (name == TORCH and reason) else None

    def saved(self, kind: Hashable) -> Choice | None:
        return self.parse(self.store.read().get(_question(kind)))

    def decide(self, kind: Hashable, variants: Sequence[V], trial: Trial | None) -> Choice:
        with self.store.exclusive():
            if saved := self.saved(kind):
                return saved
            verdicts = {name: self.verdict(name, variants) for name in self.kernels}
            names = [name for name, verdict in verdicts.items() if not verdict.fault]
            times, lasting = dict.fromkeys(names, 0.0), True
            if names and trial:
                logger.info("Timing the %s kernels on %s (%s)", self.operation.name, self.device, kind)
                times, faults, lasting = trial([*names, TORCH])
                for name, verdict in faults.items():
                    self._note(name, f"check {name}: {kind}", verdict)
                verdicts |= faults
            choice = self._winner(times, verdicts)
            if lasting and all(verdict.lasting for verdict in verdicts.values()):
                self.store.add(_question(kind), _answer(choice))
            return choice

    def _winner(self, times: dict[str, float], verdicts: dict[str, Verdict]) -> Choice:
        best = min(times, key=lambda name: times[name] / (LEAD if name == TORCH else 1), default=TORCH)
        if best != TORCH:
            return Choice(best)
        return Choice(best, self.reasons({name: verdicts[name].fault or SLOWER for name in self.kernels}))

    def reasons(self, others: dict[str, str]) -> str:
        every = self.missing | others
        return "; ".join(f"{name}: {why}" for name, why in every.items()) or f"no kernel runs on {self.device.type}"


@contextmanager
def undisturbed(device: torch.device) -> Iterator[None]:
    """Keep a measurement out of the user's autograd graph, and autocast out of the measurement."""
    with torch.no_grad(), torch.autocast("cpu", enabled=False), torch.autocast(device.type, enabled=False):
        yield


def _chooser[K: Kernel, V](operation: Operation[K, V], device: torch.device) -> Chooser[K, V]:
    key = (operation.name, device)
    return _choosers.get(key) or _choosers.setdefault(key, Chooser(operation, device))


def _agree[K: Kernel, V](chooser: Chooser[K, V], kind: Hashable, variants: Sequence[V], trial: Trial | None) -> Choice:
    """The first rank's choice where it holds here, and otherwise this process's own."""
    question, choice = f"{chooser.operation.name} {_question(kind)}", chooser.saved(kind)
    if _ranks and _ranks.leads:
        _ranks.announce(question)
    elif _ranks:
        heard = chooser.parse(_ranks.receive(question))
        with chooser.store.exclusive():  # This rank's device may differ, so its own check still counts.
            if heard and (heard.name == TORCH or not chooser.verdict(heard.name, variants).fault):
                choice = heard
    try:
        choice = choice or chooser.decide(kind, variants, trial)
    except (RuntimeError, MemoryError) as error:
        if not is_out_of_memory(error):
            raise
        choice = Choice(TORCH, "there was too little free memory to time the kernels")
    if _ranks and _ranks.leads:
        _ranks.publish(question, _answer(choice))
    return choice


def is_capturing(device: torch.device) -> bool:
    """Older versions of torch.xpu have no graphs, and so no such function."""
    ask = getattr(torch.get_device_module(device), "is_current_stream_capturing", None)
    return ask is not None and bool(ask())


def _question(kind: Hashable) -> str:
    return f"choice: {kind}"


def _answer(choice: Choice) -> str:
    return ": ".join(filter(None, choice))
