import os
import tempfile

import pytest
import torch
from hypothesis import HealthCheck, settings

if not torch.accelerator.is_available():
    os.environ["TRITON_INTERPRET"] = "1"

if "PYTEST_XDIST_WORKER" in os.environ:
    # The workers already fill the cores.
    os.environ["OMP_NUM_THREADS"] = "1"
    torch.set_num_threads(1)
else:
    # The tests leave the user's own cache alone. Workers inherit this one, so each kernel is built and checked once.
    _cache = tempfile.TemporaryDirectory()
    os.environ["LIGHTX2V_XPU_CACHE"] = _cache.name

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, max_examples=25, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture
def small_calls_gain():
    from tests.attention.free_planning import free_planning

    with free_planning():
        yield
