"""The kernels' launchers, by name. Each is imported when first asked for."""

from functools import cache
from pkgutil import resolve_name

from lightx2v_xpu.backends.contract import Backend

_CLASSES = {
    "xe": "xe:XeBackend",
    "triton": "triton.attention:TritonBackend",
    "cpu": "cpu:CpuBackend",
    "torch": "pytorch:TorchBackend",
}
NAMES = tuple(_CLASSES)


def check_name(name: str) -> None:
    if name not in NAMES:
        raise ValueError(f"backend must be None or one of {', '.join(NAMES)}; got {name!r}")


@cache
def get(name: str) -> Backend:
    check_name(name)
    backend: Backend = resolve_name(f"{__name__}.{_CLASSES[name]}")()
    return backend
