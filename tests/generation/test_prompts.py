import numpy as np
import pytest
import torch

from lightx2v_xpu.generation import forget_prompts, prompts
from tests import tiny


def counted(pipe):
    calls = []
    pipe.text_encoder.register_forward_hook(lambda *_: calls.append(1))
    return calls


@pytest.mark.parametrize(("family", "texts"), [("wan", 3), ("cogvideox", 3), ("ltx", 3), ("ltx2", 3), ("hunyuan", 2)])
def test_each_prompt_and_the_negative_one_that_they_share_is_encoded_once(family, texts):
    calls = counted(pipe := tiny.load(family))
    first, _, again = (tiny.run(pipe, prompt).frames for prompt in ("a cat", "a dog", "a cat"))
    assert len(calls) == texts
    assert np.array_equal(first, again)


def test_a_changed_encoder_encodes_afresh():
    pipe = tiny.load()
    first = tiny.run(pipe).frames
    with torch.no_grad():
        pipe.text_encoder.shared.weight.neg_()
    changed = tiny.run(pipe).frames
    forget_prompts(pipe)
    assert np.array_equal(changed, tiny.run(pipe).frames)
    assert not np.array_equal(changed, first)


def test_the_least_recently_used_makes_room(monkeypatch):
    monkeypatch.setattr(prompts, "KEPT_BYTES", 2 * 512 * tiny.TEXT_DIM * 2)
    calls = counted(pipe := tiny.load())
    for prompt, expected in zip(["a", "cat", "a", "dog", "a", "cat"], [1, 2, 2, 3, 3, 4], strict=True):
        tiny.run(pipe, prompt, guidance=1, steps=1)
        assert len(calls) == expected


@pytest.mark.parametrize(("family", "limit"), [("wan", 512), ("cogvideox", 226), ("ltx", 128), ("hunyuan", 77)])
def test_a_prompt_that_is_too_long_says_where_it_is_cut(caplog, family, limit):
    pipe, fitting = tiny.load(family), "a " * (limit - 1) + "cat"
    assert tiny.run(pipe, fitting).notes == ()
    for _ in range(2):  # The second time, its embedding is reused.
        (note,) = tiny.run(pipe, f"{fitting} red dog").notes
        assert f'reads {limit} tokens. It is cut after "...a a a a a a a cat", and the 2 from "red dog' in note
    assert note in caplog.text
