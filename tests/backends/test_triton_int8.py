"""What the shared suite does not reach on Triton's interpreter: each GPU's tiles, the compiler, and long calls."""

import os
import subprocess
import sys
from unittest import mock

import pytest
import torch

from lightx2v_xpu.backends.triton import int8
from lightx2v_xpu.backends.triton.gpu import Gpu
from tests.backends.test_int8 import CPU, Target

TARGET = Target(int8.TritonInt8(), CPU, torch.float16)
interpreted = pytest.mark.skipif(bool(TARGET.backend.missing(CPU)), reason="it needs Triton's interpreter")


@interpreted
@pytest.mark.parametrize("family", int8.TILINGS)
def test_the_tilings_of_gpus_with_a_long_call_split_into_launches(family):
    with (
        mock.patch.object(int8, "gpu", return_value=Gpu(family, 2e7, {})),
        mock.patch.object(int8, "launch", wraps=int8.launch) as launches,
    ):
        TARGET.check_multiply(TARGET.operand(530, 192), TARGET.operand(272, 192), TARGET.randn(272), gelu=True)
        assert launches.call_count == 3
        for shape in ((47, 1536), (3, 4800)):
            TARGET.check_round(TARGET.randn(*shape))


@interpreted
def test_gpus_whose_matrix_engines_triton_leaves_unused_are_not_offered_it():
    with mock.patch.object(int8, "gpu", return_value=Gpu("simd8", 1e9, {})):
        assert "no XMX" in TARGET.backend.missing(CPU)


def test_the_kernels_compile_and_two_programs_fit_a_hopper_multiprocessor():
    pytest.importorskip("triton.backends.nvidia")
    command = [sys.executable, "-m", "tests.backends.compile_triton_int8", "90", "hopper"]
    sizes = subprocess.check_output(command, env=os.environ | {"TRITON_INTERPRET": "0"}, text=True).split()
    assert len(sizes) == 2
    assert max(map(int, sizes)) <= 113 * 1024
