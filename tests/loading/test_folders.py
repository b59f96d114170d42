import shutil

import pytest
import transformers
from safetensors.torch import load_file, save_file

from lightx2v_xpu.errors import UserError
from lightx2v_xpu.generation import load_pipeline
from lightx2v_xpu.loading import folders
from tests import tiny


def without(file, part):
    kept = {name: tensor.clone() for name, tensor in load_file(file).items() if part not in name}
    file.unlink()
    save_file(kept, file, {"format": "pt"})


@pytest.mark.parametrize(
    ("component", "part", "int8"),
    [
        ("text_encoder", "block.0.", False),
        ("text_encoder", "shared", False),
        ("image_encoder", "layers.1.", False),
        ("vae", "conv_out", False),
        ("transformer", "blocks.2.", False),
        ("transformer", "blocks.2.", True),
    ],
)
def test_incomplete_weights_are_refused_in_one_line(tmp_path, component, part, int8):
    folder = shutil.copytree(tiny.folder("wan_image"), tmp_path / "model")
    without(file := next((folder / component).glob("*.safetensors")), part)
    with pytest.raises(UserError, match=f"incomplete.*: it lacks .*{part}") as refusal:
        load_pipeline(folder, "cpu", int8=int8)
    assert str(file) in str(refusal.value)
    assert "\n" not in str(refusal.value)


@pytest.mark.parametrize("component", ["text_encoder", "transformer"])
def test_a_shard_that_lacks_what_the_index_promises(tmp_path, component):
    folder = shutil.copytree(tiny.folder(), tmp_path / "model")
    shutil.rmtree(folder / component)
    getattr(tiny.build("wan"), component).save_pretrained(folder / component, max_shard_size="4KB")
    for file in list((folder / component).glob("*.safetensors")):
        without(file, "norm")
    with pytest.raises(UserError, match=f"{component}.* incomplete: it lacks .*norm"):
        load_pipeline(folder, "cpu")


@pytest.mark.parametrize("component", ["text_encoder", "vae"])
def test_a_file_that_is_cut_off_or_of_another_size_is_named(tmp_path, component):
    folder = shutil.copytree(tiny.folder(), tmp_path / "model")
    file = next((folder / component).glob("*.safetensors"))
    wider = {name: tensor.repeat_interleave(2, 0) for name, tensor in load_file(file).items()}
    file.write_bytes(file.read_bytes()[:-8])
    with pytest.raises(UserError, match=f"{file.name} is cut off"):
        load_pipeline(folder, "cpu")
    save_file(wider, file, {"format": "pt"})
    with pytest.raises(UserError, match=f"{file.name} is for another model"):
        load_pipeline(folder, "cpu")


def test_a_missing_component_is_not_sought_on_the_hub(tmp_path, monkeypatch):
    shutil.copytree(tiny.folder(), tmp_path / "model", ignore=shutil.ignore_patterns("text_encoder"))
    monkeypatch.chdir(tmp_path)
    with pytest.raises(UserError, match="model is incomplete: it has no text_encoder"):
        load_pipeline("model", "cpu")


def test_a_tokenizer_with_no_vocabulary(tmp_path):
    with pytest.raises(UserError, match=r"incomplete: it has no spiece.model"):
        folders.load_other(tmp_path, transformers.T5Tokenizer)
