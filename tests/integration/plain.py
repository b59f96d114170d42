"""An attention layer from no model, whose processor makes the one call that it is given."""

import torch
import torch.nn.functional as F


class PlainProcessor:
    def __call__(self, attention, *args, **kwargs):
        return attention.function(*args, **kwargs)


class Plain(torch.nn.Module):
    def __init__(self, function=F.scaled_dot_product_attention):
        super().__init__()
        self.function, self.processor = function, PlainProcessor()

    def forward(self, *args, **kwargs):
        return self.processor(self, *args, **kwargs)


def qkv(q_shape, kv_shape=None, dtype=torch.bfloat16):
    return [torch.randn(shape, dtype=dtype) for shape in (q_shape, kv_shape or q_shape, kv_shape or q_shape)]
