"""One kind of block under `torch.compile`: what compiling it costs, and whether the result is right and faster."""

import hashlib
import logging
import os
import shutil
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import cache, lru_cache, partial
from types import FunctionType
from typing import Any

import torch
from torch import Tensor, nn

from lightx2v_xpu.backends.triton import gpu
from lightx2v_xpu.cache import cache_folder
from lightx2v_xpu.choice import TORCH
from lightx2v_xpu.choice.chooser import LEAD
from lightx2v_xpu.choice.contest import contest
from lightx2v_xpu.choice.store import Store
from lightx2v_xpu.integration import private
from lightx2v_xpu.integration.processor import layer_of
from lightx2v_xpu.integration.wan_block import WAN_BLOCK

log = logging.getLogger(__name__)

BACKEND: Any = "inductor"
FOLDER_VARIABLE = "TORCHINDUCTOR_CACHE_DIR"
COLD_SECONDS = 45.0
"""What a first compilation is expected to take."""
CACHED_SHARE = 0.3
"""The part of a first compilation that a later process repeats, until one has been timed."""
LIMIT = 0.03
"""How far a compiled block may be from the uncompiled one. bf16's roundings come to a fifth of this."""
RIGHT, SLOWER = "right and faster", "the compiled block is no faster"


@cache
def missing(device: torch.device) -> str | None:
    """Why the compiler cannot work on `device`, or None."""
    if device.type != "cpu":
        return gpu.missing(device)
    name = os.environ.get("CXX") or {"win32": "cl", "darwin": "clang++"}.get(sys.platform, "g++")
    return None if shutil.which(name) else f"compiling needs a C++ compiler, and {name} is not on the PATH"


class Compiled:
    """Serves every block of one structure, on tokens of one shape. Its findings are kept on disk."""

    def __init__(self, kind: str, device: torch.device) -> None:
        self.name, self.device = hashlib.sha256(kind.encode()).hexdigest()[:16], device
        self._store = Store(WAN_BLOCK, device, {"compiler": f"{BACKEND} in {_folder()}"})
        saved = self._store.read()
        self.verdict = saved.get(f"verdict {self.name}")
        self._cached = saved.get(f"seconds {self.name}", "").isdecimal()
        self.cost = float(saved[f"seconds {self.name}"]) if self._cached else COLD_SECONDS
        """The seconds of compilation that the next call will take."""
        self.forgone = 0.0
        """The seconds that it would have saved in this process so far."""
        self._function: Callable[..., Any] | None = None

    def __call__(self, block: nn.Module, inner: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        with private.guarding_hooks(), _scales_as_tensors(block, self.device):
            if self._function:
                return self._function(inner, *args, **kwargs)
            log.warning("%s the model's blocks", "Loading the compiled form of" if self._cached else "Compiling")
            start = time.perf_counter()
            os.environ[FOLDER_VARIABLE] = _folder()
            # Dynamo counts compilations by code object, and gives up after eight.
            own = FunctionType(_call.__code__.replace(co_name=f"block_{self.name}"), globals())
            function = torch.compile(own, backend=BACKEND)
            out = function(inner, *args, **kwargs)
        seconds = (time.perf_counter() - start) * (1 if self._cached else CACHED_SHARE)
        self._store.add(f"seconds {self.name}", str(round(seconds)))
        self._function, self.cost = function, 0.0
        return out

    def check(self, block: nn.Module, inner: Callable[..., Any], args: Any, kwargs: Any) -> None:
        """Compile, and reach a verdict by running `block` several times each way. It raises what the compiler does."""

        def run(call: Callable[..., Any]) -> Tensor:
            given, named = private.cloned((args, kwargs))  # a block may write to its inputs
            return torch.cat([_sample(x) for x in private.leaves(call(given, named)) if isinstance(x, Tensor)])

        compiled = partial(run, partial(self, block, inner))
        plain = partial(run, lambda given, named: inner(*given, **named))
        with ExitStack() as stack:
            for module in block.modules():
                if layer := layer_of(getattr(module, "processor", None)):
                    stack.enter_context(layer.unrecorded())
            expected = plain().cpu()
            compiled()
            standings = contest({"compiled": compiled, TORCH: plain}, self.device, expected, lambda out: out, LIMIT)
        if not standings.representative:
            return
        if fault := standings.faults.get("compiled"):
            self.verdict = f"the compiled block failed its check: {fault.fault}"
        else:
            faster = standings.seconds["compiled"] * LEAD < standings.seconds.get(TORCH, torch.inf)
            self.verdict = RIGHT if faster else SLOWER
        if not fault or fault.lasting:
            self._store.add(f"verdict {self.name}", self.verdict)


compiled_for = cache(Compiled)


def _call(inner: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    return inner(*args, **kwargs)


def _sample(x: Tensor) -> Tensor:
    """About a million of its elements, from every row and column."""
    return x.flatten()[:: 1 if x.numel() < 2**22 else 31 if x.numel() < 2**26 else 211].float()


def _folder() -> str:
    """torch's default lies in the temporary folder, which the system empties."""
    chosen = os.environ.get(FOLDER_VARIABLE)
    return chosen if chosen and chosen != private.default_compiler_folder() else str(cache_folder() / "compiled")


@contextmanager
def _scales_as_tensors(block: nn.Module, device: torch.device) -> Iterator[None]:
    """PEFT keeps each LoRA's weight as a float, which would become a constant of the compiled code."""
    layers: list[Any] = [module for module in block.modules() if isinstance(vars(module).get("scaling"), dict)]
    floats = [layer.scaling for layer in layers]
    for place, layer in enumerate(layers):
        layer.scaling = {name: _scalar(scale, device, (place, name)) for name, scale in layer.scaling.items()}
    try:
        yield
    finally:
        for layer, scaling in zip(layers, floats, strict=True):
            layer.scaling = scaling


@lru_cache(maxsize=1024)
def _scalar(value: float, device: torch.device, place: Any) -> Tensor:
    """Each `place` gets a tensor of its own, since compiled code relies on which of its inputs are the same."""
    with torch.inference_mode(False):
        return torch.tensor(float(value), dtype=torch.float32, device=device)
