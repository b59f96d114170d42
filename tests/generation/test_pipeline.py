import shutil

import numpy as np
import pytest

import lightx2v_xpu
from lightx2v_xpu.errors import UserError
from lightx2v_xpu.generation import Settings, load_pipeline
from tests import tiny


def test_the_step_cache_skips_steps_and_forgets_a_failed_run():
    pipe, passes = tiny.load(step_cache=0.3), []
    pipe.transformer.blocks[0].ffn.register_forward_hook(lambda *_: passes.append(1))
    first = tiny.run(pipe, steps=20, guidance=1)
    assert 0 < len(passes) < 20
    assert first.metadata["step_cache"] == 0.3
    stop = pipe.transformer.register_forward_hook(lambda *_: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        tiny.run(pipe, "a dog", steps=20, guidance=1)
    stop.remove()
    assert np.array_equal(tiny.run(pipe, steps=20, guidance=1).frames, first.frames)


def test_int8_asks_for_its_products_with_no_preset():
    assert "int8" in lightx2v_xpu.report(tiny.load(int8=True)).parts


def test_shift():
    assert tiny.load(shift=8).scheduler.config.flow_shift == 8
    assert tiny.load("hunyuan", shift=9).scheduler.config.shift == 9


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"settings": [Settings("a"), Settings("a", frames=10)]}, "Nearest valid: 9 and 13"),
        ({"step_cache": 2}, "step_cache"),
        ({"shift": -1}, "above 0"),
    ],
)
def test_mistakes_are_found_before_any_weights_are_read(tmp_path, options, message):
    folder = shutil.copytree(tiny.folder(), tmp_path / "model", ignore=shutil.ignore_patterns("*.safetensors"))
    with pytest.raises(UserError, match=message):
        load_pipeline(folder, "cpu", **options)
