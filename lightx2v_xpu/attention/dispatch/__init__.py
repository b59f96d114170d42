"""The attention kernel for `backend=None`, as `choice` finds it.

A call belongs to a kind (`kinds`). Kernels are checked on small hard calls (`check`, `problems`), and race PyTorch on a
part of the first call of each kind (`probe`).
"""

from lightx2v_xpu import choice
from lightx2v_xpu.attention.dispatch.check import ATTENTION, race
from lightx2v_xpu.attention.dispatch.kinds import Variant, classify
from lightx2v_xpu.attention.dispatch.probe import shrink, typical
from lightx2v_xpu.backends.contract import Call
from lightx2v_xpu.choice import TORCH, Choice, Standings


def choose(call: Call) -> Choice:
    kind = classify(call)
    return choice.choose(ATTENTION, call.v.device, kind, (kind.variant,), lambda names: race(names, shrink(call)))


def block_list_backend(call: Call, int8: bool = True) -> str | None:
    """The fastest kernel that is right for such a call with block lists, and with int8 if it takes that."""
    listed, device = Variant.of(call)._replace(listed=True), call.v.device
    kind = listed._replace(int8=int8)

    def trial(names: list[str]) -> Standings:
        names.remove(TORCH)  # It reads no block lists.
        return race(names, typical(listed, device)) if len(names) > 1 else Standings({names[0]: 0.0}, {}, True)

    name, _ = choice.choose(ATTENTION, device, kind, (listed, kind), trial)
    return None if name == TORCH else name
