"""From a class of call to a back end: remembered, read from disk, heard from the first rank, or measured."""

import logging
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch

from lightx2v_xpu import backends
from lightx2v_xpu.attention import exact
from lightx2v_xpu.attention.choice import isolation
from lightx2v_xpu.attention.choice.check import Verdict, check
from lightx2v_xpu.attention.choice.contest import Runner, contest
from lightx2v_xpu.attention.choice.kinds import Kind, Variant, classify
from lightx2v_xpu.attention.choice.probe import shrink, typical
from lightx2v_xpu.attention.choice.ranks import Ranks
from lightx2v_xpu.attention.choice.store import Store
from lightx2v_xpu.backends.contract import Call
from lightx2v_xpu.errors import is_out_of_memory

logger = logging.getLogger(__name__)

# On CPU tensors `xe` is a software twin and `triton` an interpreter: both are for tests.
CANDIDATES = {"xpu": ("xe", "triton"), "cuda": ("triton",), "cpu": ("cpu",)}
# A kernel must beat PyTorch by this much, since other calls of the class may favour it less.
LEAD = 1.03
PASSED, FAILED = "passed", "failed: "
SLOWER = "it is no faster than PyTorch for such calls"

Choice = tuple[str, str | None]

_choices: dict[tuple[torch.device, Kind | Variant], Choice] = {}
_choosers: dict[torch.device, "Chooser"] = {}
_ranks: Ranks | None = None
_lock = threading.RLock()


def choose(call: Call, run: Runner) -> Choice:
    """The back end for `call`, and the reason if that is PyTorch. `run` is how the call will be made."""
    key = (call.v.device, classify(call))
    return _choices.get(key) or _settle(key, [key[1].variant], lambda: shrink(call), run)


def block_list_backend(call: Call, int8: bool = True) -> str | None:
    """The fastest kernel that is right for such a call with block lists, and with int8 if it takes that."""
    listed = Variant.of(call)._replace(listed=True)
    key = (call.v.device, listed._replace(int8=int8))
    variants = [listed, key[1]] if int8 else [listed]
    name, _ = _choices.get(key) or _settle(key, variants, lambda: typical(listed, key[0]), exact.run)
    return None if name == "torch" else name


def follow(group: Any = None) -> None:
    """Let the first rank of `group`, or of the world, choose for all. Every rank calls this; it does not wait."""
    global _ranks
    group = group or torch.distributed.group.WORLD
    with _lock:
        if _ranks is None or _ranks.group is not group:
            _ranks = Ranks(group)
            _choices.clear()


class Chooser:
    """The kernels of one device, and what is known of them."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        reasons = {name: backends.get(name).missing(device) for name in CANDIDATES.get(device.type, ())}
        self.missing = {name: reason for name, reason in reasons.items() if reason}
        self.kernels = [name for name in reasons if name not in self.missing]
        self.store = Store(device, {name: backends.get(name).describe(device) for name in self.kernels})
        self._verdicts: dict[str, Verdict] = {}

    def run_check(self, name: str, variant: Variant) -> Verdict:
        # A GPU's check compiles kernels. That pause deserves a line even if logging was never set up.
        level = logging.INFO if self.device.type == "cpu" else logging.WARNING
        logger.log(level, "Checking the %s attention kernel on %s (%s)", name, self.device, variant)
        method = isolation.check_in_child if isolation.needed(self.device) else check
        return method(backends.get(name), variant, self.device)

    def remembered(self) -> dict[str, str]:
        """The saved choices, and the saved checks that failed."""
        return {question: answer for question, answer in self.store.read().items() if answer != PASSED}

    def verdict(self, name: str, variants: list[Variant]) -> Verdict:
        """The first failure among the variants that this kernel would be given, if there is one."""
        for variant in variants:
            if variant.int8 and not backends.get(name).takes_int8(self.device):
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
            logger.warning(
                "Passing over the %s attention back end: %s. See `lightx2v-xpu doctor`.", name, verdict.fault
            )

    def parse(self, answer: str | None) -> Choice | None:
        """An answer from the disk or another rank, if it is one that can hold here."""
        name, _, reason = (answer or "").partition(": ")
        return (name, reason or None) if name in self.kernels or (name == "torch" and reason) else None

    def decide(self, kind: Kind | Variant, variants: list[Variant], probe: Callable[[], Call], run: Runner) -> Choice:
        with self.store.exclusive():
            if saved := self.parse(self.store.read().get(_question(kind))):
                return saved
            verdicts = {name: self.verdict(name, variants) for name in self.kernels}
            names = [name for name, verdict in verdicts.items() if not verdict.fault]
            times, lasting = dict.fromkeys(names, 0.0), True
            if names and isinstance(kind, Kind):  # PyTorch reads no block lists.
                names.append("torch")
            if len(names) > 1:
                logger.info("Timing %s on %s (%s)", " and ".join(names), self.device, kind)
                times, faults, lasting = contest(names, probe(), run)
                for name, verdict in faults.items():
                    self._note(name, f"check {name}: {kind}", verdict)
                verdicts |= faults
            choice = self._winner(times, verdicts)
            if lasting and all(verdict.lasting for verdict in verdicts.values()):
                self.store.add(_question(kind), _answer(choice))
            return choice

    def _winner(self, times: dict[str, float], verdicts: dict[str, Verdict]) -> Choice:
        best = min(times, key=lambda name: times[name] / (LEAD if name == "torch" else 1), default="torch")
        if best != "torch":
            return best, None
        return best, self.reasons({name: verdicts[name].fault or SLOWER for name in self.kernels})

    def reasons(self, others: dict[str, str]) -> str:
        every = self.missing | others
        return "; ".join(f"{name}: {why}" for name, why in every.items()) or f"no kernel runs on {self.device.type}"


@contextmanager
def undisturbed(device: torch.device) -> Iterator[None]:
    """Keep a measurement out of the user's autograd graph, and autocast out of the measurement."""
    with torch.no_grad(), torch.autocast("cpu", enabled=False), torch.autocast(device.type, enabled=False):
        yield


def _settle(
    key: tuple[torch.device, Kind | Variant], variants: list[Variant], probe: Callable[[], Call], run: Runner
) -> Choice:
    device, kind = key
    question = _question(kind)
    with _lock:
        if key in _choices:
            return _choices[key]
        chooser = _choosers.get(device) or _choosers.setdefault(device, Chooser(device))
        if not chooser.kernels:
            return _choices.setdefault(key, ("torch", chooser.reasons({})))
        choice = chooser.parse(chooser.store.read().get(question))
        if _capturing(device):
            return choice or ("torch", "kernels cannot be timed during graph capture; make one call before it")
        with undisturbed(device):
            if _ranks and _ranks.leads:
                _ranks.announce(question)
            elif _ranks:
                heard = chooser.parse(_ranks.receive(question))
                with chooser.store.exclusive():  # This rank's device may differ, so its own check still counts.
                    if heard and (heard[0] == "torch" or not chooser.verdict(heard[0], variants).fault):
                        choice = heard
            try:
                choice = choice or chooser.decide(kind, variants, probe, run)
            except (RuntimeError, MemoryError) as error:
                if not is_out_of_memory(error):
                    raise
                choice = ("torch", "there was too little free memory to time the kernels")
        if _ranks and _ranks.leads:
            _ranks.publish(question, _answer(choice))
        return _choices.setdefault(key, choice)


def _capturing(device: torch.device) -> bool:
    """Older versions of torch.xpu have no graphs, and so no such function."""
    ask = getattr(torch.get_device_module(device), "is_current_stream_capturing", None)
    return ask is not None and bool(ask())


def _question(kind: Kind | Variant) -> str:
    return f"choice: {kind}"


def _answer(choice: Choice) -> str:
    return ": ".join(filter(None, choice))
