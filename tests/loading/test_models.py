import json
import shutil
import socket
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import gguf
import numpy as np
import pytest
import torch
from diffusers import WanPipeline
from peft import LoraConfig, get_peft_model_state_dict
from safetensors.torch import save_file
from torch._dynamo.testing import CompileCounterWithBackend

from lightx2v_xpu.errors import UserError
from lightx2v_xpu.generation import Lora, Settings, load_pipeline, psnr
from lightx2v_xpu.placement import planning
from tests import tiny

LAYER = "blocks.1.attn1.to_v"


def output(model):
    generator = torch.Generator().manual_seed(0)
    latents, text = (torch.randn(shape, generator=generator).bfloat16() for shape in [(1, 4, 3, 4, 8), (1, 5, 16)])
    with torch.no_grad():
        return model(latents, torch.tensor([500]), text).sample.float()


def error(model, expected):
    return float((output(model) - output(expected)).norm() / output(expected).norm())


@pytest.fixture(scope="module")
def stock():
    return tiny.load().transformer


@pytest.fixture
def lora(tmp_path):
    """A LoRA under the names that Wan's own code uses, as the distilled ones are. Also the update that it makes."""
    down, up = torch.randn(4, 64), torch.randn(64, 4)
    name = "diffusion_model.blocks.1.self_attn.v"
    save_file({f"{name}.lora_down.weight": down, f"{name}.lora_up.weight": up}, tmp_path / "lora.safetensors")
    return tmp_path / "lora.safetensors", up @ down


@pytest.fixture
def other(tmp_path):
    """Another transformer than the folder's, also saved as one safetensors file and as Q8_0 GGUF."""
    torch.manual_seed(1)
    weights = tiny.wan_transformer().state_dict()
    save_file(weights, tmp_path / "other.safetensors")
    writer, q8 = gguf.GGUFWriter(tmp_path / "other.gguf", "wan"), gguf.GGMLQuantizationType.Q8_0
    for name, tensor in weights.items():
        if tensor.ndim == 2 and name.startswith("blocks"):
            writer.add_tensor(name, gguf.quantize(tensor.numpy(), q8), raw_dtype=q8)
        else:
            writer.add_tensor(name, tensor.numpy())
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    model = tiny.load().transformer
    model.load_state_dict(weights)
    return model


def test_loras_add_up_by_their_weights(lora, stock):
    file, update = lora
    merged = tiny.load().transformer
    merged.get_submodule(LAYER).weight.data += 0.75 * update
    pipe = tiny.load(loras=[Lora(file, 0.5), Lora(file, 0.25)], plan="block-offload")
    assert error(pipe.transformer, merged) < 0.01 < error(stock, merged)
    assert [(each["source"], each["weight"]) for each in tiny.run(pipe).metadata["loras"]] == [
        ("lora.safetensors", 0.5),
        ("lora.safetensors", 0.25),
    ]


def test_a_lora_keeps_the_alpha_in_its_header(tmp_path, stock):
    trained = tiny.load().transformer
    trained.add_adapter(config := LoraConfig(r=4, lora_alpha=64, target_modules=["to_v"], init_lora_weights=False))
    layers = get_peft_model_state_dict(trained)
    WanPipeline.save_lora_weights(tmp_path, layers, transformer_lora_adapter_metadata=config.to_dict())
    loaded = tiny.load(loras=[Lora(next(tmp_path.glob("*.safetensors")))]).transformer
    assert error(loaded, trained) == 0 < error(stock, trained)


@pytest.mark.parametrize(("target", "changed"), [(None, [1, 1]), ("transformer", [1, 0]), ("transformer_2", [0, 1])])
def test_a_lora_reaches_the_experts_that_it_names(lora, target, changed):
    plain, pipe = tiny.load("wan_experts"), tiny.load("wan_experts", loras=[Lora(lora[0], 1.0, target)])
    assert [
        error(pipe.components[name], plain.components[name]) > 0 for name in ("transformer", "transformer_2")
    ] == changed


@pytest.mark.parametrize("name", ["unet.down.0", "transformer.no_such_layer", f"transformer.{LAYER}"])
def test_a_lora_for_another_model_is_refused(tmp_path, name):
    file = tmp_path / "foreign.safetensors"
    save_file({f"{name}.lora_A.weight": torch.ones(4, 7), f"{name}.lora_B.weight": torch.ones(7, 4)}, file)
    with pytest.raises(UserError, match="foreign"):
        tiny.load(loras=[Lora(file)])


@pytest.mark.parametrize(("file", "allowed"), [("other.safetensors", 0), ("other.gguf", 0.02)])
def test_a_single_file_replaces_the_transformer(other, stock, tmp_path, file, allowed):
    pipe = tiny.load(transformer=tmp_path / file, plan="block-offload")
    assert error(pipe.transformer, other) <= allowed < error(stock, other)
    assert tiny.run(pipe).metadata["transformer"] == [file]


@pytest.mark.parametrize("single_file", [False, True])
def test_int8_halves_the_blocks_and_takes_loras(other, lora, tmp_path, single_file):
    pytest.importorskip("torchao")
    options = {"loras": [Lora(lora[0])], "transformer": [tmp_path / "other.safetensors"] * single_file}
    full, small = tiny.load(**options), tiny.load(**options, int8=True, plan="block-offload")
    assert 0 < error(small.transformer, full.transformer) < 0.03
    assert planning.size(small.transformer.blocks) < 0.65 * planning.size(full.transformer.blocks)
    assert planning.size(small.transformer.condition_embedder) == planning.size(full.transformer.condition_embedder)
    assert psnr(tiny.run(small).frames, tiny.run(full).frames) > 35


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda weights: weights | {f"{LAYER}.scale_weight": torch.ones(1)}, "scaled fp8"),
        (lambda weights: weights | {f"{LAYER}.weight": torch.ones(3, 3)}, "Cannot load"),
        (lambda weights: {name: each for name, each in weights.items() if LAYER not in name}, "Cannot load"),
    ],
    ids=["scaled", "another size", "incomplete"],
)
def test_a_single_file_that_would_give_noise_is_refused(tmp_path, change, message):
    save_file(change(tiny.wan_transformer().state_dict()), tmp_path / "bad.safetensors")
    with pytest.raises(UserError, match=message):
        tiny.load(transformer=tmp_path / "bad.safetensors")


@pytest.mark.parametrize("plan", ["resident", "block-offload"])
def test_the_step_cache_skips_blocks_and_forgets_a_cancelled_run(plan):
    pipe, passes = tiny.load(step_cache=0.99, plan=plan), []
    pipe.transformer.blocks[2].ffn.register_forward_hook(lambda *_: passes.append(1))
    first = tiny.run(pipe, steps=6, guidance=1).frames
    assert 0 < len(passes) < 6
    stop = pipe.transformer.register_forward_hook(lambda *_: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        tiny.run(pipe, "a dog", steps=6, guidance=1)
    stop.remove()
    assert np.array_equal(tiny.run(pipe, steps=6, guidance=1).frames, first)


@pytest.mark.parametrize("family", ["wan", "cogvideox"])
def test_compile_reaches_the_blocks(monkeypatch, family):
    backend, real = CompileCounterWithBackend("aot_eager"), torch.compile
    torch.compiler.reset()
    monkeypatch.setattr(torch, "compile", lambda function: real(function, backend=backend))
    plain, pipe = tiny.load(family), tiny.load(family, compile=True)
    for each in (plain, pipe):
        each.enable_xpu_sdp(backend="torch")
    assert np.array_equal(tiny.run(pipe).frames, tiny.run(plain).frames)
    assert backend.frame_count


def test_shift():
    assert tiny.load(shift=8).scheduler.config.flow_shift == 8
    assert tiny.load("hunyuan", shift=9).scheduler.config.shift == 9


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
        ({"step_cache": 2}, "between 0 and 1"),
        ({"shift": -1}, "above 0"),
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


@pytest.fixture
def use_hub(monkeypatch, tmp_path):
    """Point the Hub's client at a port on loopback."""
    from huggingface_hub import constants
    from huggingface_hub.utils import _http

    def use(port):
        address = f"http://127.0.0.1:{port}"
        monkeypatch.setattr(constants, "ENDPOINT", address)
        monkeypatch.setattr(
            constants, "HUGGINGFACE_CO_URL_TEMPLATE", address + "/{repo_id}/resolve/{revision}/{filename}"
        )
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path))
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
        monkeypatch.delattr(_http, "time")  # No waiting for retries.

    return use


def test_an_unreachable_hub(use_hub):
    with socket.socket() as silent:
        silent.bind(("127.0.0.1", 0))
        use_hub(silent.getsockname()[1])
        with pytest.raises(UserError, match=r"cannot be downloaded from the Hub.*refused"):
            load_pipeline("owner/model", "cpu")


@pytest.mark.parametrize(("code", "message"), [("RepoNotFound", "no public model"), ("GatedRepo", "hf auth login")])
def test_a_hub_that_refuses(use_hub, code, message):
    class Hub(BaseHTTPRequestHandler):
        def do_HEAD(self):
            self.send_response(401)
            self.send_header("X-Error-Code", code)
            self.end_headers()

    with HTTPServer(("127.0.0.1", 0), Hub) as hub:
        threading.Thread(target=hub.serve_forever, args=(0.01,), daemon=True).start()
        use_hub(hub.server_port)
        try:
            with pytest.raises(UserError, match=message):
                load_pipeline("owner/model", "cpu")
        finally:
            hub.shutdown()
