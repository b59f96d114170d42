import json
import shutil

import pytest
import torch

from lightx2v_xpu import families
from lightx2v_xpu.errors import UserError
from lightx2v_xpu.generation import Lora, Settings, load_pipeline, psnr
from lightx2v_xpu.loading import models
from lightx2v_xpu.loading.files import Files
from lightx2v_xpu.placement import planning
from tests import tiny
from tests.loading import saved

LAYER = "blocks.1.attn1.to_v"


def output(model):
    generator = torch.Generator().manual_seed(0)
    latents, text = (torch.randn(shape, generator=generator).bfloat16() for shape in [(1, 4, 3, 4, 8), (1, 5, 16)])
    with torch.no_grad():
        return model(latents, torch.tensor([500]), text).sample.float()


def error(model, expected):
    return float((output(model) - output(expected)).norm() / output(expected).norm())


def load(model, dtype=torch.bfloat16, int8=False, **given):
    files = Files.find(**given)
    return models.load(models.outline(str(model), files), files, dtype, int8)


@pytest.mark.parametrize(
    ("family", "dtype"),
    [(family, torch.bfloat16) for family in ("wan_image", "hunyuan", "ltx", "ltx2", "cogvideox", "mochi")]
    + [("wan", torch.float16)],
)
def test_folders_and_single_files_give_what_diffusers_loads(tmp_path, family, dtype):
    folder, built = tiny.folder(family), tiny.build(family)
    dtypes = {"default": dtype, "vae": torch.float32 if "wan" in family else dtype}
    stock = type(built).from_pretrained(folder, dtype=dtypes)
    names = [name for name in ("transformer", "text_encoder", "vae", "image_encoder") if name in stock.components]
    given = {name: next((folder / name).glob("*.safetensors")) for name in names}
    bare = shutil.copytree(folder, tmp_path / "model")
    for name, file in given.items():
        (bare / name / file.name).unlink()
    for pipe in (load(folder, dtype), load(bare, dtype, **given)):
        assert list(map(type, pipe.components.values())) == list(map(type, stock.components.values()))
        for name, part in families.modules(pipe).items():
            torch.testing.assert_close(part.state_dict(), getattr(stock, name).state_dict(), atol=0, rtol=0)
            assert not part.training


def test_a_single_file_replaces_the_transformer(tmp_path):
    torch.manual_seed(1)
    weights, other = tiny.wan_transformer().state_dict(), tiny.load().transformer
    other.load_state_dict(weights)
    pipe = tiny.load(transformer=saved.write(tmp_path / "other.SAFETENSORS", weights), plan="block-offload")
    assert error(pipe.transformer, other) == 0 < error(tiny.load().transformer, other)


@pytest.mark.parametrize("source", ["folder", "shards", "pickle", "file"])
def test_int8_halves_the_blocks(tmp_path, source):
    folder, given = shutil.copytree(tiny.folder(), tmp_path / "model"), {}
    if source == "file":
        given["transformer"] = next((folder / "transformer").glob("*.safetensors"))
    elif source != "folder":
        shutil.rmtree(folder / "transformer")
        options = {"max_shard_size": "50KB"} if source == "shards" else {"safe_serialization": False}
        tiny.build("wan").transformer.save_pretrained(folder / "transformer", **options)
    full, small = tiny.load(), load_pipeline(folder, "cpu", int8=True, plan="block-offload", **given)
    assert 0 < error(small.transformer, full.transformer) < 0.03
    assert planning.size(small.transformer.blocks) < 0.65 * planning.size(full.transformer.blocks)
    assert planning.size(small.transformer.condition_embedder) == planning.size(full.transformer.condition_embedder)
    assert psnr(tiny.run(small).frames, tiny.run(full).frames) > 35


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (
            lambda weights: weights | {f"{LAYER}.weight": torch.ones(3, 3)},
            rf"{LAYER}.weight is \[3, 3\], not \[64, 64\]",
        ),
        (lambda weights: {name: each for name, each in weights.items() if LAYER not in name}, f"incomplete.*{LAYER}"),
        (lambda weights: tiny.wan_transformer(num_layers=4).state_dict(), "no place for blocks.3"),
        (lambda weights: tiny.build("hunyuan").transformer.state_dict(), "HunyuanVideo.*not fit this model's"),
        (lambda weights: tiny.build("wan").vae.state_dict(), "seems to be a VAE.*Pass it as --vae"),
        (lambda weights: {f"{LAYER}.lora_A.weight": torch.ones(1, 1)}, "seems to be a LoRA.*Pass it as --lora"),
        (lambda weights: {"line\nbreak": torch.ones(1)}, r"unknown kind.*line\\nbreak"),
    ],
    ids=["another size", "incomplete", "deeper", "another family", "a VAE", "a LoRA", "unknown"],
)
def test_a_file_for_something_else_is_refused_from_its_header(tmp_path, change, message):
    file = saved.write(tmp_path / "bad.safetensors", change(tiny.wan_transformer().state_dict()))
    with pytest.raises(UserError, match=f"bad.safetensors.*{message}"):
        models.outline(str(tiny.folder()), Files.find(file))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"settings": [Settings("a"), Settings("a", frames=10)]}, "Nearest valid: 9 and 13"),
        ({"loras": [Lora("/absent/a.safetensors")]}, "no file"),
        ({"loras": ["a.safetensors"]}, "must hold Lora objects"),
        ({"loras": [Lora("a.ckpt")]}, "must be a .safetensors"),
        ({"loras": [Lora("a.safetensors", 1, "transformer_2")]}, "does not have"),
        ({"loras": [Lora("a.safetensors", float("nan"))]}, "must be a number"),
        ({"transformer": ["a.gguf", "b.gguf"]}, "1 transformer"),
        ({}, "Cannot load"),
    ],
)
def test_mistakes_are_found_before_any_weights_are_read(tmp_path, options, message):
    folder = shutil.copytree(tiny.folder(), tmp_path / "model", ignore=shutil.ignore_patterns("*.safetensors"))
    with pytest.raises(UserError, match=message):
        load_pipeline(folder, "cpu", **options)


def test_what_is_not_a_video_pipeline(tmp_path):
    def refused(model, message):
        with pytest.raises(UserError, match=message):
            load_pipeline(model, "cpu")

    refused(tmp_path / "absent", "no folder")
    refused(tmp_path, "no model_index.json")
    (index := tmp_path / "model_index.json").write_text("{")
    refused(tmp_path, "Cannot load")
    refused(index, "--transformer")
    index.write_text(json.dumps({"_class_name": "DDPMPipeline"}))
    refused(tmp_path, "does not make video")


@pytest.fixture
def defaults_file(tmp_path):
    return shutil.copytree(tiny.folder(), tmp_path / "model") / "generation_defaults.json"


def test_defaults_as_windows_saves_them(defaults_file):
    stated = {"format": 1, "num_inference_steps": 1, "fps": 12.5, "max_sequence_length": 8, **tiny.SIZE}
    defaults_file.write_text(json.dumps(stated, indent=2), encoding="utf-8-sig", newline="\r\n")
    made = tiny.run(load_pipeline(defaults_file.parent, "cpu")).metadata
    assert (made["steps"], made["fps"]) == (1, 12.5)


def test_defaults_survive_save_pretrained(tmp_path):
    load_pipeline(tiny.folder(), "cpu").save_pretrained(tmp_path)
    made = tiny.run(load_pipeline(tmp_path, "cpu")).metadata
    assert (made["steps"], made["height"]) == (2, tiny.SIZE["height"])


@pytest.mark.parametrize(
    ("stated", "message"),
    [
        ({"format": 2}, "format"),
        ({"steps": 4}, "cannot set steps.*num_inference_steps"),
        ({"output_type": "pil"}, "cannot set output_type"),
        ({"height": "64"}, "Height must be an integer"),
        ({"guidance_scale": None}, "Guidance must be a number"),
        ({"num_inference_steps": 0}, "Steps must be"),
    ],
)
def test_defaults_with_a_mistake_are_refused(defaults_file, stated, message):
    defaults_file.write_text(json.dumps({"format": 1} | stated))
    with pytest.raises(UserError, match=f"{defaults_file.name}.*{message}"):
        load_pipeline(defaults_file.parent, "cpu")


def test_a_language_model_with_its_head_serves_as_the_encoder(tmp_path):
    """As ComfyUI keeps HunyuanVideo's."""
    encoder = tiny.build("hunyuan").text_encoder
    tensors = saved.prefixed("model.", encoder.state_dict()) | {"lm_head.weight": torch.ones(8, 16)}
    pipe = load(tiny.folder("hunyuan"), torch.float32, text_encoder=saved.write(tmp_path / "a.safetensors", tensors))
    torch.testing.assert_close(pipe.text_encoder.state_dict(), encoder.state_dict())
