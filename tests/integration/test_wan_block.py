import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from lightx2v_xpu.choice import Choice
from lightx2v_xpu.integration import wan_block
from tests.integration.checks import assert_as_accurate
from tests.integration.families import TEXT, TEXT_DIM, build

CPU = torch.device("cpu")


@given(
    dtype=st.sampled_from(wan_block.DTYPES),
    batch=st.integers(1, 2),
    frames=st.integers(1, 3),
    per_token=st.booleans(),
    fused=st.booleans(),
)
@torch.no_grad()
def test_the_lean_block_is_as_accurate_as_stock(dtype, batch, frames, per_token, fused):
    tiny, precise = build("wan", dtype, num_layers=1), build("wan", torch.float32, num_layers=1)
    latents, text = torch.randn(batch, tiny.model.config.in_channels, frames, 4, 6), torch.randn(batch, TEXT, TEXT_DIM)
    timestep = 1000 * torch.rand((batch, frames * 6) if per_token else batch)
    if fused:
        tiny.model.fuse_qkv_projections()
    stock = tiny.model(latents.to(dtype), timestep, text.to(dtype)).sample
    wan_block.enable(tiny.model.blocks[0], Choice(wan_block.LEAN))
    lean = tiny.model(latents.to(dtype), timestep, text.to(dtype)).sample
    assert not torch.equal(lean, stock)
    assert_as_accurate(lean, stock, precise.model(latents, timestep, text).sample)


@pytest.mark.parametrize(("dtype", "gradients"), [(torch.float32, False), (torch.bfloat16, True)])
def test_fp32_and_training_stay_stock(dtype, gradients):
    tiny = build("wan", dtype, num_layers=1)
    with torch.set_grad_enabled(gradients):
        stock = tiny.model(**tiny.inputs).sample
        wan_block.enable(tiny.model.blocks[0], Choice(wan_block.LEAN))
        assert torch.equal(tiny.model(**tiny.inputs).sample, stock)


def test_the_check_passes_draws_no_random_numbers_and_catches_a_wrong_rotation(monkeypatch):
    def fault():
        return wan_block.WAN_BLOCK.check(None, torch.bfloat16, CPU).fault

    state, rotate = torch.get_rng_state(), wan_block._rotate
    assert fault() is None
    assert torch.equal(torch.get_rng_state(), state)
    monkeypatch.setattr(wan_block, "_rotate", lambda turns, x: rotate(turns.conj(), x))
    assert fault() == "it gave wrong values"
