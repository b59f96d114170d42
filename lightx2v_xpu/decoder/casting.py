"""What can be done for any decoder, with no knowledge of its layers and no change to its weights."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

CONVOLUTIONS = {F.conv2d, F.conv3d, F.conv_transpose2d, F.conv_transpose3d, torch.mkldnn_convolution}
# These too refuse operands of mixed dtypes. Elementwise operations promote by themselves.
OTHERS = {F.conv1d, F.linear, F.group_norm, F.layer_norm, F.rms_norm, F.scaled_dot_product_attention}
LAYOUTS = {4: torch.channels_last, 5: torch.channels_last_3d}


class Casting(TorchFunctionMode):
    """Runs layers in `dtype`, if one is given, and convolutions channels-last if asked.

    Each weight is converted as it is used, so this holds under any offloading. Unlike autocast, it can also widen.
    """

    def __init__(self, dtype: torch.dtype | None, channels_last: bool = False) -> None:
        self.dtype, self.channels_last = dtype, channels_last

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func not in CONVOLUTIONS and func not in OTHERS:
            return func(*args, **kwargs)
        layouts = LAYOUTS if self.channels_last and func in CONVOLUTIONS else {}

        def cast(x: Any) -> Any:
            if not (isinstance(x, Tensor) and x.is_floating_point()):
                return x
            return x.to(self.dtype or x.dtype, memory_format=layouts.get(x.ndim, torch.preserve_format))

        return func(*map(cast, args), **{name: cast(value) for name, value in kwargs.items()})
