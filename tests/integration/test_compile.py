import pytest
import torch
from diffusers.hooks import LayerSkipConfig, apply_layer_skip
from torch._dynamo.testing import CompileCounterWithBackend

from lightx2v_xpu import enable_xpu_sdp, report
from lightx2v_xpu.attention.layer_state import Budget
from tests.integration.checks import assert_as_accurate
from tests.integration.families import GRID, TEXT, build, wan_call, wan_pipeline
from tests.integration.plain import Plain, qkv
from tests.integration.test_features import lora_gradients, with_lora


@pytest.fixture
def compiler():
    """Traces and functionalises as inductor does, generates no code, and counts its graphs."""
    torch.compiler.reset()
    return CompileCounterWithBackend("aot_eager")


@pytest.mark.parametrize("family", ["wan", "hunyuan", "ltx"])
def test_a_whole_model_compiles_once_whatever_the_tolerance(family, compiler, kernel_calls, budgets):
    tiny = build(family)
    compiled = torch.compile(tiny.model, fullgraph=True, backend=compiler)
    graphs = []
    for tolerance in (0.0, 0.05):
        seen = []
        for model in (compiled, tiny.model):
            enable_xpu_sdp(tiny.model, backend="cpu", tolerance=tolerance)
            budgets.clear(), kernel_calls.clear()
            seen.append((tiny.run(model), (list(budgets), len(kernel_calls), report(tiny.model))))
        (ours, account), (eager, eager_account) = seen
        assert_as_accurate(ours, eager, build(family, torch.float32).run())
        assert account == eager_account
        graphs.append(compiler.frame_count)
    assert graphs[0] == graphs[1]


def test_all_blocks_and_steps_share_one_compilation(compiler, budgets):
    pipe = wan_pipeline(num_layers=3)
    pipe.enable_xpu_sdp(backend="cpu")
    pipe.transformer.compile_repeated_blocks(fullgraph=True, backend=compiler)
    pipe(**wan_call())
    pipe.enable_xpu_sdp(backend="cpu", tolerance=0.05)
    pipe(**wan_call())
    assert compiler.frame_count == 1
    assert [layer.calls for layer in report(pipe).layers] == [{"cpu": 4}] * 6
    assert {budget for *_, budget in budgets} == {Budget(), Budget(0.05, GRID)}


def test_inductor_keeps_the_order_of_what_it_cannot_see(budgets):
    """CogVideoX puts text first, so the budget needs both the model's inputs and the layer's join."""
    torch.compiler.reset()
    tiny = build("cogvideox", num_layers=1)
    stock = tiny.run()
    enable_xpu_sdp(tiny.model, backend="cpu", tolerance=0.05)
    ours = tiny.run(torch.compile(tiny.model, fullgraph=True))
    assert [budget for *_, budget in budgets] == [Budget(0.05, GRID, TEXT)]
    assert_as_accurate(ours, stock, build("cogvideox", torch.float32, num_layers=1).run())


def test_new_sizes_share_a_dynamic_graph(compiler, budgets):
    tiny = build("cogvideox", num_layers=1)
    enable_xpu_sdp(tiny.model, backend="cpu", tolerance=0.05)
    tiny.model.transformer_blocks[0].compile(fullgraph=True, backend=compiler)
    for frames in (3, 4, 5):
        latents = torch.randn(2, frames, 4, 10, 12, dtype=torch.bfloat16)
        tiny.run(hidden_states=latents, image_rotary_emb=None)
        assert budgets[-1][-1] == Budget(0.05, (frames, 5, 6), TEXT)
    assert compiler.frame_count == 2


def test_a_processor_that_breaks_the_graph(compiler, kernel_calls):
    """Mochi's gathers the valid tokens."""
    tiny = build("mochi")
    enable_xpu_sdp(tiny.model, backend="cpu")
    eager = tiny.run()
    tiny.model.transformer_blocks[0].compile(backend="eager")
    assert torch.equal(tiny.run(), eager)
    assert report(tiny.model).calls == {"cpu": len(kernel_calls)} == {"cpu": 8}


def test_code_that_dynamo_leaves_to_run_eagerly(compiler, kernel_calls):
    @torch.compiler.disable(recursive=False)
    def uncompiled(q, k, v):
        return q.clone(), q.shape, k.flatten(), torch.nn.functional.scaled_dot_product_attention(q, k, v)

    layer, tensors = Plain(uncompiled), qkv((1, 2, 9, 64))
    enable_xpu_sdp(layer, backend="cpu")
    expected = layer(*tensors)
    layer.compile(backend=compiler)
    torch.testing.assert_close(layer(*tensors), expected, rtol=0, atol=0)
    assert len(kernel_calls) == 2


@pytest.mark.parametrize(
    ("options", "dtype", "backend", "cause"),
    [
        ({}, torch.float32, "torch", "float32"),
        ({"dropout_p": 0.5}, torch.bfloat16, "torch", "dropout"),
        (None, torch.bfloat16, "model", "does not call SDPA"),
    ],
)
def test_reasons_are_recorded_on_every_compiled_call(options, dtype, backend, cause, compiler):
    layers = [Plain(torch.addcmul) if options is None else Plain() for _ in range(2)]
    for layer in layers:
        enable_xpu_sdp(layer)
        layer.compile(fullgraph=True, backend=compiler)
        for _ in range(3):
            layer(*qkv((1, 2, 9, 64), dtype=dtype), **options or {})
        assert report(layer).calls == {backend: 3}
        assert [cause in reason for reason in report(layer).reasons] == [True]
    assert compiler.frame_count == 1


@pytest.mark.parametrize("family", ["cogvideox", "sana_video"])
def test_training_with_checkpoints(family, compiler):
    tiny = with_lora(family)
    tiny.model.enable_gradient_checkpointing()
    stock = lora_gradients(tiny)
    enable_xpu_sdp(tiny.model, backend="cpu")
    tiny.model.compile(fullgraph=True, backend=compiler)
    ours, precise = lora_gradients(tiny), lora_gradients(with_lora(family, torch.float32))
    assert_as_accurate(*(torch.cat([x.flatten() for x in gradients]) for gradients in (ours, stock, precise)))
    assert report(tiny.model).calls["cpu"]


def test_layer_skip_guidance(compiler):
    tiny = build("latte")
    apply_layer_skip(tiny.model, LayerSkipConfig([0], skip_attention=False, skip_attention_scores=True, skip_ff=False))
    stock = tiny.run()
    enable_xpu_sdp(tiny.model, backend="torch")
    tiny.model.transformer_blocks[0].compile(fullgraph=True, backend=compiler)
    assert torch.equal(tiny.run(), stock)
    assert report(tiny.model).calls == {"torch": 2}
