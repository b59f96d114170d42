"""The int8 kernel for a kind of call, as `choice` finds it: checked, and raced against the exact product."""

from collections.abc import Iterator, Sequence
from functools import cache, partial
from pkgutil import resolve_name
from typing import NamedTuple

import torch
from torch import Tensor, nn

from lightx2v_xpu import choice
from lightx2v_xpu.backends.contract import DTYPES
from lightx2v_xpu.backends.int8 import Int8Backend, Reference, Rounded
from lightx2v_xpu.choice import TORCH, Choice, Operation, Standings, Trial
from lightx2v_xpu.choice.contest import contest
from lightx2v_xpu.choice.timing import wait
from lightx2v_xpu.linear import products
from lightx2v_xpu.linear.layer import adopt
from lightx2v_xpu.linear.storage import quantise

CLASSES = {
    "xe": "xe:XeLinear",
    "triton": "triton.int8:TritonInt8",
    "cpu": "cpu_int8:CpuInt8",
    "reference": "int8:Reference",
}
CANDIDATES = {"xpu": ("xe", "triton"), "cuda": ("triton",), "cpu": ("cpu",)}
# A race takes a call's own number of rows, up to this much work on a GPU; but no fewer than make the weight's rounding
# count as little as it really does.
RACE_FLOPS, RACE_ROWS = 4e11, 4096
SPOT_ROWS = 16
NOISE_ERROR = 0.02
"""On noise, a right kernel is off by 0.012."""


class Variant(NamedTuple):
    dtype: torch.dtype
    inputs: int
    """The rounding pass is compiled for each length of row."""

    def __str__(self) -> str:
        return f"{self.dtype}, {self.inputs} inputs".removeprefix("torch.")


class Kind(NamedTuple):
    variant: Variant
    outputs: int
    rows: int
    """The bit length of their number."""
    gelu: bool
    stored: bool
    """The weight is the int8 operand already, so it is the 16-bit product that must prepare it."""
    threads: int
    """0 on a GPU."""

    def __str__(self) -> str:
        features = {", GELU": self.gelu, ", stored in int8": self.stored, f", threads: {self.threads}": self.threads}
        sizes = f"{self.variant}, {self.outputs} outputs, under 2^{self.rows} rows"
        return sizes + "".join(name for name, present in features.items() if present)


class Int8Product(Operation[Int8Backend, Variant]):
    name = "int8"

    def kernels(self, device: torch.device) -> dict[str, Int8Backend]:
        return {name: kernel(name) for name in CANDIDATES.get(device.type, ())}

    def fault(self, kernel: Int8Backend, variant: Variant, device: torch.device, under_load: bool) -> str | None:
        dtype, inputs = variant
        x, w = (_noise(rows, inputs, dtype, torch.device("cpu")) for rows in (261, 272))
        x[1], x[2, 5], bias = 0, 300, w[:, 0].contiguous()
        wanted = Reference().round(x), Reference().round(w / inputs**0.5)
        values, scales = (each.cpu() for each in kernel.round(x.to(device)))
        misses = (values.int() - wanted[0].values).abs()  # A near tie may fall either way.
        if misses.max() > 1 or misses.float().mean() > 1e-3 or not scales.allclose(wanted[0].scales, 1e-4):
            return "it rounded wrongly"
        a, b = (Rounded(values.to(device), scales.to(device)) for values, scales in wanted)
        for offset, gelu in ((None, False), (bias, False), (bias, True)):
            out = kernel.multiply(a, b, None if offset is None else offset.to(device), gelu, dtype).cpu().float()
            exact = Reference().multiply(*wanted, offset, gelu, torch.float32)
            if not out.allclose(exact, torch.finfo(dtype).eps + 1e-5, 1e-4):
                return "it gave wrong values"
        if under_load:
            many = kernel.round(_noise(RACE_ROWS, inputs, dtype, device))
            kernel.multiply(many, many, None, False, dtype)
            wait(device)
        return None

    def examples(self, device: torch.device, full: bool) -> Iterator[tuple[Variant, Trial | None]]:
        for dtype in DTYPES:
            variant, rows = Variant(dtype, 1536), 1024 if device.type == "cpu" else 16384
            yield variant, partial(race, Kind(variant, 8960, rows.bit_length(), True, False, 0), rows, device)
            yield from ((Variant(dtype, inputs), None) for inputs in ((1920, 8960) if full else ()))


INT8 = Int8Product()


@cache
def kernel(name: str) -> Int8Backend:
    found: Int8Backend = resolve_name(f"lightx2v_xpu.backends.{CLASSES[name]}")()
    return found


def choose(layer: nn.Linear, x: Tensor, gelu: bool) -> Choice:
    """For `x`, [rows, inputs]. This reads shapes and flags only, so the layer's weights may be elsewhere."""
    rows, inputs = x.shape
    if x.dtype not in DTYPES and not (x.is_cpu and x.dtype == torch.float32):
        return Choice(TORCH, f"no kernel takes {x.dtype}")
    variant, threads = Variant(x.dtype, inputs), torch.get_num_threads() if x.is_cpu else 0
    most = RACE_ROWS if x.is_cpu else max(int(RACE_FLOPS / (2 * inputs * layer.out_features)), RACE_ROWS)
    rows = min(rows, most)
    kind = Kind(variant, layer.out_features, rows.bit_length(), gelu, products.holds_operand(layer), threads)
    return choice.choose(INT8, x.device, kind, (variant,), partial(race, kind, rows, x.device))


def race(kind: Kind, rows: int, device: torch.device, names: Sequence[str]) -> Standings:
    """Whole calls on noise, with the rounding of both operands."""
    dtype, inputs = kind.variant
    x, weight = _noise(rows, inputs, dtype, device), _noise(kind.outputs, inputs, dtype, device).div_(inputs**0.5)
    layer = nn.Linear(inputs, kind.outputs, device="meta")
    layer.weight, layer.bias = nn.Parameter(weight, False), nn.Parameter(weight[:, 0].clone(), False)
    if kind.stored:
        adopt(layer).store(quantise(weight))

    def call(name: str) -> Tensor:
        if name == TORCH:
            return products.exact(layer, x, kind.gelu)
        return products.in_int8(layer, kernel(name), kernel(name).round(x), kind.gelu, dtype)

    wanted = products.exact(layer, x[-SPOT_ROWS:], kind.gelu).cpu().double()
    calls = {name: partial(call, name) for name in names}
    return contest(calls, device, wanted, lambda out: out[-SPOT_ROWS:], NOISE_ERROR)


def _noise(rows: int, columns: int, dtype: torch.dtype, device: torch.device) -> Tensor:
    rng = torch.Generator(device).manual_seed(rows + columns)
    return torch.randn(rows, columns, generator=rng, dtype=dtype, device=device)
