import torch
from torch.utils._python_dispatch import TorchDispatchMode


@torch.no_grad()
def error(result, expected):
    return float((result.double() - expected.double()).norm() / expected.double().norm())


def assert_as_accurate(ours, stock, precise):
    """At most twice stock's own error in the same dtype, against a run in float32."""
    assert ours.shape == stock.shape
    assert ours.dtype == stock.dtype
    assert error(ours, precise) <= 2 * error(stock, precise)


class CountPyTorchAttention(TorchDispatchMode):
    """Counts what reaches PyTorch's own attention kernels, below everything that the plugin touches."""

    count = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        self.count += "scaled_dot_product" in str(func) or func is torch.ops.aten._safe_softmax.default
        return func(*args, **(kwargs or {}))
