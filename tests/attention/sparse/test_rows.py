from unittest import mock

import pytest
import torch

from lightx2v_xpu import backends, sdp
from lightx2v_xpu.attention.layer_state import Budget
from lightx2v_xpu.attention.sparse import rows, stages
from lightx2v_xpu.attention.sparse.layout import lay_out
from lightx2v_xpu.backends.contract import Call
from lightx2v_xpu.backends.sparse import Passes
from lightx2v_xpu.backends.sparse_contract import Unpacked

PLACE = torch.arange(700)
MASKS = {"none": None, "padding": PLACE < 650, "dense": PLACE[:, None] + 300 > PLACE}


@pytest.mark.parametrize("ranges", [1, 3, 11])
@pytest.mark.parametrize("mask", MASKS.values(), ids=MASKS)
def test_the_check_writes_exact_rows_however_the_keys_are_split(mask, ranges):
    q, k, v = torch.randn(3, 1, 700, 2, 16).half()
    call = Call(q, k, v, 0.25, None if mask is None else mask.expand(1, 2, 700, 700))
    job = stages.Job(call, lay_out(call, Budget(0.1, (1, 1, 640))), backends.get("cpu"), Passes())
    out, exact = torch.zeros_like(q), sdp(q, k, v, mask=mask)
    with mock.patch.object(rows, "_count_ranges", return_value=ranges):
        errors, chances, _ = stages.verify(job, Unpacked(out, torch.rand(3, 2, 700)), 0.2, 0)
    written = out.ne(0).any(3)
    assert written[:, 640:].all()
    assert written.sum() == errors.size == chances.size
    torch.testing.assert_close(out[written], exact[written], rtol=0, atol=2e-3)
    assert errors.sum() == pytest.approx(out[:, :640].float().square().sum().item(), rel=0.01)
