"""The bundled model draws what the prompt asks for, judged from the pixels."""

import re

import numpy as np
import pytest
from PIL import ImageColor

from lightx2v_xpu import assets, families
from lightx2v_xpu.errors import UserError
from lightx2v_xpu.generation import Settings, generate, load_pipeline
from training.scenes import HEADINGS, PAINTS, SPEED

FRAMES = 9
PAINT_DISTANCE = 50
"""In RGB. The landscapes are pale or dark, and keep further than this from every paint."""
SHAPE_PIXELS = 1000


@pytest.fixture(scope="module")
def pipe():
    pipe = load_pipeline(assets.MODEL, "cpu")
    pipe.enable_xpu_sdp(backend="cpu")
    return pipe


def painted(frames, colour):
    return np.linalg.norm(frames - np.float32(ImageColor.getrgb(PAINTS[colour])), axis=-1) < PAINT_DISTANCE


@pytest.mark.parametrize("prompt", assets.EXAMPLES[:3])  # Between them, every colour and every direction.
def test_colour_and_direction(pipe, prompt):
    frames = generate(pipe, Settings(prompt, frames=FRAMES), lambda *_: None).frames
    asked = dict(re.findall(r"(\w+) \w+ moving (\w+)", prompt))
    seen = {colour for colour in PAINTS if painted(frames, colour).sum() > SHAPE_PIXELS * FRAMES}
    assert seen == set(asked)
    for colour, direction in asked.items():
        centres = np.array([np.argwhere(mask).mean(0)[::-1] for mask in painted(frames, colour)])
        velocity = np.polyfit(range(FRAMES), centres, 1)[0]
        assert np.linalg.norm(velocity - SPEED * np.array(HEADINGS[direction])) < SPEED / 2


def test_it_is_small_and_its_attention_is_not(pipe):
    sizes = [file.stat().st_size for file in assets.MODEL.rglob("*") if file.is_file()]
    assert sum(sizes) <= 20e6
    assert max(sizes) < 16 * 2**20
    own, token = families.defaults(pipe), families.geometry(pipe)
    assert (own["frames"] // token.frames + 1) * own["height"] * own["width"] // token.side**2 >= 6000


def test_the_tokenizer_knows_every_word_that_is_let_through(pipe):
    typed = ", ".join(assets.WORDS).upper()
    assert pipe.tokenizer.tokenize(typed) == list(assets.WORDS)


@pytest.mark.parametrize(
    ("prompt", "problem"),
    [("a red cat", "'cat'"), ("一个 ball", "'一个'"), ("red over the sea", "names 0"), ("ball star ring", "names 3")],
)
def test_a_prompt_that_it_cannot_draw_gets_the_vocabulary(prompt, problem):
    with pytest.raises(UserError, match=problem) as error:
        assets.check_prompt(prompt)
    assert set(assets.WORDS) <= set(re.findall(r"\w+", str(error.value)))
