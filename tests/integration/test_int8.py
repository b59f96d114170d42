import copy
import json
from unittest import mock

import pytest
import torch
from diffusers.hooks import apply_group_offloading
from peft import LoraConfig
from torch._dynamo.testing import CompileCounterWithBackend

from lightx2v_xpu.backends.int8 import Reference
from lightx2v_xpu.integration import hooks, int8
from lightx2v_xpu.linear import adopt, dispatch, quantise
from lightx2v_xpu.presets import Options
from tests import tiny
from tests.integration.families import build
from tests.linear.forms import error, update

CPU = torch.device("cpu")
TOKENS, WORDS = 128, 70


@pytest.fixture(autouse=True)
def inference():
    with torch.no_grad():
        yield


@pytest.fixture
def model():
    return tiny.wan_transformer(ffn_dim=192).eval()


def run(model, words=WORDS):
    rng = torch.Generator().manual_seed(0)
    shapes = (1, 4, 2, 16, 16), (1, words, tiny.TEXT_DIM)
    latents, text = (torch.randn(shape, generator=rng).to(model.device, model.dtype) for shape in shapes)
    return model(latents, torch.tensor([500], device=model.device), text).sample.cpu()


def enable(target, wanted=True):
    int8.enable(target, Options(int8=wanted), kernel="reference")


def counting(method):
    return mock.patch.object(Reference, method, autospec=True, side_effect=getattr(Reference, method))


def stored(model, strength):
    """In 8 bits, with a LoRA on some of the layers."""
    for name, layer in int8.block_layers(model).items():
        adopt(layer).store(quantise(layer.weight))
        if name.startswith(("blocks.0.attn1", "blocks.2.ffn")):
            layer.add_update("low rank", update("low rank", layer, 0.1)[0], strength)
    return model


def test_on_is_close_and_reported_and_off_leaves_no_trace(model):
    stock, attributes = run(model), [set(vars(module)) for module in model.modules()]
    enable(model)
    assert not int8.describe(model).active
    assert 1e-4 < error(run(model), stock.double()) < 0.02
    report = int8.describe(model)
    assert report.active
    assert report.summary.startswith("30 of 30 layers on reference, with errors of 0.0")
    assert 0.002 < json.loads(json.dumps(report.details))["errors"]["blocks.2.ffn.net.2"] < 0.02
    int8.disable(model)
    assert torch.equal(run(model), stock)
    assert int8.describe(model) is None
    assert [set(vars(module)) for module in model.modules()] == attributes


@pytest.mark.parametrize(("marked", "wanted", "on"), [(False, None, False), (True, None, True), (True, False, False)])
def test_a_model_loaded_in_int8_has_int8_products_unless_told_otherwise(model, marked, wanted, on):
    if marked:
        int8.mark(model)
    enable(model, wanted)
    assert (int8.describe(model) is not None) == on


def test_with_no_kernel_the_output_is_stock_and_the_report_says_why(model):
    stock = run(model)
    int8.enable(model, Options(int8=True))
    with mock.patch.object(dispatch, "choose", return_value=dispatch.Choice("torch", "none is faster")):
        assert torch.equal(run(model), stock)
    assert int8.describe(model).summary == "0 of 30 layers; 30 without it (none is faster)"


def test_each_input_is_rounded_once_and_gelu_is_in_the_epilogue(model):
    enable(model)
    with counting("round") as rounding, counting("multiply") as products:
        run(model)
    rows = [len(call.args[1]) for call in rounding.call_args_list]
    assert (rows.count(TOKENS), rows.count(WORDS)) == (3 * 6, 3)
    assert sum(call.args[4] for call in products.call_args_list) == 3


def test_no_input_is_kept_when_the_prompt_is_too_short_for_int8(model):
    enable(model)
    run(model, words=5)
    assert hooks.find(model.blocks[0].attn2, int8.SharedInputs).groups[0].latest is None


def test_forward_hooks_fire_and_see_the_values_before_gelu(model):
    enable(model)
    before, seen = run(model), []
    for layer in (model.blocks[0].ffn.net[0].proj, model.blocks[0].attn1.to_k):
        layer.register_forward_hook(lambda _, __, out: seen.append(out.min()))
    assert error(run(model), before.double()) < 1e-4
    assert len(seen) == 2
    assert max(seen) < -0.5


@pytest.mark.parametrize("storage", [False, True])
@pytest.mark.parametrize("first", [False, True])
def test_peft_loras_go_on_working(model, first, storage):
    base = run(stored(model, torch.tensor(0.0)) if storage else model)
    if not first:
        enable(model)
    model.add_adapter(LoraConfig(r=4, lora_alpha=16, target_modules=["to_q", "to_v", "proj"], init_lora_weights=False))
    if first:
        enable(model)
    ours = run(model)
    assert len(int8.describe(model).details["errors"]) == 30
    int8.disable(model)
    wanted = run(model).double()
    assert error(ours, wanted) < 0.02 < error(base, wanted) / 3


@pytest.mark.parametrize("grouping", [{"offload_type": "leaf_level"}, {"num_blocks_per_group": 1}])
@pytest.mark.parametrize("first", [False, True])
def test_stored_layers_under_group_offloading(model, grouping, first):
    exact = run(stored(model, torch.tensor(1.0)))
    enable(twin := copy.deepcopy(model))
    if not first:
        enable(model)
    apply_group_offloading(model, CPU, **grouping)
    if first:
        enable(model)
    assert torch.equal(run(model), run(twin))
    int8.disable(model)
    assert torch.equal(run(model), exact)


def test_a_copy_is_its_own(model):
    enable(stored(model, strength := torch.tensor(1.0)))
    twin, before = copy.deepcopy(model), run(model)
    assert not int8.describe(twin).active
    strength.zero_()
    assert torch.equal(run(twin), before)
    assert twin.bfloat16().dtype == torch.bfloat16


def test_gradients_are_stock(model):
    def gradient():
        with torch.enable_grad():
            return torch.autograd.grad(run(model).square().sum(), model.blocks[0].ffn.net[0].proj.weight)[0]

    stock = gradient()
    enable(model)
    assert torch.equal(gradient(), stock)


def test_each_video_measures_afresh():
    pipe = tiny.build("wan")
    enable(pipe)
    state, videos = hooks.find(pipe.transformer.blocks[0].attn1.to_q, int8.Int8Product).state, []
    for _ in range(2):
        options = {"num_frames": 5, "height": 128, "width": 128, "num_inference_steps": 1, "output_type": "latent"}
        videos.append(pipe("a", **options, generator=torch.Generator().manual_seed(0), max_sequence_length=8).frames)
        state.error = 1.0
    assert torch.equal(*videos)
    assert int8.describe(pipe).details["over_limit"] == ["transformer.blocks.0.attn1.to_q"]


@pytest.mark.parametrize("products", [False, True])
def test_blocks_share_one_graph_whatever_their_state(model, products):
    enable(stored(model, strength := torch.tensor(1.0)), products)
    eager, counter = copy.deepcopy(model), CompileCounterWithBackend("aot_eager")
    torch.compiler.reset()
    for block in model.blocks:
        block.forward = torch.compile(block.forward, backend=counter, fullgraph=True)
    with counting("round") as rounding:
        first = run(model)
    assert error(first, run(eager).double()) < 1e-5
    assert [len(call.args[1]) for call in rounding.call_args_list].count(TOKENS) == 3 * 6 * products
    strength.fill_(0.5)
    if products:
        hooks.find(model.blocks[1].attn1.to_q, int8.Int8Product).state.error = 1.0
    assert 0.005 < error(run(model), first.double()) < 0.5
    assert counter.frame_count == 1
    torch.compiler.reset()


@pytest.mark.parametrize("family", ["cogvideox", "hunyuan", "ltx", "mochi"])
def test_other_families_need_no_code(family):
    case = build(family, torch.float32)
    stock = case.run()
    enable(case.model)
    assert 0 < error(case.run(), stock.double()) < 0.02
    int8.disable(case.model)
    assert torch.equal(case.run(), stock)
