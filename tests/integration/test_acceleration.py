import copy
import dataclasses
import json
import pickle
from concurrent.futures import ThreadPoolExecutor

import diffusers
import pytest
import torch
from accelerate.hooks import ModelHook, add_hook_to_module, remove_hook_from_module

from lightx2v_xpu import disable_xpu_acceleration, enable_xpu_acceleration, report
from lightx2v_xpu.choice import TORCH, Choice
from lightx2v_xpu.integration import running, wan_block
from lightx2v_xpu.integration.acceleration import PARTS, options_of
from lightx2v_xpu.presets import PRESETS
from tests.integration.checks import assert_as_accurate
from tests.integration.families import build, wan_call, wan_pipeline
from tests.integration.test_features import with_lora


def frames(pipe, **changes):
    return pipe(**wan_call((2, 2, 2), output_type="pt", **changes)).frames


def attributes(pipe):
    modules = [*pipe.transformer.modules(), *pipe.vae.modules()]
    return [(set(vars(each)), len(each._forward_pre_hooks), type(vars(each).get("processor"))) for each in modules]


@pytest.mark.parametrize("preset", PRESETS)
def test_disabling_restores_stock_bit_for_bit(preset):
    pipe = wan_pipeline(two_transformers=True)
    stock, before = frames(pipe, num_inference_steps=12), attributes(pipe)
    pipe.enable_xpu_acceleration("fastest")
    pipe.enable_xpu_acceleration(preset)
    assert frames(pipe, num_inference_steps=12).isfinite().all()
    for _ in range(2):
        pipe.disable_xpu_acceleration()
    assert attributes(pipe) == before
    assert torch.equal(frames(pipe, num_inference_steps=12), stock)
    assert str(report(pipe)) == "lightx2v-xpu is not enabled"


@pytest.mark.parametrize("tiled", [False, True])
@pytest.mark.parametrize("form", [TORCH, wan_block.LEAN])
def test_exact_differs_by_rounding_only(form, tiled, monkeypatch):
    """Stock decodes in fp32, so it sets the standard for the latents, and the decoder's own limit that for frames."""
    monkeypatch.setattr(wan_block._Lean, "form", lambda *_: Choice(form))
    pipe, precise = wan_pipeline(), wan_pipeline(torch.float32)
    if tiled:
        pipe.vae.enable_tiling(24, 24, 16, 16)
    stock, expected = (each(**wan_call((2, 2, 2))).frames for each in (pipe, precise))
    stock_frames = frames(pipe)
    pipe.enable_xpu_acceleration()
    assert_as_accurate(pipe(**wan_call((2, 2, 2))).frames, stock, expected)
    assert -10 * (frames(pipe) - stock_frames).square().mean().log10() >= 45


def test_the_report_has_a_line_for_each_part_and_is_plain_data():
    pipe = wan_pipeline()
    pipe.enable_xpu_acceleration(backend="torch")
    frames(pipe)
    found = report(pipe)
    title, *lines = str(found).split("\n\n")[0].splitlines()
    assert title == "lightx2v-xpu, preset exact"
    assert [line.split()[0] for line in lines] == ["attention", *PARTS]
    assert "16 on torch" in lines[0]
    assert json.loads(json.dumps(dataclasses.asdict(found)))["parts"]["steps"]["summary"] == "off"


@pytest.mark.parametrize(
    ("preset", "keywords", "error", "words"),
    [
        ("turbo", {}, ValueError, "exact, fast, fastest"),
        (0.05, {}, ValueError, "exact, fast, fastest"),
        ("exact", {"tolerence": 0.1}, TypeError, "'tolerence'.*tolerance, int8, step_cache, compile, backend"),
        ("exact", {"step_cache": -1}, ValueError, "step_cache"),
        ("exact", {"int8": "yes"}, ValueError, "int8"),
        ("exact", {"backend": "cuda"}, ValueError, "triton"),
    ],
)
def test_a_bad_option_names_the_good_ones_and_changes_nothing(preset, keywords, error, words):
    pipe = wan_pipeline(num_layers=1)
    pipe.enable_xpu_acceleration("fast")
    frames(pipe)
    before = report(pipe)
    with pytest.raises(error, match=words):
        pipe.enable_xpu_acceleration(preset, **keywords)
    assert report(pipe) == before
    assert options_of(pipe) == PRESETS["fast"]


def test_enable_xpu_sdp_is_the_attention_part_alone():
    pipe = wan_pipeline(num_layers=1)
    pipe.enable_xpu_sdp(tolerance=0.1)
    assert not report(pipe).parts
    pipe.enable_xpu_acceleration("fast")
    assert report(pipe).tolerance == 0.05
    pipe.enable_xpu_sdp(tolerance=0.02, backend="torch")
    assert (report(pipe).tolerance, report(pipe).preset) == (0.02, "fast")
    pipe.disable_xpu_sdp()
    frames(pipe)
    assert not report(pipe).calls
    assert report(pipe).parts["blocks"].details["calls"]


def test_bare_models():
    tiny, vae = with_lora("wan"), wan_pipeline().vae
    with torch.no_grad():
        stock, precise = tiny.run(), with_lora("wan", torch.float32).run()
        enable_xpu_acceleration(tiny.model)
        assert_as_accurate(tiny.run(), stock, precise)
    enable_xpu_acceleration(vae)
    assert report(vae).parts["decoder"].summary != "off"
    disable_xpu_acceleration(vae)
    assert not report(vae).parts
    with pytest.raises(TypeError, match="got str"):
        enable_xpu_acceleration("wan")


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))])
@torch.no_grad()
def test_a_copy_is_accelerated_and_by_itself(duplicate):
    tiny = build("wan")
    stock = tiny.run()
    enable_xpu_acceleration(tiny.model, "fast")
    expected, other = tiny.run(), duplicate(tiny.model)
    for weight in tiny.model.parameters():
        weight.zero_()
    assert torch.equal(tiny.run(other), expected)
    disable_xpu_acceleration(other)
    assert torch.equal(tiny.run(other), stock)
    assert report(tiny.model).preset == "fast"


def test_model_offloading_renews_its_hooks_after_each_video():
    pipe = wan_pipeline(num_layers=1)
    for model in (pipe.transformer, pipe.vae):
        add_hook_to_module(model, ModelHook())
    pipe.enable_xpu_acceleration("fast")
    first = frames(pipe, num_inference_steps=12)
    for model in (pipe.transformer, pipe.vae):
        remove_hook_from_module(model)
        add_hook_to_module(model, ModelHook())
    assert torch.equal(frames(pipe, num_inference_steps=12), first)
    assert sum(report(pipe).parts["decoder"].details["decodes"].values()) == 2


def test_each_thread_and_each_later_class_of_pipeline_has_its_own_run():
    class Mixin:
        def __init_subclass__(cls, label):
            cls.label = label

    class Later(diffusers.DiffusionPipeline, Mixin, label="later"):
        def __call__(self, fail=False):
            assert not fail
            with ThreadPoolExecutor(1) as pool:
                return running.current().pipeline, pool.submit(running.current).result()

    pipe = Later()
    assert (pipe(), pipe.label) == ((pipe, None), "later")
    with pytest.raises(AssertionError):
        pipe(fail=True)
    assert running.current() is None
