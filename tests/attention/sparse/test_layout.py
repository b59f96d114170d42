import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from lightx2v_xpu.attention.layer_state import Budget
from lightx2v_xpu.attention.sparse.layout import compact_order, lay_out
from lightx2v_xpu.backends.contract import Call
from lightx2v_xpu.backends.sparse_contract import KEPT


def layout_of(grid, before=0, after=0, mask=None):
    tokens = before + math.prod(grid) + after
    x = torch.empty(1, tokens, 1, 8)
    return lay_out(
        Call(x, x, x, 1.0, None if mask is None else mask.expand(1, 1, tokens, tokens)), Budget(0.1, grid, before)
    )


@given(st.tuples(st.integers(1, 6), st.integers(1, 20), st.integers(1, 20)), st.integers(0, 200), st.integers(0, 90))
def test_every_token_has_one_place_text_keeps_its_own_and_a_block_sees_itself(grid, before, after):
    layout, place = layout_of(grid, before, after), torch.arange(before + math.prod(grid) + after)
    assert sorted(layout.q_order[place].tolist()) == place.tolist()
    text = (place < before) | (place >= len(place) - after)
    assert torch.equal(layout.q_order[place[text]], place[text])
    assert (layout.kinds[0, place // 128, place // 64] >= KEPT).all()
    assert (layout.kinds[0][:, place[text] // 64] >= KEPT).all()
    assert not text[layout.sampled].any()


def test_blocks_are_compact_boxes():
    places = torch.stack(torch.unravel_index(torch.from_numpy(compact_order((21, 30, 52))), (21, 30, 52)))
    blocks = places[:, : 511 * 64].unflatten(1, (511, 64))
    assert (blocks.amax(2) - blocks.amin(2)).max() <= 8


PLACE = torch.arange(1040)
TEXT_PADDING = PLACE < 1030


@pytest.mark.parametrize(
    ("mask", "reordered"),
    [
        (TEXT_PADDING, True),
        (TEXT_PADDING[:, None] & TEXT_PADDING, True),
        (TEXT_PADDING.half().log(), True),
        (PLACE != 500, False),
        ((PLACE[:, None] != 500) | (PLACE != 1035), False),
        ((PLACE[:, None] != 1035) | (PLACE != 500), False),
    ],
)
def test_tokens_move_only_where_the_mask_cannot_tell(mask, reordered):
    assert (layout_of((4, 16, 16), after=16, mask=mask).q_order[:1040] != PLACE).any() == reordered
