import re

import diffusers
import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from lightx2v_xpu import assets, families
from lightx2v_xpu.errors import UserError
from lightx2v_xpu.generation import Settings
from lightx2v_xpu.generation.settings import call_arguments, resolve
from lightx2v_xpu.loading.models import outline
from tests import tiny

IMAGE = Image.new("RGB", (300, 400))


@pytest.fixture(scope="module")
def pipes():
    return {family: tiny.build(family) for family in tiny.BUILDERS}


@pytest.mark.parametrize(
    ("family", "size", "guidance", "fps"),
    [
        ("wan", (81, 480, 832), 5, 16),
        ("hunyuan", (129, 720, 1280), 6, 24),
        ("cogvideox", (49, 480, 720), 6, 8),
        ("ltx", (161, 512, 704), 3, 25),
    ],
)
def test_each_model_has_its_own_defaults(pipes, family, size, guidance, fps):
    settings = resolve(pipes[family], Settings("a"))
    assert (settings.size, settings.guidance, settings.fps, settings.steps) == (size, guidance, fps, 50)


CHANGES = {
    "prompt": "a red dog",
    "negative_prompt": "dog dog dog",
    "image": Image.new("RGB", (64, 32), "red"),
    "last_image": Image.new("RGB", (64, 32), "red"),
    "height": 64,
    "width": 32,
    "frames": 25,
    "steps": 4,
    "guidance": 9,
    "fps": 5,
    "seed": 1,
    "scheduler": "lcm",
    "shift": 11,
    "sigmas": (1, 0.4, 0.2),
    "recipe": "wan-4step",
}
NO_IMAGES, OWN_SCHEDULE = {"image", "last_image"}, {"scheduler", "sigmas", "recipe"}
REFUSED = {
    "wan": NO_IMAGES,
    "wan_experts": NO_IMAGES,
    "wan_image": {"last_image"},
    "wan_image_experts": set(),
    "skyreels": NO_IMAGES | {"recipe"},
    "hunyuan": NO_IMAGES | {"negative_prompt", "recipe"},
    "cogvideox": NO_IMAGES | OWN_SCHEDULE | {"shift"},
    "mochi": NO_IMAGES | OWN_SCHEDULE,
    "latte": NO_IMAGES | OWN_SCHEDULE | {"shift", "frames"},
    "ltx": {"last_image", "recipe"},
    "ltx2": {"last_image", "recipe", "shift"},
}


@pytest.mark.parametrize("family", tiny.ALL_BUILDERS)
def test_every_setting_takes_effect_or_is_refused(family):
    assert CHANGES.keys() | {"lora_weights"} == vars(Settings("a")).keys()
    pipe, refused = tiny.load(family, dtype=torch.float32), set()
    base = {"steps": 3, "image": Image.new("RGB", (64, 32), "blue") if "image" in family else None}
    plain = tiny.run(pipe, **base).frames
    for name, value in CHANGES.items():
        try:
            video = tiny.run(pipe, **base | {name: value})
        except UserError:
            refused.add(name)
            continue
        assert video.frames.shape[:3] == tuple(video.metadata[each] for each in ("frames", "height", "width"))
        assert video.metadata[name] == (True if "image" in name else list(value) if name == "sigmas" else value)
        assert name == "fps" or not np.array_equal(video.frames, plain), name
    assert refused == REFUSED[family]
    assert np.array_equal(tiny.run(pipe, **base).frames, plain)


def test_a_models_own_sigmas_do_not_overrule_the_steps():
    pipe = tiny.load("hunyuan")
    pipe.register_to_config(**{families.DEFAULTS_KEY: {**tiny.SIZE, "sigmas": [1, 0.5, 0.2]}})
    assert [len(tiny.run(pipe, steps=steps).step_seconds) for steps in (None, 2)] == [3, 2]


def test_numpys_numbers_become_pythons_so_that_the_record_can_be_saved(pipes):
    settings = resolve(pipes["wan"], Settings("a", seed=np.int64(3), sigmas=np.array([1, 0.5, 0], np.float32)))
    assert (type(settings.seed), settings.sigmas, settings.steps) == (int, (1, 0.5), 2)


def test_the_frame_rate_reaches_only_a_model_that_is_conditioned_on_it(pipes):
    ltx, wan = (call_arguments(pipes[name], resolve(pipes[name], Settings("a", fps=12))) for name in ("ltx", "wan"))
    assert ltx["frame_rate"] == 12
    assert 12 not in wan.values()


@given(st.sampled_from(["wan", "ltx"]), st.sampled_from(["height", "width", "frames"]), st.integers(1, 2000))
def test_a_refusal_names_the_nearest_valid_values(pipes, family, name, value):
    step, remainder = (
        {"wan": (4, 1), "ltx": (8, 1)}[family] if name == "frames" else ({"wan": 16, "ltx": 32}[family], 0)
    )
    valid = [each for each in range(1, 2100) if each % step == remainder]
    if value in valid:
        assert getattr(resolve(pipes[family], Settings("a", **{name: value})), name) == value
        return
    with pytest.raises(UserError) as refusal:
        resolve(pipes[family], Settings("a", **{name: value}))
    named = [int(each) for each in re.findall(r"\d+", str(refusal.value).partition("Nearest")[2])]
    assert named == [each for each in valid if abs(each - value) < step]


@pytest.mark.parametrize(
    ("family", "changes", "message"),
    [
        ("wan", {"prompt": " \n"}, "empty"),
        ("wan", {"prompt": "a" * 30_000}, "characters"),
        ("wan", {"steps": 0}, "Steps must be"),
        ("wan", {"frames": 5.0}, "Frames must be an integer"),
        ("wan", {"height": 2**20}, "Height must be"),
        ("wan", {"guidance": float("nan")}, "Guidance must be"),
        ("wan", {"seed": -1}, "Seed must be"),
        ("wan", {"image": IMAGE}, "text alone"),
        ("wan_image", {}, "none was given"),
        ("wan_image", {"image": "a.png"}, "PIL image"),
        ("wan", {"prompt": "caf\udce9"}, "must be text"),
        ("wan", {"guidance": 0.5}, "below 1"),
        ("wan", {"guidance": 1, "negative_prompt": "dog"}, "without guidance"),
        ("wan_experts", {"guidance": (1, 2, 3)}, "got 3"),
        ("wan_experts", {"guidance": (1, 200)}, "Guidance must be"),
        ("wan", {"sigmas": (1000, 500)}, "Divide timesteps"),
        ("wan", {"sigmas": (0.5, 0.9)}, "must fall"),
        ("wan", {"sigmas": ()}, "must fall"),
        ("wan", {"sigmas": (1, float("nan"))}, "list of numbers"),
        ("wan", {"sigmas": (1, 0.5), "steps": 3}, "2 steps, not 3"),
        ("wan", {"sigmas": (1, 0.5), "shift": 3}, "no effect"),
        ("wan", {"shift": 0}, "above 0"),
        ("wan", {"scheduler": "heun"}, "euler, unipc"),
        ("wan", {"recipe": "quick"}, "wan-4step"),
        ("wan", {"recipe": "wan-lightning"}, "not for this model"),
        ("wan", {"lora_weights": [1]}, "0 LoRAs"),
        ("cogvideox", {"frames": 13}, "9 and 17"),
    ],
)
def test_bad_settings(pipes, family, changes, message):
    with pytest.raises(UserError, match=message):
        resolve(pipes[family], Settings(**{"prompt": "a"} | changes))


@pytest.mark.parametrize(
    ("given", "size"), [({}, (544, 736)), ({"width": 384}, (384, 512)), ({"height": 64}, (48, 64))]
)
def test_the_video_takes_the_images_shape(pipes, given, size):
    settings = resolve(pipes["wan_image"], Settings("a", image=IMAGE, **given))
    assert (settings.width, settings.height) == settings.image.size == size
    assert resolve(pipes["wan_image"], settings) == settings


def test_an_image_is_cropped_and_not_stretched(pipes):
    image = Image.new("RGB", (96, 32), "blue")
    image.paste("red", (24, 0, 72, 32))
    fitted = resolve(pipes["wan_image"], Settings("a", image=image, height=32, width=32)).image
    assert (np.asarray(fitted) == (255, 0, 0)).all()


def test_a_model_with_learned_positions_keeps_its_size():
    pipe = tiny.build("cogvideox")
    pipe.transformer.register_to_config(use_learned_positional_embeddings=True)
    with pytest.raises(UserError, match="does not let you set height"):
        resolve(pipe, Settings("a", height=496))


def test_wan_5b_does_both_tasks():
    pipe = diffusers.WanPipeline(**tiny.wan_parts(), expand_timesteps=True)
    assert resolve(pipe, Settings("a")).size == (121, 704, 1280)
    sibling = families.for_task(pipe, with_image=True)
    assert isinstance(sibling, diffusers.WanImageToVideoPipeline)
    assert sibling.transformer is pipe.transformer
    assert not families.takes_last_image(sibling)
    assert tiny.run(pipe, image=IMAGE, height=32, width=32, frames=5, steps=1).frames.shape == (5, 32, 32, 3)


def test_the_bundled_model_checks_its_vocabulary():
    sketch = outline(str(assets.MODEL))
    assert resolve(sketch, Settings(assets.PROMPT)).prompt == assets.PROMPT
    with pytest.raises(UserError, match="zebra"):
        resolve(sketch, Settings("a red zebra"))
