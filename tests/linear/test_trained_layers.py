"""The limit on real layers with outlier channels: DINOv2's on a photograph, and GPT-2's on prose."""

import pytest
import torch

from benchmarks.linear import trained_errors
from lightx2v_xpu.linear.int8 import ERROR_LIMIT


@pytest.mark.parametrize(("model", "layers", "fewest"), [("dinov2", 72, 72), ("gpt2", 48, 44)])
def test_every_layer_is_within_the_limit_and_nearly_all_use_int8(model, layers, fewest):
    found = list(trained_errors(model, torch.bfloat16, tokens=260))
    assert len(found) == layers
    assert max(max(each.whole, each.by_token) for each in found) <= ERROR_LIMIT
    assert sum(each.in_int8 for each in found) >= fewest
