from unittest import mock

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from lightx2v_xpu.attention.dispatch import probe
from lightx2v_xpu.attention.dispatch.kinds import Variant
from lightx2v_xpu.attention.masks import block_map
from lightx2v_xpu.backends import reference
from lightx2v_xpu.backends.contract import Call, unexpanded
from tests.choice.fakes import make_call


@st.composite
def calls(draw):
    batch, kv_heads, group = (draw(st.integers(1, 3)) for _ in range(3))
    queries, keys = (draw(st.integers(1, 400)) for _ in range(2))
    mask = None
    if dtype := draw(st.sampled_from([None, torch.bool, torch.float16])):
        shape = [draw(st.sampled_from([1, size])) for size in (batch, kv_heads * group, queries, keys)]
        mask = torch.randn(shape).relu().to(dtype)
    heads, causal = kv_heads * group, draw(st.booleans())
    return make_call(queries, keys, batch=batch, heads=heads, kv_heads=kv_heads, dim=8, mask=mask, causal=causal)


@given(calls())
def test_spot_has_the_same_result_as_its_rows_of_the_call(call):
    rows = torch.randint(call.q.shape[1], (5,))
    part = reference.attend(probe.spot(call, rows), torch.float64).out
    torch.testing.assert_close(part, reference.attend(call, torch.float64).out[-1:, rows, -part.shape[2] :])


@given(calls())
def test_every_row_of_a_probe_is_a_row_of_the_call(call):
    with mock.patch.dict(probe.PROBE_FLOPS, cpu=1e4), mock.patch.multiple(probe, FEWEST_ROWS=128, ROWS_PER_WORKER=1):
        small = probe.shrink(call)
    assert Variant.of(small)._replace(dense=False) == Variant.of(call)._replace(dense=False)
    found, whole = (reference.attend(each, torch.float64).out[-1, :, 0] for each in (small, call))
    assert (found[:, None] - whole).abs().amax(2).amin(1).max() < 1e-9


@pytest.mark.parametrize(("batch", "tokens", "heads"), [(1, 119_056, 24), (2, 51_275, 16), (65_536, 16, 16)])
def test_a_probe_of_a_huge_call_is_small(batch, tokens, heads):
    q = torch.zeros(1, dtype=torch.bfloat16).expand(batch, tokens, heads, 128)
    mask = torch.ones(2 * tokens, dtype=torch.bool).as_strided((batch, heads, tokens, tokens), (0, 0, 1, 1))
    with mock.patch.object(probe, "workers", return_value=2):
        small = probe.shrink(Call(q, q, q, 1.0, mask))
    assert small.k.shape[1] == tokens
    assert probe.flops(small) < 7e10
    assert unexpanded(small.mask).numel() <= probe.MOST_MASK_ELEMENTS


def test_a_probe_keeps_the_share_of_blocks_that_a_mask_removes():
    frame = torch.arange(6400) // 1280
    call = make_call(6400, 6400, heads=1, mask=frame <= frame[:, None])
    with mock.patch.dict(probe.PROBE_FLOPS, cpu=1), mock.patch.object(probe, "workers", return_value=1):
        small = probe.shrink(call)
    assert small.q.shape[1] == probe.FEWEST_ROWS
    for part, whole in zip(block_map(small), block_map(call), strict=True):
        assert part.float().mean().item() == pytest.approx(whole.float().mean().item(), abs=0.03)


def test_a_probe_has_rows_for_every_worker():
    q = torch.zeros(1, dtype=torch.bfloat16).expand(1, 119_056, 24, 128)
    with mock.patch.object(probe, "workers", return_value=32):
        assert probe.shrink(Call(q, q, q, 1.0)).q.shape[:3].numel() >= 32 * probe.ROWS_PER_WORKER
