"""The choice of back end for `backend=None`."""

from collections.abc import Callable

from lightx2v_xpu import backends
from lightx2v_xpu.backends.contract import Call, Result

CANDIDATES = {"xpu": ("xe", "triton"), "cuda": ("triton",), "cpu": ("cpu",)}


def choose(call: Call, run: Callable[[str, Call], Result]) -> tuple[str, str | None]:
    """The back end for `call`, and the reason if that is PyTorch."""
    name = block_list_backend(call)
    return (name, None) if name else ("torch", f"no kernel runs on {call.v.device}")


def block_list_backend(call: Call) -> str | None:
    """The fastest kernel that takes block lists, if there is one."""
    device = call.v.device
    return next((name for name in CANDIDATES.get(device.type, ()) if not backends.get(name).missing(device)), None)
