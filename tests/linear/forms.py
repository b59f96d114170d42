"""Layers in each stored form, with the float64 weight that each stands for."""

import torch
from torch import nn

from lightx2v_xpu.backends.int8 import rotate
from lightx2v_xpu.linear import Stored, adopt, quantise

FORMS = ("plain", "quantised", "int8", "rotated by 16", "fp8", "scaled fp8", "blocks")
KINDS = ("low rank", "kronecker", "dense", "bias")


def from_nibbles(data):
    return (torch.stack([data & 15, data >> 4], -1).flatten(1).half() - 8) / 64


def stored_in(form, weight):
    scale = weight.abs().amax(1, keepdim=True) / 127
    match form:
        case "quantised":
            return quantise(weight)
        case "int8" | "rotated by 16":
            return Stored((weight / scale).round().to(torch.int8), scale, 0 if form == "int8" else 16)
        case "fp8":
            return Stored(weight.to(torch.float8_e5m2))
        case "scaled fp8":
            return Stored((weight * 1234.5).to(torch.float8_e4m3fn), torch.tensor(1 / 1234.5))
    return Stored(torch.randint(256, (len(weight), weight.shape[1] // 2), dtype=torch.uint8), decode=from_nibbles)


def make(form, dtype=torch.float32, inputs=256, outputs=48, bias=True):
    layer = adopt(nn.Linear(inputs, outputs, bias, dtype=dtype).requires_grad_(False))
    if form == "plain":
        return layer, layer.weight.double()
    data, scale, rotation, decode = stored = stored_in(form, layer.weight.float())
    layer.store(stored)
    weight = (decode(data) if decode else data).double() * (1 if scale is None else scale.reshape(-1, 1))
    return layer, rotate(weight, rotation) if rotation else weight


def update(kind, layer, size=0.02):
    """Its tensors, and what it adds to the weight and to the bias."""
    rows, columns = layer.out_features, layer.in_features
    shapes = {
        "low rank": [(rows, 4), (4, columns)],
        "kronecker": [(4, 8), (rows // 4, columns // 8)],
        "dense": [(rows, columns)],
        "bias": [(rows,)],
    }[kind]
    tensors = [torch.randn(shape) * size ** (1 / len(shapes)) for shape in shapes]
    whole = {"low rank": torch.mm, "kronecker": torch.kron}.get(kind, torch.clone)(*tensors).double()
    return (tensors, 0, whole) if kind == "bias" else (tensors, whole, 0)


def error(out, exact):
    return float((out.detach().cpu().double() - exact).norm() / exact.norm())
