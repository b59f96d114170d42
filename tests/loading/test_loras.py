import copy

import diffusers
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch._dynamo.testing import CompileCounterWithBackend

from lightx2v_xpu.errors import UserError
from lightx2v_xpu.linear import Linear, dequantise
from lightx2v_xpu.loading.loras import Lora, add_loras, find_loras, lora_weights, set_lora_weights
from lightx2v_xpu.loading.models import outline
from tests import tiny
from tests.loading import saved
from tests.loading.saved import WAN, respell

OWN = "diffusion_model.blocks.1.self_attn.v"
SPELLINGS = {
    "diffusion_model.": lambda name: "diffusion_model." + respell(name, WAN),
    "model.diffusion_model.": lambda name: "model.diffusion_model." + respell(name, WAN),
    "transformer.": lambda name: "transformer." + name,
    "lora_unet_": lambda name: "lora_unet_" + respell(name, WAN).replace(".", "_"),
    "lycoris_": lambda name: "lycoris_" + name.replace(".", "_"),
    "Wan's names alone": lambda name: respell(name, WAN),
    "diffusers' names alone": lambda name: name,
}


def low_rank(down, up, alpha=None):
    def make(shape):
        a, b = torch.randn(2, *shape[1:]) * 0.1, torch.randn(shape[0], 2, *[1] * (len(shape) - 2)) * 0.1
        stated = {"alpha": torch.tensor(alpha)} if alpha else {}
        return {down: a, up: b, **stated}, (b.flatten(1) @ a.flatten(1)).view(shape) * (alpha or 2) / 2

    return make


def lokr(shape):
    w1, w2 = torch.randn(2, 2) * 0.2, torch.randn(shape[0] // 2, shape[1] // 2) * 0.1
    return {"lokr_w1": w1, "lokr_w2": w2, "alpha": torch.tensor(1e10)}, torch.kron(w1, w2)


def factored_lokr(shape):
    w1, a, b = torch.randn(2, 2) * 0.2, torch.randn(shape[0] // 2, 4) * 0.3, torch.randn(4, shape[1] // 2) * 0.3
    return {"lokr_w1": w1, "lokr_w2_a": a, "lokr_w2_b": b, "alpha": torch.tensor(2.0)}, torch.kron(w1, a @ b) / 2


def whole(part):
    return lambda shape: ({part: (difference := torch.randn(shape) * 0.03)}, difference)


FACTORS = [
    low_rank("lora_down.weight", "lora_up.weight"),
    low_rank("lora_down.weight", "lora_up.weight", alpha=3),
    low_rank("lora_down.default.weight", "lora_up.default.weight"),
    low_rank("lora_A.weight", "lora_B.weight", alpha=1.5),
    low_rank("lora_A.default.weight", "lora_B.default.weight"),
    low_rank("lora.down.weight", "lora.up.weight"),
    whole("diff"),
    lokr,
    factored_lokr,
]


def write_lora(path, weights, spell, seed=0, share=1.0):
    """Changes that share of the model's tensors, each in a way that suits it. Returns the differences."""
    torch.manual_seed(seed)
    tensors, differences = {}, {}
    for name, weight in weights.items():
        if torch.rand(()) > share and differences:
            continue
        layer, _, leaf = name.rpartition(".")
        if leaf == "scale_shift_table":
            layer, make = layer or "head", whole("diff_m")
        elif leaf == "bias" or weight.ndim == 1:
            make = whole("diff_b" if leaf == "bias" else "diff")
        else:
            make = FACTORS[torch.randint(len(FACTORS) - 2 * (weight.ndim > 2), ())]
        parts, differences[name] = make(weight.shape)
        tensors |= saved.prefixed(f"{spell(layer)}.", parts)
    saved.write(path, tensors)
    return differences


def weights_of(model):
    found = {name: each.float().clone() for name, each in model.state_dict().items() if "stored" not in name}
    layers = {name: each for name, each in model.named_modules() if isinstance(each, Linear)}
    return found | {f"{name}.weight": dequantise(each.stored(), torch.float32) for name, each in layers.items()}


def output(model, weights=None):
    generator, config = torch.Generator().manual_seed(0), model.config
    shapes = [(1, config.in_channels, 2, 4, 4), (1, 512 if config.image_dim else 5, 16), (1, 3, 8)]
    latents, text, image = (torch.randn(shape, generator=generator).to(model.dtype) for shape in shapes)
    inputs = (latents, torch.tensor([500]), text, image if config.image_dim else None)
    with torch.no_grad():
        return (torch.func.functional_call(model, weights, inputs) if weights else model(*inputs)).sample.float()


def miss(model, plain, weights, *terms):
    """How far `model` is from `plain` with the (share, differences) merged in, over their whole effect."""
    merged = {name: each + sum(share * d.get(name, 0) for share, d in terms) for name, each in weights.items()}
    wanted = output(plain, merged)
    return float((output(model) - wanted).norm() / (wanted - output(plain, weights)).norm())


@pytest.fixture(scope="module")
def wan_image():
    return tiny.build("wan_image")


@pytest.fixture(scope="module")
def plain():
    return tiny.build("wan").transformer


@pytest.fixture
def lora(tmp_path, plain):
    path = tmp_path / "lora.safetensors"
    return path, write_lora(path, plain.state_dict(), SPELLINGS["diffusion_model."])


@pytest.mark.parametrize("spelling", SPELLINGS)
@settings(max_examples=3, deadline=None, derandomize=True)
@given(seed=st.integers(0, 1000), share=st.sampled_from([1.0, 0.3, 0.03]))
def test_each_spelling_on_any_subset_acts_as_its_merged_weights(tmp_path_factory, wan_image, spelling, seed, share):
    pipe, path = copy.copy(wan_image), tmp_path_factory.mktemp("lora") / "a.safetensors"
    pipe.transformer, weights = copy.deepcopy(wan_image.transformer), wan_image.transformer.state_dict()
    differences = write_lora(path, weights, SPELLINGS[spelling], seed, share)
    add_loras(pipe, find_loras(pipe, [Lora(path, -0.7)]))
    assert miss(pipe.transformer, wan_image.transformer, weights, (-0.7, differences)) < 1e-3


@pytest.mark.parametrize(
    ("spelling", "form"),
    list(
        zip(
            SPELLINGS,
            ["fp8 older", "int8 rotated", "--int8", "GGUF Q8_0", "quanto int8", "fp8 unscaled", "16-bit"],
            strict=True,
        )
    ),
)
@pytest.mark.parametrize(("dtype", "allowed"), [(torch.float32, 1e-3), (torch.bfloat16, 0.03)])
def test_loras_act_on_every_stored_form(tmp_path, plain, spelling, form, dtype, allowed):
    options = {"int8": True}
    if form != "--int8":
        options = {"transformer": saved.save(tmp_path / "model", plain.state_dict(), form)[0]}
    weights = weights_of(tiny.load(dtype=dtype, **options).transformer)
    differences = write_lora(path := tmp_path / "lora.safetensors", weights, SPELLINGS[spelling])
    pipe = tiny.load(dtype=dtype, loras=[Lora(path)], **options)
    assert miss(pipe.transformer, plain, weights, (1, differences)) < allowed


@pytest.mark.parametrize("plan", ["resident", "block-offload"])
def test_weights_add_up_and_change_with_no_reloading(tmp_path, lora, plain, plan):
    weights, second = plain.state_dict(), tmp_path / "second.safetensors"
    others = write_lora(second, weights, SPELLINGS["lycoris_"], seed=1, share=0.5)
    pipe = tiny.load(dtype=torch.float32, loras=[Lora(lora[0], 0.5), Lora(second, 0.25)], plan=plan)
    first = output(pipe.transformer)
    assert miss(pipe.transformer, plain, weights, (0.5, lora[1]), (0.25, others)) < 1e-3
    with torch.inference_mode():
        set_lora_weights(pipe, [0, 2])
    assert miss(pipe.transformer, plain, weights, (2, others)) < 1e-3
    set_lora_weights(pipe, [0, 0])
    assert torch.equal(output(pipe.transformer), output(tiny.load(dtype=torch.float32).transformer))
    set_lora_weights(pipe, [0.5, 0.25])
    assert torch.equal(output(pipe.transformer), first)
    for wrong, message in [
        ([1], "has 2 LoRA"),
        ([1, float("nan")], "must be a number"),
        ([1, "1"], "must be a number"),
    ]:
        with pytest.raises(UserError, match=message):
            set_lora_weights(pipe, wrong)
    assert lora_weights(pipe) == [0.5, 0.25]


def test_a_new_weight_compiles_nothing(lora, plain):
    torch.compiler.reset()
    pipe, backend = tiny.load(dtype=torch.float32, loras=[Lora(lora[0])]), CompileCounterWithBackend("eager")
    pipe.transformer.compile_repeated_blocks(backend=backend, fullgraph=True)
    output(pipe.transformer)
    compiled = backend.frame_count
    set_lora_weights(pipe, [0.3])
    assert miss(pipe.transformer, plain, plain.state_dict(), (0.3, lora[1])) < 1e-3
    assert backend.frame_count == compiled > 0


@pytest.mark.parametrize(("target", "changed"), [(None, [1, 1]), ("transformer", [1, 0]), ("transformer_2", [0, 1])])
def test_a_lora_reaches_the_experts_that_it_names(lora, target, changed):
    stock, pipe = tiny.load("wan_experts"), tiny.load("wan_experts", loras=[Lora(lora[0], 1.0, target)])
    experts = ("transformer", "transformer_2")
    assert [not torch.equal(output(getattr(pipe, each)), output(getattr(stock, each))) for each in experts] == changed


@pytest.mark.parametrize(
    "options",
    [
        {"lora_alpha": 64, "rank_pattern": {"to_q": 2}, "alpha_pattern": {"attn2.to_v": 8}},
        {"lora_alpha": 16, "use_rslora": True, "lora_bias": True},
        {"lora_alpha": 8, "use_dora": True},
    ],
)
def test_a_lora_that_peft_trained(tmp_path, plain, options):
    peft, trained = pytest.importorskip("peft"), copy.deepcopy(plain)
    config = peft.LoraConfig(r=4, target_modules=["to_q", "to_v"], **options)
    trained.add_adapter(config)
    for name, tensor in trained.named_parameters():
        if "lora_" in name:
            tensor.data += torch.randn_like(tensor) * 0.05
    layers = peft.get_peft_model_state_dict(trained)
    diffusers.WanPipeline.save_lora_weights(tmp_path, layers, transformer_lora_adapter_metadata=config.to_dict())
    loaded = tiny.load(dtype=torch.float32, loras=[Lora(next(tmp_path.glob("*.safetensors")))]).transformer
    assert (output(loaded) - output(trained)).norm() < 1e-3 * (output(plain) - output(trained)).norm()


HUNYUAN = {
    "double_blocks.0.img_attn_qkv": (384, 128),
    "double_blocks.0.txt_mod.linear": (768, 128),
    "single_blocks.0.linear2": (128, 640),
}


@pytest.mark.parametrize(
    ("family", "spell", "layers"),
    [
        ("hunyuan", "transformer.{}".format, HUNYUAN | {"final_layer.adaLN_modulation.1": (256, 128)}),
        ("hunyuan", lambda name: "lora_unet_" + name.replace(".", "_"), HUNYUAN),
        ("ltx", "diffusion_model.{}".format, {"transformer_blocks.1.attn2.to_k": (64, 64)}),
        ("cogvideox", "transformer.{}".format, {"transformer_blocks.0.attn1.to_out.0": (64, 64)}),
    ],
)
def test_other_families_take_loras_as_diffusers_does(tmp_path, family, spell, layers):
    pytest.importorskip("peft")
    kohya, tensors = spell("").startswith("lora_unet_"), {}
    for name, shape in layers.items():
        parts, _ = (FACTORS[1] if kohya else low_rank("lora_A.weight", "lora_B.weight"))(shape)
        tensors |= saved.prefixed(f"{spell(name)}.", parts)
    file, stock = saved.write(tmp_path / "a.safetensors", tensors), tiny.build(family)
    stock.load_lora_weights(str(file))
    stock.fuse_lora()
    stock.unload_lora_weights()
    ours = tiny.load(family, dtype=torch.float32, loras=[Lora(file)]).transformer
    with torch.no_grad():
        for name, layer in ours.named_modules():
            if isinstance(layer, nn.Linear):
                x = torch.randn(3, layer.in_features)
                torch.testing.assert_close(layer(x), stock.transformer.get_submodule(name)(x), atol=1e-5, rtol=1e-4)


def test_ltx_2_takes_updates_to_its_connectors_too(tmp_path):
    layers = {
        "text_embedding_projection.aggregate_embed": lambda pipe: pipe.connectors.text_proj_in,
        "diffusion_model.audio_patchify_proj": lambda pipe: pipe.transformer.audio_proj_in,
    }
    stock, tensors, wanted = tiny.build("ltx2"), {}, []
    for name, layer in layers.items():
        parts, difference = low_rank("lora_A.weight", "lora_B.weight")(layer(stock).weight.shape)
        tensors |= saved.prefixed(f"{name}.", parts)
        wanted.append(layer(stock).weight + difference)
    pipe = tiny.load("ltx2", dtype=torch.float32, loras=[Lora(saved.write(tmp_path / "a.safetensors", tensors))])
    for layer, weight in zip((find(pipe) for find in layers.values()), wanted, strict=True):
        eye = torch.eye(layer.in_features)
        torch.testing.assert_close((layer(eye) - layer(eye * 0)).T, weight)


def pair(layer, columns=64):
    return {f"{layer}.lora_A.weight": torch.ones(4, columns), f"{layer}.lora_B.weight": torch.ones(64, 4)}


@pytest.mark.parametrize(
    ("tensors", "message"),
    [
        (pair("unet.down.0"), "no unet.down.0, so all of it"),
        (pair(OWN) | pair("diffusion_model.blocks.1.cross_attn.k_img"), "no .*k_img, so part of it"),
        (pair(OWN) | pair("lora_te_text_model_encoder_layers_0_mlp_fc1"), "no lora_te_"),
        (pair(OWN) | {"diffusion_model.blocks.7.diff_m": torch.ones(1, 6, 64)}, "no diffusion_model.blocks.7"),
        (pair(OWN, columns=7), r"for another model.*\[4, 7\].*\[64, 64\]"),
        ({f"{OWN}.diff_b": torch.ones(1)}, r"for another model.*\[1\]"),
        (pair(OWN) | {f"{OWN}.dora_scale": torch.ones(64, 1)}, "dora_scale would have no effect"),
        (pair(OWN) | {f"{OWN}.lora_down.weight": torch.ones(4, 64)}, "would have no effect"),
        ({f"{OWN}.lora_A.weight": torch.ones(4, 64)}, "incomplete.*lora_A.weight would have no effect"),
        ({f"{OWN}.hada_w1_a": torch.ones(64, 4)}, "other than LoRA and LoKr.*hada_w1_a"),
        ({"decoder.upsamples.0.residual.0.gamma": torch.ones(2)}, "seems to be a VAE, not a LoRA. Pass it as --vae"),
        ({}, "not a LoRA"),
    ],
)
def test_a_file_with_a_tensor_that_would_have_no_effect_is_refused(tmp_path, tensors, message):
    with pytest.raises(UserError, match=f"bad.safetensors.*{message}") as refusal:
        find_loras(outline(str(tiny.folder())), [Lora(saved.write(tmp_path / "bad.safetensors", tensors))])
    assert "\n" not in str(refusal.value)


@pytest.mark.parametrize("spelling", ["diffusion_model.", "lora_unet_", "transformer."])
def test_wan_2_2_image_to_video_passes_over_the_image_layers_that_it_dropped(tmp_path, wan_image, spelling, caplog):
    pipe, path = tiny.build("wan_image_experts"), tmp_path / "low.safetensors"
    stock = copy.deepcopy(pipe.transformer_2)
    differences = write_lora(path, wan_image.transformer.state_dict(), SPELLINGS[spelling])
    add_loras(pipe, find_loras(pipe, [Lora(path)]))
    assert miss(pipe.transformer_2, stock, stock.state_dict(), (1, differences)) < 1e-3
    (warning,) = (each.getMessage() for each in caplog.records if "low.safetensors" in each.getMessage())
    assert "k_img" in warning
    assert "\n" not in warning


@pytest.mark.parametrize(
    ("layers", "message"),
    [
        (["blocks.1.cross_attn.k_img"], "k_img, so all of it"),
        (
            ["blocks.1.cross_attn.k_img", "blocks.1.cross_attn.q_img", OWN],
            "no blocks.1.cross_attn.q_img, so part of it",
        ),
    ],
)
def test_wan_2_2_image_to_video_passes_over_nothing_more(tmp_path, layers, message):
    tensors = {name: each for layer in layers for name, each in pair(layer).items()}
    with pytest.raises(UserError, match=message):
        find_loras(tiny.build("wan_image_experts"), [Lora(saved.write(tmp_path / "bad.safetensors", tensors))])
