"""A layer's int8 state: whether it uses the int8 product, and the error that it has measured on its own inputs.

All of it is decided inside custom ops, at run time, so a compiled graph is the same for every layer and every outcome.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from lightx2v_xpu.backends.int8 import Int8Backend, Rounded, fits
from lightx2v_xpu.choice import TORCH
from lightx2v_xpu.handles import new_handle, owner_of
from lightx2v_xpu.linear import dispatch, products
from lightx2v_xpu.linear.layer import Linear, autocast, is_ordinary, needs_gradients

ERROR_LIMIT = 0.03
"""For the root mean square, over tokens, of each token's relative error in a layer's output."""
SAMPLE_ROWS = 128
# A measurement waits for the device. It is taken on a video's first call, and again after this many calls.
GAP, GAP_NEAR_LIMIT, NEAR = 16, 2, 0.75
FEWEST_ROWS = 64


class Int8State:
    """`video` numbers the video under way: each starts afresh, so that none depends on those before it."""

    def __init__(self, layer: nn.Linear, video: Callable[[], int] = int, kernel: str | None = None) -> None:
        self.layer, self.video, self.forced = layer, video, kernel
        self.handle = new_handle(self)
        self.siblings: Siblings | None = None
        self.last = False
        self.reason: str | None = "too few rows, a need for gradients, or no call yet"
        """Why the latest call ran in 16 bits."""
        self.kernel: str | None = None
        """The one that has served, if any."""
        self._start(video())

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, handle=new_handle(self))

    def _start(self, video: int) -> None:
        self._video, self._due = video, 0
        self.error = 0.0
        """The worst measured in this video."""

    @property
    def too_wrong(self) -> bool:
        return not self.error <= ERROR_LIMIT

    def forward(self, input: Tensor, gelu: bool = False) -> Tensor | None:
        """None for a call that is left to the layer itself."""
        layer, x = self.layer, autocast(input)
        suits = x.shape[-1] == layer.in_features and x.numel() >= FEWEST_ROWS * layer.in_features and not x.is_meta
        if not suits or not is_ordinary(layer) or needs_gradients(layer, x):
            return None
        rounded = self.siblings.rounded(self, input, x) if self.siblings else None
        if not torch.compiler.is_compiling():
            return self.compute(x, gelu, rounded)
        out: Tensor = int8_linear(x, self.handle, layer.out_features, gelu, *(rounded or (None, None)))
        return out

    def choose(self, x: Tensor, gelu: bool) -> tuple[Int8Backend | None, str | None]:
        """The kernel for `x`, [rows, inputs], or why there is none."""
        if (video := self.video()) != self._video:
            self._start(video)
        if self.too_wrong:
            return None, "the error was over the limit"
        name, reason = (self.forced, None) if self.forced else dispatch.choose(self.layer, x, gelu)
        return None if name == TORCH else dispatch.kernel(name), reason

    def compute(self, x: Tensor, gelu: bool, rounded: Rounded | None) -> Tensor:
        rows = x.reshape(-1, x.shape[-1])
        kernel, self.reason = self.choose(rows, gelu)
        if kernel is None:
            return products.exact(self.layer, x, gelu)
        out = products.in_int8(self.layer, kernel, rounded or kernel.round(rows), gelu, x.dtype)
        self._due -= 1
        if self._due <= 0:
            self._measure(rows, out, gelu)
            if self.too_wrong:
                del out
                return self.compute(x, gelu, None)
        self.kernel = kernel.name
        return out.view(*x.shape[:-1], -1)

    def _measure(self, x: Tensor, out: Tensor, gelu: bool) -> None:
        step = len(x) // SAMPLE_ROWS | 1  # An odd step does not fall in line with the columns of a frame.
        exact = products.exact(self.layer, x[::step], gelu).float()
        errors = (out[::step] - exact).norm(dim=1) / exact.norm(dim=1).clamp(min=torch.finfo(torch.float32).tiny)
        error = float(errors.norm()) / len(errors) ** 0.5
        self.error = max(error, self.error)  # in this order, so that NaN stays
        self._due = GAP_NEAR_LIMIT if error > NEAR * ERROR_LIMIT else GAP


class Siblings:
    """Layers that are called in turn, often on one input, as Q, K and V are. It is then rounded once.

    The input is known by its identity while the caller's code runs or is traced. Inside a compiled graph, where
    buffers are reused, the rounded rows travel as tensors. The caller clears `latest` before and after each turn.
    """

    def __init__(self, members: Sequence[Int8State]) -> None:
        self.members = members
        self.latest: tuple[Tensor, int, Rounded | None] | None = None
        members[-1].last = True
        for member in members:
            member.siblings = self

    def rounded(self, member: Int8State, input: Tensor, x: Tensor) -> Rounded | None:
        compiling, latest = torch.compiler.is_compiling(), self.latest
        version = 0 if compiling or input.is_inference() else input._version
        if latest is None or latest[0] is not input or latest[1] != version:
            latest = input, version, Rounded(*round_input(x, member.handle)) if compiling else self.round(x)
        self.latest = None if member.last else latest
        return latest[2]

    def round(self, x: Tensor) -> Rounded | None:
        """None only if no member will want it."""
        rows = x.reshape(-1, x.shape[-1])
        fitting = (member for member in self.members if member.layer.in_features == rows.shape[1])
        kernel = next(filter(None, (member.choose(rows, False)[0] for member in fitting)), None)
        return kernel.round(rows) if kernel else None


def serves(layer: nn.Linear) -> bool:
    return type(layer) in (nn.Linear, Linear) and fits(layer.in_features, layer.out_features)


@torch.library.custom_op("lightx2v_xpu::round_input", mutates_args=(), tags=(torch.Tag.cudagraph_unsafe,))
def round_input(x: Tensor, handle: Tensor) -> tuple[Tensor, Tensor]:
    return tuple(owner_of(handle).siblings.round(x) or _blank(x, handle))


@round_input.register_fake
def _blank(x: Tensor, handle: Tensor) -> tuple[Tensor, Tensor]:
    rows = x.numel() // x.shape[-1]
    return x.new_empty(rows, x.shape[-1], dtype=torch.int8), x.new_empty(rows, dtype=torch.float32)


@torch.library.custom_op("lightx2v_xpu::int8_linear", mutates_args=(), tags=(torch.Tag.cudagraph_unsafe,))
def int8_linear(
    x: Tensor, handle: Tensor, outputs: int, gelu: bool, values: Tensor | None, scales: Tensor | None
) -> Tensor:
    state: Int8State = owner_of(handle)
    return state.compute(x, gelu, None if values is None or scales is None else Rounded(values, scales)).contiguous()


@int8_linear.register_fake
def _(x: Tensor, handle: Tensor, outputs: int, *_: Any) -> Tensor:
    return x.new_empty(*x.shape[:-1], outputs)
