import copy
import itertools

import pytest
import torch
from accelerate import cpu_offload, cpu_offload_with_hook
from diffusers import AutoencoderKLWan
from diffusers.hooks import apply_group_offloading

from lightx2v_xpu import assets, choice
from lightx2v_xpu.choice import chooser, contest
from lightx2v_xpu.decoder import convolution, forms
from lightx2v_xpu.decoder.forms import Form
from lightx2v_xpu.integration import decoder
from lightx2v_xpu.presets import Options
from tests import tiny
from tests.decoder.vaes import psnr, wan_vae

CPU = torch.device("cpu")
WINOGRAD, HALF = Form(torch.float32, winograd=True), Form(torch.float16)


@pytest.fixture(autouse=True)
def fresh(monkeypatch, tmp_path):
    """No earlier choice counts, the trial is small, and the first form that is right wins it."""
    monkeypatch.setenv("LIGHTX2V_XPU_CACHE", str(tmp_path))
    monkeypatch.setattr(chooser, "_choices", {})
    monkeypatch.setattr(chooser, "_choosers", {})
    monkeypatch.setattr(contest, "times", lambda rivals, _: dict(zip(rivals, itertools.count(1))))
    monkeypatch.setattr(decoder.trial, "CPU_SIDE", 1)
    with torch.no_grad():
        yield


@pytest.fixture
def serve(monkeypatch):
    """Switch the decoder on, with `form` as the only one and no trial."""

    def serve(target, form=WINOGRAD):
        for operation in (forms.ANY, forms.WAN):
            monkeypatch.setitem(vars(operation), "kernels", lambda _: {"ours": form})
        monkeypatch.setattr(choice, "choose", lambda *_: choice.Choice("ours"))
        decoder.enable(target, Options())

    return serve


def served(vae):
    return decoder.describe(vae).details["decodes"]


def latents(batch=1, frames=3, height=2, width=3):
    return torch.randn(batch, 4, frames, height, width)


def test_the_trained_decoder_is_chosen_checked_and_taken_off_without_a_trace():
    vae, z = AutoencoderKLWan.from_pretrained(assets.MODEL / "vae"), torch.randn(1, 12, 3, 4, 6)
    stock, weights, attributes = vae.decode(z).sample, copy.deepcopy(vae.state_dict()), set(vars(vae))
    stream = torch.get_rng_state()
    decoder.enable(vae, Options())
    frames = vae.decode(z).sample
    assert decoder.describe(vae).active
    assert psnr(frames, stock) > 45
    assert (frames.dtype, frames.is_contiguous()) == (stock.dtype, True)
    assert torch.equal(torch.get_rng_state(), stream)
    decoder.disable(vae)
    assert torch.equal(vae.decode(z).sample, stock)
    assert all(torch.equal(weight, weights[name]) for name, weight in vae.state_dict().items())
    assert (set(vars(vae)), decoder.describe(vae)) == (attributes, None)


def test_a_wrong_form_stays_off_and_the_report_says_why(monkeypatch):
    vae, z, window = wan_vae(), latents(), convolution.window
    stock = vae.decode(z).sample
    monkeypatch.setattr(convolution, "window", lambda x, gamma, past: window(x, gamma, past.clone()))
    decoder.enable(vae, Options())
    assert torch.equal(vae.decode(z).sample, stock)
    assert "wrong values" in decoder.describe(vae).summary
    assert decoder.footprint(vae, 9, 16, 24) is None


def test_the_next_process_reads_the_choice_from_disk(monkeypatch):
    first, second = wan_vae(), wan_vae()
    second.register_to_config(_use_default_values=first.config["_use_default_values"][::-1])
    for vae in (first, second):
        decoder.enable(vae, Options())
        vae.decode(latents(frames=1))
        chooser._choices.clear()
        monkeypatch.setattr(decoder.trial, "race", None)
    assert decoder.describe(second).active


def test_a_slower_form_stays_off(monkeypatch):
    monkeypatch.setattr(contest, "times", lambda rivals, _: {name: 2 - (name == choice.TORCH) for name in rivals})
    vae = wan_vae()
    decoder.enable(vae, Options())
    vae.decode(latents())
    assert not decoder.describe(vae).active
    assert chooser.SLOWER in decoder.describe(vae).summary


@pytest.mark.parametrize("version", ["2.1", "2.2"])
@pytest.mark.parametrize("feature", ["batch", "slicing", "tiling", "still"])
def test_the_vaes_own_features(serve, version, feature):
    vae, z = wan_vae(version), latents(frames=1) if feature == "still" else latents(2, height=3, width=4)
    if feature == "slicing":
        vae.enable_slicing()
    if feature == "tiling":
        vae.enable_tiling(*(count * vae.spatial_compression_ratio for count in (3, 3, 2, 2)))
    stock = vae.decode(z).sample
    serve(vae)
    (frames,) = vae.decode(z=z, return_dict=False)
    assert psnr(frames, stock) > 110
    assert served(vae) == {"ours": 1}


OFFLOADS = {
    "model": lambda vae, _: cpu_offload_with_hook(vae, CPU),
    "sequential": lambda vae, _: cpu_offload(vae, CPU),
    "blocks on disk": lambda vae, folder: vae.enable_group_offload(
        CPU, CPU, "block_level", 1, offload_to_disk_path=folder
    ),
    "leaves on disk": lambda vae, folder: apply_group_offloading(
        vae, CPU, CPU, "leaf_level", offload_to_disk_path=folder
    ),
}


@pytest.mark.parametrize("offload", OFFLOADS)
def test_offloading(serve, tmp_path, offload):
    vae, z = wan_vae(), latents()
    stock = vae.decode(z).sample
    serve(vae)
    OFFLOADS[offload](vae, str(tmp_path))
    assert min(psnr(vae.decode(z).sample, stock) for _ in range(2)) > 110
    assert served(vae) == {"ours": 2}


def test_an_overflow_is_redone_in_fp32_for_that_video_alone(serve):
    vae, z = wan_vae(), latents(frames=2)
    stock = vae.decode(1e6 * z).sample
    serve(vae, HALF)
    assert psnr(vae.decode(1e6 * z).sample, stock) > 100
    vae.decode(z)
    assert served(vae) == {decoder.REDONE: 1, "ours": 1}


@pytest.mark.parametrize("scale", [1e6, torch.nan])
def test_a_first_video_that_overflows_is_not_held_against_the_next_process(monkeypatch, scale):
    monkeypatch.setitem(vars(forms.WAN), "kernels", lambda _: {"ours": HALF})
    vae, z = wan_vae(), latents(frames=1)
    stock = vae.decode(scale * z).sample
    decoder.enable(vae, Options())
    torch.testing.assert_close(vae.decode(scale * z).sample, stock, equal_nan=True)
    assert [each.remembered() for each in chooser._choosers.values()] == [{}]


def test_encoding_gradients_and_a_float32_pipeline_stay_stock(serve):
    pipe, z, video = tiny.build("wan"), latents(), torch.randn(1, 3, 5, 16, 16)
    encoded, stock = pipe.vae.encode(video).latent_dist.mean, pipe.vae.decode(z).sample
    serve(pipe, HALF)
    assert torch.equal(pipe.vae.decode(z).sample, stock)
    assert "float32" in decoder.describe(pipe).summary
    pipe.transformer.to(torch.bfloat16)
    serve(pipe, HALF)
    assert torch.equal(pipe.vae.encode(video).latent_dist.mean, encoded)
    with torch.enable_grad():
        assert pipe.vae.decode(z).sample.requires_grad
    assert not torch.equal(pipe.vae.decode(z).sample, stock)


def test_a_hook_on_the_decoder_sees_each_chunk_and_may_cancel(serve):
    vae, z, chunks = wan_vae(), latents(), []
    stock = vae.decode(z).sample
    serve(vae)

    def cancel(*_):
        chunks.append(None)
        if len(chunks) == 2:
            raise KeyboardInterrupt

    vae.decoder.register_forward_pre_hook(cancel)
    with pytest.raises(KeyboardInterrupt):
        vae.decode(z)
    assert not any(vae._feat_map)
    assert psnr(vae.decode(z).sample, stock) > 110
    assert len(chunks) == 2 + 3


def test_changed_weights_and_hooks_on_layers_count(serve):
    vae, z = wan_vae(), latents()
    plain = copy.deepcopy(vae)
    serve(vae)
    vae.decode(z)
    for change in (lambda conv: conv.weight.mul_(2), lambda conv: conv.register_forward_hook(lambda *x: -x[2])):
        change(vae.decoder.conv_out)
        change(plain.decoder.conv_out)
        assert psnr(vae.decode(z).sample, plain.decode(z).sample) > 110


@pytest.mark.parametrize("family", ["hunyuan", "cogvideox", "ltx"])
def test_other_families(monkeypatch, family):
    monkeypatch.setitem(vars(forms.ANY), "kernels", lambda _: {"fp16": HALF, "channels-last": forms.FP32})
    vae = tiny.build(family).vae
    inputs = torch.randn(1, vae.config.latent_channels, 2, 2, 2), *[torch.tensor([0.05])] * (family == "ltx")
    stock = vae.decode(*inputs).sample
    decoder.enable(vae, Options())
    frames = vae.decode(*inputs).sample
    assert served(vae) == {"fp16": 1}
    assert 55 < psnr(frames, stock) < 100
    assert frames.dtype == torch.float32


def test_a_vae_in_16_bits_keeps_them_unless_they_overflow():
    vae, z = tiny.build("cogvideox").vae.half(), latents(frames=1).half()
    vae.decoder.conv_in.conv.weight.mul_(30)
    exact = copy.deepcopy(vae).float()
    decoder.enable(vae, Options())
    assert psnr(vae.decode(z).sample, exact.decode(z.float()).sample) > 45
    z = z.sign() * 5e3
    torch.testing.assert_close(vae.decode(z).sample, exact.decode(z.float()).sample.half())
    assert served(vae) == {"channels-last": 1, decoder.REDONE: 1}


def test_480p_fits_an_8_gb_card_beside_the_small_transformer():
    with torch.device("meta"):
        vae = AutoencoderKLWan()
    assert decoder.footprint(vae, 81, 480, 832) is None
    decoder.enable(vae, Options())
    assert 3e9 < decoder.footprint(vae, 81, 480, 832) < 4.5e9
