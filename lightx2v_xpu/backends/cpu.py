"""The launcher for the x86-64 kernel in csrc/cpu, a plain C library that `pip install` builds."""

import ctypes
import platform
import struct
import sys
from functools import cache, partial
from pathlib import Path

import torch
from torch import Tensor

from lightx2v_xpu.backends.contract import Backend, Call, Result, empty_result, readable

# The orders of `Isa` and `Type`, and the layout of `Call`, in csrc/cpu/call.h.
ISAS = ("avx2", "avx512", "avx512bf16", "amx")
_TYPES = {
    dtype: number
    for number, dtype in enumerate((torch.float16, torch.bfloat16, torch.float32, torch.bool, torch.int8, torch.int32))
}
_CALL = struct.Struct("P5q" * 6 + "6P9qd")

_INT8_ISAS = ("avx512bf16", "amx")

# setup.py gives it this name, whichever Python builds it.
LIBRARY = Path(__file__).with_name("_cpu_kernel.pyd" if sys.platform == "win32" else "_cpu_kernel.so")


@cache
def _load(path: Path) -> ctypes.CDLL:
    library = ctypes.CDLL(str(path))
    library.lightx2v_supports.argtypes = (ctypes.c_int,)
    library.lightx2v_supports.restype = ctypes.c_bool
    library.lightx2v_is_intel.restype = ctypes.c_bool
    library.lightx2v_attend.argtypes = (ctypes.c_int, ctypes.c_char_p, ctypes.c_void_p)
    library.lightx2v_attend.restype = ctypes.c_int64
    return library


@cache
def _parallel_for() -> int:
    """The address of the C function that runs work on torch's threads, or 0 before torch 2.10."""
    torch_cpu = ctypes.CDLL("torch_cpu.dll" if sys.platform == "win32" else torch._C.__file__)
    return ctypes.cast(getattr(torch_cpu, "torch_parallel_for", 0), ctypes.c_void_p).value or 0


def _view(x: Tensor | None) -> tuple[int, ...]:
    return (0,) * 6 if x is None else (x.data_ptr(), _TYPES[x.dtype], *x.stride())


def _address(x: Tensor | None) -> int:
    return 0 if x is None else x.data_ptr()


class CpuBackend(Backend):
    """The kernel for `isa`, one of `ISAS`; by default the fastest that this processor has."""

    name = "cpu"

    def __init__(self, isa: str | None = None) -> None:
        if isa is not None and isa not in ISAS:
            raise ValueError(f"isa must be None or one of {', '.join(ISAS)}; got {isa!r}")
        self.isa = isa or ISAS[0]
        self._missing = self._open(best=isa is None)

    def _open(self, best: bool) -> str | None:
        if platform.machine().lower() not in ("x86_64", "amd64"):
            return f"the CPU kernel is for x86-64 processors, and this one is {platform.machine()}"
        if not LIBRARY.exists():
            return (
                "the CPU kernel was not built (a GPU does not need it): install a wheel that has it, or "
                "install a C++ compiler with OpenMP (GCC 11, Clang 12 or Visual Studio 2022, or later) and reinstall "
                "lightx2v-xpu from source; `pip install -v` shows the compiler's output"
            )
        try:
            self._library = _load(LIBRARY)
        except (OSError, AttributeError) as error:  # The second, if it was built from older source.
            return f"the CPU kernel does not load ({error}): reinstall lightx2v-xpu from source"
        usable = [isa for number, isa in enumerate(ISAS) if self._library.lightx2v_supports(number)]
        if best and usable:
            # On Intel's processors, two fp32 FMAs take less time than the bf16 dot product that replaces them.
            slow_dots = usable[-1] == "avx512bf16" and self._library.lightx2v_is_intel()
            self.isa = "avx512" if slow_dots else usable[-1]
        return None if self.isa in usable else f"this processor or its operating system lacks {self.isa}"

    def missing(self, device: torch.device) -> str | None:
        return self._missing if device.type == "cpu" else f"the CPU kernel does not run on {device.type} tensors"

    def takes_int8(self, device: torch.device) -> bool:
        return self.isa in _INT8_ISAS and self.missing(device) is None

    def describe(self, device: torch.device) -> str:
        return self.isa

    def run(self, call: Call) -> Result:
        # Either of these would otherwise end the process, or read memory as the wrong type.
        if reason := self.missing(call.q.device):
            raise RuntimeError(reason)
        if call.scales is not None and self.isa not in _INT8_ISAS:
            raise ValueError(f"the {self.isa} kernel does not take int8")

        q, k, v = readable(call.q), readable(call.k), readable(call.v)
        index, counts, key_end, _ = call.blocks or (None,) * 4
        key_end = None if key_end is None else key_end.contiguous()
        q_scale, k_scale = call.scales or (None, None)
        out, lse = empty_result(call)
        result = Result(out, lse if call.need_lse else None)
        batch, queries, heads, head_dim = q.shape
        _, keys, kv_heads, _ = k.shape
        packed = _CALL.pack(
            *_view(q), *_view(k), *_view(v), *_view(call.mask), *_view(index), *_view(counts),
            *map(_address, (key_end, q_scale, k_scale, *result)), _parallel_for(),
            batch, queries, keys, heads, kv_heads, head_dim, 0 if index is None else index.shape[-1],
            call.causal, torch.get_num_threads(), call.scale,
        )  # fmt: skip
        attend = partial(self._library.lightx2v_attend, ISAS.index(self.isa), packed)
        workspace = v.new_empty(attend(None), dtype=torch.uint8)
        if attend(workspace.data_ptr()):
            raise MemoryError(f"not enough memory to attend to {keys} keys of {head_dim} channels")
        return result
