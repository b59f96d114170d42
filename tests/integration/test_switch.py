import copy
import gc
import io
import math
import weakref

import diffusers
import pytest
import torch
from diffusers.models.attention_processor import Attention, IPAdapterAttnProcessor2_0
from diffusers.models.transformers.transformer_wan import WanAttnProcessor

from lightx2v_xpu import XPUAttnProcessor, disable_xpu_sdp, enable_xpu_sdp, report
from lightx2v_xpu.integration.targets import attention_modules, denoisers
from tests.integration.checks import assert_as_accurate
from tests.integration.families import build, wan_call, wan_pipeline


def is_enabled(target):
    modules = (module for model in denoisers(target).values() for module in attention_modules(model).values())
    return any(isinstance(module.processor, XPUAttnProcessor) for module in modules)


def pickled(thing):
    file = io.BytesIO()
    torch.save(thing, file)
    file.seek(0)
    return torch.load(file, weights_only=False)


def test_a_pipeline_gives_the_same_video():
    pipe = wan_pipeline()
    stock = pipe(**wan_call()).frames
    pipe.enable_xpu_sdp(backend="cpu")
    assert_as_accurate(pipe(**wan_call()).frames, stock, wan_pipeline(torch.float32)(**wan_call()).frames)
    assert report(pipe).calls == {"cpu": 2 * 2 * 4}  # steps, guidance passes, layers
    pipe.disable_xpu_sdp()
    assert not is_enabled(pipe)
    assert torch.equal(pipe(**wan_call()).frames, stock)


def test_both_transformers_of_wan_2_2():
    pipe = wan_pipeline(two_transformers=True)
    pipe.enable_xpu_sdp(backend="cpu")
    pipe(**wan_call())
    layers = report(pipe).layers
    assert {layer.name.split(".")[0] for layer in layers} == {"transformer", "transformer_2"}
    assert all(layer.calls == {"cpu": 2} for layer in layers)


def test_a_modular_pipeline():
    tiny, pipe = build("wan"), diffusers.WanBlocks().init_pipeline()
    pipe.update_components(transformer=tiny.model)
    pipe.enable_xpu_sdp(backend="cpu")
    tiny.run()
    assert report(pipe).calls == {"cpu": 4}
    pipe.disable_xpu_sdp()
    assert not is_enabled(tiny.model)


def test_the_vae_is_left_alone():
    """Its one head is wider than any kernel takes, so a named back end would raise after the last step."""
    pipe = wan_pipeline()
    pipe.vae = diffusers.AutoencoderKL(block_out_channels=(32,))
    pipe.enable_xpu_sdp(backend="cpu")
    assert pipe.vae.attn_processors
    assert not is_enabled(pipe.vae)


def test_a_transformer_inside_a_wrapper():
    pipe = wan_pipeline()
    model, pipe.transformer = pipe.transformer, torch.compile(pipe.transformer)
    pipe.enable_xpu_sdp()
    assert is_enabled(model)


@pytest.mark.parametrize(
    ("target", "exception", "message"),
    [(torch.nn.Linear(2, 2), ValueError, "Linear has no denoiser"), ("Wan-AI/Wan2.1", TypeError, "got str")],
)
def test_nothing_to_patch(target, exception, message):
    with pytest.raises(exception, match=message):
        enable_xpu_sdp(target)


@pytest.mark.parametrize(
    "options", [{"tolerance": bad} for bad in (-0.1, math.nan, 1, math.inf)] + [{"backend": "flash"}], ids=str
)
def test_bad_options_change_nothing(options):
    model, ((name, value),) = build("wan").model, options.items()
    with pytest.raises(ValueError, match=f"{name}.*{value}"):
        enable_xpu_sdp(model, **options)
    with pytest.raises(ValueError, match=name):
        XPUAttnProcessor(**options)
    assert not is_enabled(model)


@pytest.mark.parametrize("family", ["wan", "cogvideox", "hunyuan", "ltx"])
def test_set_attn_processor(family):
    tiny = build(family)
    stock, originals = tiny.run(), tiny.model.attn_processors
    tiny.model.set_attn_processor(XPUAttnProcessor(backend="torch"))
    assert torch.equal(tiny.run(), stock)
    assert report(tiny.model).calls == {"torch": len(originals)}
    tiny.model.set_attn_processor(dict(originals))
    assert tiny.model.attn_processors == originals


def test_set_attn_processor_for_some_layers():
    tiny = build("wan")
    chosen = {
        name: XPUAttnProcessor(backend="cpu") if "attn1" in name else processor
        for name, processor in tiny.model.attn_processors.items()
    }
    tiny.model.set_attn_processor(chosen)
    tiny.run()
    assert report(tiny.model).calls == {"cpu": 2}
    assert list(report(tiny.model).unpatched) == ["blocks.0.attn2", "blocks.1.attn2"]
    disable_xpu_sdp(tiny.model)
    assert not any(module._forward_pre_hooks for module in tiny.model.modules())


def test_setting_the_stock_class_brings_stock_back():
    model = build("wan").model
    model.set_attn_processor(XPUAttnProcessor())
    model.set_attn_processor(WanAttnProcessor())
    assert not is_enabled(model)


def test_the_class_in_place_of_a_processor_is_refused():
    model = build("wan").model
    originals = model.attn_processors
    with pytest.raises(TypeError, match=r"XPUAttnProcessor\(\)"):
        model.set_attn_processor(XPUAttnProcessor)
    assert model.attn_processors == originals


def test_a_processor_with_nothing_to_replace_says_so():
    with pytest.raises(TypeError, match="set_attn_processor"):
        Attention(8, processor=XPUAttnProcessor())(torch.zeros(1, 1, 8))


@pytest.mark.parametrize("family", ["cogvideox", "wan"])
def test_fusing_projections_keeps_the_patch(family, kernel_calls):
    """CogVideoX replaces its processors. Q, K and V then arrive as slices of one projection."""
    tiny = build(family)
    stock, precise = tiny.run(), build(family, torch.float32).run()
    enable_xpu_sdp(tiny.model, backend="cpu")
    for change in (tiny.model.fuse_qkv_projections, tiny.model.unfuse_qkv_projections):
        change()
        assert_as_accurate(tiny.run(), stock, precise)
    assert len(kernel_calls) == 2 * len(tiny.model.attn_processors)
    assert any(call.v.storage_offset() for call in kernel_calls)


def test_unfusing_does_not_bring_a_disabled_patch_back():
    model = build("cogvideox").model
    originals = model.attn_processors
    enable_xpu_sdp(model)
    model.fuse_qkv_projections()
    disable_xpu_sdp(model)
    model.unfuse_qkv_projections()
    assert model.attn_processors == originals


def test_settings_made_while_enabled_outlast_the_patch():
    model = build("wan").model
    enable_xpu_sdp(model)
    model.set_attention_backend("_native_math")
    disable_xpu_sdp(model)
    assert model.blocks[0].attn1.processor._attention_backend == "_native_math"


@torch.no_grad()
def test_a_processor_with_weights_keeps_them():
    attention = Attention(64, 16, heads=1, processor=IPAdapterAttnProcessor2_0(64, 16)).bfloat16()
    x, text, image = (torch.randn(shape, dtype=torch.bfloat16) for shape in ((1, 9, 64), (1, 5, 16), (1, 4, 16)))
    stock, names = attention(x, (text, [image])), list(attention.state_dict())
    enable_xpu_sdp(attention, backend="torch")
    assert list(attention.state_dict()) == names
    assert torch.equal(copy.deepcopy(attention)(x, (text, [image])), stock)
    disable_xpu_sdp(attention)
    assert type(attention.processor) is IPAdapterAttnProcessor2_0


@pytest.mark.parametrize("duplicate", [copy.deepcopy, pickled])
def test_a_copy_is_patched_and_independent(duplicate):
    tiny = build("cogvideox")
    enable_xpu_sdp(tiny.model, backend="cpu", tolerance=0.05)
    twin = duplicate(tiny.model)
    result = tiny.run(twin)
    assert (report(twin).calls, report(tiny.model).calls) == ({"cpu": 2}, {})
    disable_xpu_sdp(twin)
    assert not twin._forward_pre_hooks
    assert torch.equal(tiny.run(), result)
    assert report(tiny.model).calls == {"cpu": 2}


def test_a_saved_pipeline_is_stock(tmp_path):
    pipe = wan_pipeline()
    pipe.save_pretrained(tmp_path / "stock")
    pipe.enable_xpu_sdp(tolerance=0.05)
    pipe.save_pretrained(tmp_path / "patched")
    for file in ("model_index.json", "transformer/config.json", "transformer/diffusion_pytorch_model.safetensors"):
        assert (tmp_path / "patched" / file).read_bytes() == (tmp_path / "stock" / file).read_bytes()


def test_a_model_does_not_keep_its_pipeline_alive():
    pipe = wan_pipeline()
    pipe.enable_xpu_sdp(tolerance=0.05)
    model, vae = pipe.transformer, weakref.ref(pipe.vae)
    del pipe
    gc.collect()
    assert vae() is None
    assert is_enabled(model)
