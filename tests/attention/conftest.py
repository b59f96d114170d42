from unittest import mock

import pytest
import torch

from lightx2v_xpu.attention.approx import limits, replay


@pytest.fixture
def device():
    return torch.accelerator.current_accelerator(check_available=True) or torch.device("cpu")


@pytest.fixture
def small_calls_gain():
    """Let calls small enough for a quick test be approximated, with no graph left by a test that had other mocks."""
    with (
        mock.patch.object(limits, "MIN_TOKENS", 256),
        mock.patch.dict(limits.MIN_FLOPS, clear=True),
        mock.patch.dict(limits.MIN_TOKENS_BY_KERNEL, clear=True),
        mock.patch.object(replay, "_store", replay.Store()),
    ):
        yield
