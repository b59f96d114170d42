import pytest
import torch


@pytest.fixture
def device():
    return torch.accelerator.current_accelerator(check_available=True) or torch.device("cpu")
