import json

import diffusers
import gguf
import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors.torch import load_file

from lightx2v_xpu import assets
from lightx2v_xpu.errors import UserError
from lightx2v_xpu.generation import Settings, generate, load_pipeline, psnr
from lightx2v_xpu.linear import Stored
from lightx2v_xpu.loading import checkpoint, forms, rows
from lightx2v_xpu.placement import planning
from tests import tiny
from tests.loading import saved
from tests.loading.saved import FP8, as_bytes

LAYER = "blocks.1.self_attn.v"


def video(pipe):
    wanted = Settings("a red ball moving left over the sea", height=32, width=32, frames=5, steps=2, guidance=1)
    return generate(pipe, wanted, lambda *_: None).frames


@pytest.fixture(scope="module")
def bundled():
    pipe = load_pipeline(assets.MODEL, "cpu", dtype=torch.float32)
    return pipe, {name: tensor.clone() for name, tensor in pipe.transformer.state_dict().items()}


@pytest.mark.parametrize(("number", "form"), list(enumerate(saved.FORMS)))
def test_each_form_makes_the_video_of_its_dequantised_weights(tmp_path, bundled, number, form):
    reference, weights = bundled
    prefix = ("", "model.diffusion_model.", "diffusion_model.")[number % 3]
    file, wide = saved.save(tmp_path / "model", saved.renamed(weights, saved.WAN), form, prefix)
    reference.transformer.load_state_dict({name: wide[saved.respell(name, saved.WAN)] for name in weights})
    pipe = load_pipeline(assets.MODEL, "cpu", transformer=file, dtype=torch.float32)
    # diffusers decodes GGUF's blocks in fp16.
    assert psnr(video(pipe), video(reference)) > (55 if "GGUF" in form else 70)
    if form != "16-bit":
        assert planning.size(pipe.transformer.blocks) < 0.29 * planning.size(reference.transformer.blocks)


@pytest.mark.parametrize("form", ["fp8 older", "GGUF Q8_0"])
def test_stored_weights_stay_mapped_from_their_file(tmp_path, bundled, form):
    file, _ = saved.save(tmp_path / "model", saved.renamed(bundled[1], saved.WAN), form)
    layer = load_pipeline(assets.MODEL, "cpu", transformer=file).transformer.blocks[3].ffn.net[2]
    assert planning.is_mapped(layer.stored().data)


@pytest.mark.parametrize("form", ["fp8 older", "int8 rotated", "GGUF Q8_0"])
def test_layers_that_diffusers_splits_or_reorders_keep_their_scales(tmp_path, form):
    """HunyuanVideo's files fuse Q, K and V, and have shift before scale."""
    torch.manual_seed(0)
    original = tiny.build("hunyuan").transformer.state_dict()
    for name in [name for name in original if name.startswith("transformer_blocks") and "to_q" in name]:
        fused = torch.cat([original.pop(name.replace("to_q", each)) for each in ("to_q", "to_k", "to_v")])
        original[name.replace("transformer_blocks.0.attn.to_q", "double_blocks.0.img_attn_qkv")] = fused
    original = saved.renamed(original, {"^norm_out.linear": "final_layer.adaLN_modulation.1"})
    file, wide = saved.save(tmp_path / "model", original, form)
    model = tiny.load("hunyuan", transformer=file, dtype=torch.float32).transformer
    stock = diffusers.loaders.single_file_utils.convert_hunyuan_video_transformer_to_diffusers(wide)
    keys = model.transformer_blocks[0].attn.to_k
    assert keys.stored().data.itemsize == 1
    for name, got in [("transformer_blocks.0.attn.to_k", forms.widen(keys.stored(), torch.float32)),
                      ("norm_out.linear", model.norm_out.linear.weight)]:  # fmt: skip
        torch.testing.assert_close(got, stock[f"{name}.weight"], atol=1e-4, rtol=0)


@settings(max_examples=30, deadline=None, derandomize=True)
@given(st.permutations(range(6)), st.integers(1, 6), st.integers(0, 5000), st.booleans())
def test_marks_say_which_rows_came_through(order, count, number, scale_by_row):
    data = torch.arange(24.0).view(6, 4).to(FP8)
    stored = Stored(data, torch.arange(1.0, 7.0) if scale_by_row else torch.tensor([3.0]))
    found, which = rows.origin(rows.marks(number, 6, 4)[order[:count]])
    assert found == number
    wanted = forms.widen(stored, torch.float32)[order[:count]]
    assert torch.equal(forms.widen(forms.select(stored, which), torch.float32), wanted)


def test_a_large_tensor_is_widened_in_slices(monkeypatch):
    monkeypatch.setattr(forms, "SLICE", 8)
    data, scale = torch.arange(20, dtype=torch.int8).view(5, 4), torch.arange(5.0)
    assert torch.equal(forms.widen(Stored(data, scale), torch.float32), data * scale[:, None])


def test_gguf_in_bf16_and_with_quantised_vectors(tmp_path):
    values, writer = np.arange(64, dtype=np.float32) - 127, gguf.GGUFWriter(tmp_path / "a.gguf", "wan")
    for name in ("BF16", "Q8_0"):
        kind = gguf.GGMLQuantizationType[name]
        writer.add_tensor(name, gguf.quantize(values, kind), raw_dtype=kind)
    writer.write_header_to_file(), writer.write_kv_data_to_file(), writer.write_tensors_to_file(), writer.close()
    for stored in checkpoint.read(tmp_path / "a.gguf").weights.values():
        assert np.allclose(stored.data.float(), values, atol=0.5)


def marker(**options):
    return {f"{LAYER}.comfy_quant": as_bytes(json.dumps(options).encode())}


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (marker(format="nvfp4"), "unknown form.*nvfp4"),
        (marker(format="int8_tensorwise", convrot=True, convrot_groupsize=32), "unknown form.*groups of 32"),
        ({f"{LAYER}.weight_scale": torch.ones(2, 2)}, r"unknown form.*\[2, 2\] scales"),
        ({f"{LAYER}.weight": torch.ones(64, 32, dtype=torch.uint8)}, "unknown form.*uint8"),
        ({f"{LAYER}.pre_quant_scale": torch.ones(64)}, "unknown form.*pre_quant_scale"),
        ({f"{LAYER}.weight_scale": torch.tensor(torch.nan)}, "damaged"),
        ({f"{LAYER}.weight_scale": None}, "incomplete.*blocks.1.attn1.to_v.weight_scale"),
        ({f"{LAYER}.weight_scale": None, f"{LAYER}.weight": torch.ones(64, 64, dtype=torch.int8)}, "lacks the scale"),
        ({"head.head.weight_scale": None}, "incomplete.*proj_out.weight_scale"),
        ({f"{LAYER}.weight_zero": torch.ones(64)}, "no place for.*weight_zero"),
    ],
)
def test_a_form_that_would_give_noise_is_refused(tmp_path, change, message):
    file, _ = saved.save(
        tmp_path / "good", saved.renamed(tiny.wan_transformer().state_dict(), saved.WAN), "LightX2V fp8"
    )
    tensors = {name: tensor for name, tensor in (load_file(file) | change).items() if tensor is not None}
    with pytest.raises(UserError, match=f"bad.safetensors.*{message}"):
        tiny.load(transformer=saved.write(tmp_path / "bad.safetensors", tensors))


def test_a_scaled_file_that_has_lost_every_scale(tmp_path):
    tensors = {"scaled_fp8": torch.zeros(2, dtype=FP8), f"{LAYER}.weight": torch.ones(64, 64, dtype=FP8)}
    with pytest.raises(UserError, match="has no scales"):
        checkpoint.read(saved.write(tmp_path / "bad.safetensors", tensors))
