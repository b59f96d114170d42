import math

import pytest
from hypothesis import given
from hypothesis import strategies as st

from lightx2v_xpu.presets import PRESETS, resolve


def test_a_keyword_overrides_only_its_own_part():
    assert resolve("fast", tolerance=0, int8=None, compile=False).__dict__ == PRESETS["fast"].__dict__ | {
        "tolerance": 0,
        "compile": False,
    }
    assert (resolve().tolerance, resolve().step_cache, bool(resolve().int8)) == (0, 0, False)


@given(name=st.sampled_from(["tolerance", "step_cache"]), value=st.floats() | st.sampled_from([math.nan, "0.1", True]))
def test_a_limit_is_from_0_to_below_1(name, value):
    if isinstance(value, float) and 0 <= value < 1:
        assert getattr(resolve(**{name: value}), name) == value
    else:
        with pytest.raises(ValueError, match=name):
            resolve(**{name: value})
