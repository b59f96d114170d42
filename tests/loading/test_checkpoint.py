import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from lightx2v_xpu.errors import UserError
from lightx2v_xpu.loading import checkpoint
from tests.loading import saved


@pytest.mark.parametrize("form", ["LightX2V fp8", "GGUF Q8_0"])
@settings(max_examples=25, deadline=None, derandomize=True)
@given(share=st.floats(0, 0.99))
def test_a_file_that_is_cut_off_anywhere(tmp_path_factory, form, share):
    file, _ = saved.save(tmp_path_factory.mktemp("cut") / "model", {"a.weight": torch.ones(16, 64)}, form)
    data = file.read_bytes()
    file.write_bytes(data[: int(len(data) * share)])
    with pytest.raises(UserError, match=f"{file.name} is cut off"):
        checkpoint.read(file)


@pytest.mark.parametrize(
    ("write", "message"),
    [
        (lambda path: torch.save({"a": torch.ones(1)}, path), "pickled"),
        (lambda path: torch.save({"a": torch.ones(1)}, path, _use_new_zipfile_serialization=False), "pickled"),
        (lambda path: path.write_text("version https://git-lfs.github.com/spec/v1\n"), "git lfs pull"),
        (lambda path: path.write_text("<!doctype html><title>Sign in</title>"), "web page"),
        (lambda path: path.write_text("Entry not found"), "neither a safetensors nor a GGUF file"),
    ],
)
def test_a_file_that_only_has_the_name(tmp_path, write, message):
    write(path := tmp_path / "model.safetensors")
    with pytest.raises(UserError, match=f"model.safetensors.*{message}"):
        checkpoint.read(path)
