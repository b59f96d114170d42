"""The one linear layer: a weight in any stored form, any LoRAs, and the operand that its product wants."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor, nn

from lightx2v_xpu.handles import new_handle, owner_of
from lightx2v_xpu.linear import plain
from lightx2v_xpu.linear.storage import Stored, dequantise, is_operand
from lightx2v_xpu.linear.updates import OFF_GRID, Kind, Update, merged, shape_of


class Kept(NamedTuple):
    """A tensor that a layer holds as a parameter of bytes, which offloading moves and no cast rounds."""

    name: str
    dtype: torch.dtype


class Form(NamedTuple):
    data: Kept
    scale: Kept | None
    rotation: int
    decode: Callable[[Tensor], Tensor] | None


class Attached(NamedTuple):
    kind: Kind
    tensors: tuple[Kept, ...]
    strength: Tensor
    scale: float


class Linear(nn.Linear):
    """Made by `adopt`. With a stored form, `weight` is empty, and only tells the layer's dtype and device."""

    handle: Tensor
    form: Form | None = None
    updates: tuple[Attached, ...] = ()

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self.handle = new_handle(self)

    def store(self, stored: Stored, dtype: torch.dtype | None = None) -> None:
        """Take `stored` as the weight, with no copy of it. `dtype` is the one that the model computes in."""
        self._refuse_if_hooked()
        data, scale, rotation, decode = stored
        rows, columns = self.out_features, self.in_features
        if not decode and data.shape != (rows, columns):
            raise ValueError(f"the weight must be {rows} x {columns}; got {tuple(data.shape)}")
        if scale is not None and scale.shape not in ((), (1,), (1, 1), (rows,), (rows, 1)):
            raise ValueError(f"the scale must be one number or one for each of {rows} rows; got {tuple(scale.shape)}")
        if rotation and (rotation not in (4, 16, 64, 256, 1024, 4096) or columns % rotation):
            raise ValueError(f"the rotation must be a power of 4 that divides {columns}; got {rotation}")
        self.weight = nn.Parameter(data.new_empty(0, dtype=dtype or self.weight.dtype), requires_grad=False)
        kept_scale = None if scale is None else self._keep("stored_scale", scale.float().reshape(-1))
        self.form = Form(self._keep("stored_data", data), kept_scale, rotation, decode)

    def add_update(self, kind: Kind, tensors: Sequence[Tensor], strength: Tensor, scale: float = 1.0) -> None:
        """Add `strength * scale` times an update.

        `strength` is one number in a CPU tensor, which layers may share. It is read on each call, so fill it in place.
        """
        self._refuse_if_hooked()
        wanted = (self.out_features,) if kind == "bias" else (self.out_features, self.in_features)
        if shape_of(kind, tensors) != wanted:
            raise ValueError(f"a {kind} update of shapes {[tuple(x.shape) for x in tensors]} does not fit {wanted}")
        prefix = f"update_{len(self.updates)}"
        kept = tuple(self._keep(f"{prefix}_{i}", x.to(self.weight.device)) for i, x in enumerate(tensors))
        self.updates = (*self.updates, Attached(kind, kept, strength, scale))

    def _refuse_if_hooked(self) -> None:
        """A hook may hold the `forward` of the class that this layer had, which would pass over the change."""
        if "forward" in vars(self):
            raise ValueError("weights and LoRAs must be added before offloading or acceleration is set up")

    def _keep(self, name: str, x: Tensor) -> Kept:
        self.register_parameter(name, nn.Parameter(x.detach().contiguous().view(torch.uint8), requires_grad=False))
        return Kept(name, x.dtype)

    def _read(self, kept: Kept) -> Tensor:
        return cast(Tensor, self._parameters[kept.name]).view(kept.dtype)

    def stored(self) -> Stored:
        if self.form is None:
            return Stored(self.weight)
        data, scale, rotation, decode = self.form
        return Stored(self._read(data), scale and self._read(scale), rotation, decode)

    def _active(self, for_bias: bool) -> list[Update]:
        return [
            Update(kind, [self._read(each) for each in tensors], factor)
            for kind, tensors, strength, scale in self.updates
            if (kind == "bias") == for_bias and (factor := float(strength) * scale)
        ]

    def dense(self, dtype: torch.dtype) -> tuple[Tensor, float]:
        """The weight with its updates, times a gain; and that gain."""
        weight = self.weight.to(dtype) if self.form is None else dequantise(self.stored(), dtype)
        updates = self._active(for_bias=False)
        return (merged(weight, updates), OFF_GRID) if updates else (weight, 1.0)

    def whole_bias(self, dtype: torch.dtype) -> Tensor | None:
        bias: Tensor | None = self.bias
        for _, (difference,), factor in self._active(for_bias=True):
            bias = difference.float() * factor + (0 if bias is None else bias)
        return None if bias is None else bias.to(dtype)

    def holds_operand(self) -> bool:
        """Whether the int8 product can read the weight as it is stored."""
        return self.form is not None and is_operand(self.stored()) and not self._active(for_bias=False)

    def forward(self, input: Tensor) -> Tensor:
        if not is_ordinary(self):
            return super().forward(input)
        x = autocast(input)
        if torch.compiler.is_compiling() and (self.form is not None or self.updates) and not needs_gradients(self, x):
            return cast(Tensor, linear(x, self.handle, self.out_features))
        return self.exact(x, False)

    def exact(self, x: Tensor, gelu: bool) -> Tensor:
        weight, gain = self.dense(x.dtype)
        return plain.product(x, weight, self.whole_bias(x.dtype), gelu, gain)


def adopt(layer: nn.Linear) -> Linear:
    """Make a plain layer a `Linear`, in place. It computes what it did."""
    if type(layer) is nn.Linear:
        layer.__class__ = Linear
        layer.handle = new_handle(layer)
    if not isinstance(layer, Linear):
        raise TypeError(f"{type(layer).__name__} is not a plain linear layer")
    return layer


def is_ordinary(layer: nn.Linear) -> bool:
    """False where the weight is another library's tensor, with a product of its own."""
    return type(layer.weight) in (nn.Parameter, Tensor)


def needs_gradients(layer: nn.Linear, x: Tensor) -> bool:
    tensors = x, layer.weight, layer.bias
    return torch.is_grad_enabled() and any(each is not None and each.requires_grad for each in tensors)


def autocast(x: Tensor) -> Tensor:
    """`x` in the dtype that a linear layer computes in."""
    device = x.device.type
    casting = not x.is_meta and torch.is_autocast_enabled(device) and x.dtype != torch.float64
    return x.to(torch.get_autocast_dtype(device)) if casting else x


@torch.library.custom_op("lightx2v_xpu::linear", mutates_args=(), tags=(torch.Tag.cudagraph_unsafe,))
def linear(x: Tensor, handle: Tensor, outputs: int) -> Tensor:
    """Opaque to the compiler, so that blocks share one graph whatever their forms, updates and strengths."""
    layer: Linear = owner_of(handle)
    return layer.exact(x, False).contiguous()


@linear.register_fake
def _(x: Tensor, handle: Tensor, outputs: int) -> Tensor:
    return x.new_empty(*x.shape[:-1], outputs)
