"""A whole set of single files, with no model named."""

import diffusers
import numpy as np
import pytest
import sentencepiece
import torch
import transformers
from PIL import Image
from safetensors.torch import load_file

from lightx2v_xpu import assets, families
from lightx2v_xpu.errors import UserError
from lightx2v_xpu.generation import Settings, generate, psnr
from lightx2v_xpu.loading import checkpoint, models, names, wan
from lightx2v_xpu.loading.files import Files
from lightx2v_xpu.placement.place import place
from tests import tiny
from tests.loading import saved

SIZE = {"height": 32, "width": 32, "frames": 5, "steps": 4, "guidance": 1}


def load(model=None, **given):
    files = Files.find(**given)
    return models.load(models.outline(model, files), files, torch.float32)


def video(pipe, **settings):
    placed = place(pipe, "cpu", dtype=torch.float32)
    return generate(placed, Settings("a red ball", **SIZE | settings), lambda *_: None).frames


def stock(pipeline_class, parts, like, shift=3.0, **options):
    scheduler = diffusers.UniPCMultistepScheduler(
        prediction_type="flow_prediction", use_flow_sigmas=True, flow_shift=shift
    )
    return pipeline_class(**parts, tokenizer=like.tokenizer, scheduler=scheduler, **options)


@pytest.mark.parametrize("form", [form for form in saved.FORMS if "GGUF" not in form])
def test_wan_2_2_in_each_form_makes_the_video_of_its_dequantised_weights(tmp_path, form):
    parts = saved.released_wan()
    pipe = load(**saved.save_set(tmp_path, parts, form))
    assert psnr(video(pipe), video(stock(diffusers.WanPipeline, parts, pipe, boundary_ratio=0.875))) > 70
    if form != "16-bit":
        assert pipe.text_encoder.encoder.block[1].layer[1].DenseReluDense.wo.stored().data.itemsize == 1


def gguf_encoder(folder, encoder):
    """Under the names that the gguf package gives."""
    import gguf

    tensors = saved.encoder_tensors(encoder)
    table = gguf.get_tensor_name_map(gguf.MODEL_ARCH.T5ENCODER, 2)
    theirs = {name: table.get_name(name, try_suffixes=[".weight"]) for name in tensors}
    renamed = {theirs[name]: each for name, each in tensors.items()}
    file, wide = saved.save_gguf(folder / "umt5.gguf", renamed, "Q8_0", vocabulary=saved.vocabulary())
    encoder.load_state_dict({name: wide[theirs[name]] for name in tensors}, strict=False)
    return file


def test_wan_2_2_in_gguf(tmp_path):
    parts = saved.released_wan()
    given = saved.save_set(tmp_path, parts, "GGUF Q8_0") | {
        "text_encoder": gguf_encoder(tmp_path, parts["text_encoder"])
    }
    pipe = load(**given)
    assert psnr(video(pipe), video(stock(diffusers.WanPipeline, parts, pipe, boundary_ratio=0.875))) > 55


def test_the_tokenizer_in_a_file_splits_text_as_sentencepiece_does(tmp_path):
    oracle = sentencepiece.SentencePieceProcessor(model_proto=saved.vocabulary())
    inside = saved.write(tmp_path / "a.safetensors", {"spiece_model": saved.as_bytes(saved.vocabulary())})
    for file in (inside, gguf_encoder(tmp_path, saved.released_wan()["text_encoder"])):
        tokenizer = checkpoint.read(file).tokenizer()
        for text in ["a red cat", "", "  a  blue\tdog, ", "一只猫 \N{CAT}", "ﬁne ｃａｔ café"]:  # noqa: RUF001
            ids = [*oracle.encode(text), oracle.eos_id()]
            assert tokenizer(text, padding="max_length", max_length=40).input_ids == ids + [0] * (40 - len(ids))


def test_the_5b_model_and_its_vae(tmp_path):
    parts = saved.released_wan(latents=48, experts=1, vae=wan.VAE_2_2)
    pipe = load(**saved.save_set(tmp_path, parts))
    reference = stock(diffusers.WanPipeline, parts, pipe, shift=5.0, expand_timesteps=True)
    assert families.defaults(pipe)["fps"] == 24
    assert np.array_equal(video(pipe), video(reference))


@pytest.mark.parametrize("experts", [1, 2], ids=["Wan 2.1", "Wan 2.2"])
def test_image_to_video(tmp_path, experts):
    clip = {"image_dim": 32, "added_kv_proj_dim": 128} if experts == 1 else {}
    parts = saved.released_wan(experts=experts, in_channels=36, **clip)
    given, options = saved.save_set(tmp_path, parts), {"boundary_ratio": 0.9}
    if clip:
        sizes = {"hidden_size": 32, "intermediate_size": 8, "num_hidden_layers": 2, "image_size": 16, "patch_size": 8}
        config = transformers.CLIPVisionConfig(**sizes, num_attention_heads=16, hidden_act="gelu")
        whole = transformers.CLIPVisionModelWithProjection(config).eval()
        tensors = whole.state_dict() | {"vision_model.embeddings.position_ids": torch.arange(5)[None]}
        given["image_encoder"] = saved.write(tmp_path / "clip.safetensors", tensors)
        processor = transformers.CLIPImageProcessorPil(size={"height": 16, "width": 16}, do_center_crop=False)
        options = {"image_encoder": whole, "image_processor": processor}
    pipe, image = load(**given), Image.radial_gradient("L").convert("RGB")
    reference = stock(diffusers.WanImageToVideoPipeline, parts, pipe, **options)
    assert pipe.config.boundary_ratio == reference.config.boundary_ratio
    assert np.array_equal(video(pipe, image=image), video(reference, image=image))


def test_first_and_last_frame_positions(tmp_path):
    parts = saved.released_wan(experts=1, in_channels=36, image_dim=32, added_kv_proj_dim=128, pos_embed_seq_len=10)
    sketch = models.outline(None, Files.find(**saved.save_set(tmp_path, parts)))
    assert (sketch.transformer.config.pos_embed_seq_len, sketch.scheduler.config.flow_shift) == (10, 16)


@pytest.fixture
def given(tmp_path):
    return saved.save_set(tmp_path, saved.released_wan(experts=1), "fp8 older")


def test_one_file_with_every_component(tmp_path, given):
    text = load_file(given["text_encoder"])
    text["encoder.embed_tokens.weight"] = text["shared.weight"]
    text["encoder.embed_tokens.scale_weight"] = text["shared.scale_weight"]
    tensors = {
        "text_encoders.spiece_model": text.pop("spiece_model"),
        "text_encoders.umt5xxl.logit_scale": torch.ones(()),
    }
    tensors |= saved.prefixed("text_encoders.umt5xxl.transformer.", text) | saved.prefixed(
        "vae.", load_file(given["vae"])
    )
    tensors |= saved.prefixed("model.diffusion_model.", load_file(given["transformer"][0]))
    file = saved.write(tmp_path / "all.safetensors", tensors)
    assert np.array_equal(video(load(transformer=file)), video(load(**given)))


def test_a_set_with_a_file_too_few_names_it_when_offline(given):
    with pytest.raises(UserError, match=r"vae of Wan-AI.*Give --vae"):
        load(**given | {"vae": None})


def test_the_bundled_model_in_single_files(tmp_path):
    folder = load(str(assets.MODEL))
    tensors = {
        "transformer": saved.renamed(folder.transformer.state_dict(), saved.WAN),
        "text_encoder": saved.renamed(saved.encoder_tensors(folder.text_encoder), saved.WAN_T5),
        "vae": saved.vae_tensors(folder.vae),
    }
    pipe = load(**{name: saved.write(tmp_path / f"{name}.safetensors", each) for name, each in tensors.items()})
    assert families.is_bundled(pipe)
    assert np.array_equal(video(pipe), video(folder))


def test_vae_names_agree_with_diffusers():
    vae = wan.weightless(diffusers.AutoencoderKLWan, {})
    theirs = diffusers.loaders.single_file_utils.convert_wan_vae_to_diffusers(
        {key: key for key in saved.vae_tensors(vae)}
    )
    assert theirs.keys() == vae.state_dict().keys()
    assert {names.wan_vae(original): original for original in theirs.values()} == theirs


def test_a_vae_alone(given):
    wanted = load(**given).vae.state_dict()
    torch.testing.assert_close(models.load_vae(None, given["vae"], torch.bfloat16).state_dict(), wanted)
    found = models.load_vae(str(tiny.folder()), None, torch.bfloat16)
    torch.testing.assert_close(found.state_dict(), tiny.build("wan").vae.state_dict())


def test_a_released_model_that_has_lost_its_last_block(tmp_path, monkeypatch, given):
    monkeypatch.setitem(wan.DEPTHS["transformer"], 128, 3)
    with pytest.raises(UserError, match=r"incomplete.*blocks.2"):
        load(**given)


def test_sets_that_do_not_go_together(tmp_path, given):
    def refused(message, **changes):
        with pytest.raises(UserError, match=message):
            models.outline(None, Files.find(**given | changes))

    def file(name, tensors):
        return saved.write(tmp_path / f"{name}.safetensors", tensors)

    own = load_file(given["transformer"][0])
    high, low = file("wan2.2_high_noise", own), file("Wan2_2-LOW_fp8", own)
    refused("--model.*--transformer", transformer=())
    refused("high-noise expert first", transformer=[low, high])
    refused("one of Wan 2.2's two experts", transformer=high)
    refused("one transformer or two", transformer=[high, low, low])
    refused("takes no image encoder", image_encoder=given["vae"])
    refused("seems to be a VAE, not a file for --transformer. Pass it as --vae", transformer=given["vae"])
    refused("seems to be a Wan transformer, not a file for --text-encoder", text_encoder=high)
    refused("seems to be a T5 or umt5 text encoder, not a file for --vae", vae=given["text_encoder"])
    refused("VACE.*--model", transformer=file("vace", own | {"vace_patch_embedding.bias": torch.ones(128)}))
    refused("LTX.*--model", transformer=file("ltx", {"patchify_proj.weight": torch.ones(2, 2)}))
    refused("narrow.*--model", transformer=file("narrow", tiny.wan_transformer().state_dict()))
    other = saved.released_wan(latents=48, experts=1, vae=wan.VAE_2_2)
    refused("48 latent channels; the transformer takes 16", vae=file("vae22", saved.vae_tensors(other["vae"])))
    refused("5b.*not fit this model's", transformer=[high, file("5b", other["transformer"].state_dict())])
    refused("16 channels; the transformer takes 64", text_encoder=file("t5", tiny.t5()["text_encoder"].state_dict()))
