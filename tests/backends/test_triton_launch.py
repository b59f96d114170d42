from unittest import mock

import pytest
import torch

from lightx2v_xpu.backends.triton.launch import launch


def test_a_build_is_reused_only_for_arguments_that_triton_would_treat_alike():
    pytest.importorskip("triton")
    kernel, x = mock.MagicMock(arg_names=["X", "n", "BLOCK"]), torch.zeros(64)
    search, build = kernel.__getitem__.return_value, kernel.__getitem__.return_value.return_value
    launch(kernel, (2,), x, 16, BLOCK=8, num_warps=2)
    launch(kernel, (3,), x[4:], 16, BLOCK=8, num_warps=2)
    assert search.call_count == 1
    assert build.__getitem__.call_args.args[0][:3] == (3, 1, 1)
    given, *rest = build.__getitem__.return_value.call_args.args
    assert (given.data_ptr(), rest) == (x[4:].data_ptr(), [16, 8])
    for other, n, block, warps in ((x[1:], 16, 8, 2), (x.half(), 16, 8, 2), (x, 1, 8, 2), (x, 16, 4, 2), (x, 16, 8, 4)):
        launch(kernel, (2,), other, n, BLOCK=block, num_warps=warps)
    assert search.call_count == 6
