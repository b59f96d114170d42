import copy
from functools import partial

import pytest
import torch
from diffusers.hooks import apply_group_offloading
from peft import LoraConfig
from torch._dynamo.testing import CompileCounterWithBackend

from lightx2v_xpu import disable_xpu_acceleration, enable_xpu_acceleration, report
from lightx2v_xpu.cache import cache_folder
from lightx2v_xpu.integration import compiler, fusion
from tests.integration.checks import assert_as_accurate
from tests.integration.families import FAMILIES, build, wan_call, wan_pipeline


def new_process():
    compiler.compiled_for.cache_clear()
    torch.compiler.reset()


@pytest.fixture(autouse=True)
def graphs(monkeypatch, tmp_path):
    """An empty cache, and a compiler that traces, writes no code and counts its graphs."""
    monkeypatch.setenv(compiler.FOLDER_VARIABLE, str(tmp_path))
    monkeypatch.setattr(compiler, "BACKEND", counter := CompileCounterWithBackend("eager"))
    new_process()
    with torch.no_grad():
        yield counter
    new_process()


@pytest.fixture
def a_second_saved(monkeypatch):
    """In each call of a block, and the compiled block wins its race."""
    monkeypatch.setattr(fusion, "SAVED_ADDITIONS", dict.fromkeys(fusion.SAVED_ADDITIONS, 1))
    monkeypatch.setattr(fusion, "_addition_seconds", lambda *_: 1.0)
    monkeypatch.setattr(compiler, "LEAD", 0)


def blocks(target):
    return report(target).parts["blocks"]


def compiled_calls(target):
    return blocks(target).details["calls"].get("compiled", 0)


def test_a_new_prompt_seed_step_count_lora_weight_or_tolerance_compiles_nothing(graphs):
    pipe = wan_pipeline(num_layers=2)
    for name in "ab":
        pipe.transformer.add_adapter(LoraConfig(r=2, target_modules=["to_q", "to_v"], init_lora_weights=False), name)
    stock, precise = copy.deepcopy(pipe), copy.deepcopy(pipe)
    precise.transformer.float()
    for seed, weights in enumerate([[1.0, 1.0], [3.0, 1.0], [0.0, 2.0]]):
        pipe.enable_xpu_acceleration(compile=True, tolerance=seed / 50)
        results = []
        for each in (pipe, stock, precise):
            each.transformer.set_adapters(["a", "b"], weights)
            call = wan_call(num_inference_steps=1 + seed, generator=torch.Generator().manual_seed(seed))
            results.append(each(**call | {"prompt_embeds": call["prompt_embeds"] + seed}).frames.float())
        assert_as_accurate(*results)
        assert compiled_calls(pipe) == 4 * (1 + seed)
        assert sum(report(pipe).calls.values()) == 8 * (1 + seed)  # the check's own calls do not count
    assert graphs.frame_count == 1
    assert pipe.transformer.blocks[0].attn1.to_q.scaling == stock.transformer.blocks[0].attn1.to_q.scaling


@pytest.mark.parametrize("family", ["hunyuan", "cogvideox"])
def test_other_families_compile(family):
    tiny = build(family)
    stock = tiny.run()
    enable_xpu_acceleration(tiny.model, compile=True)
    assert_as_accurate(tiny.run(), stock, build(family, torch.float32).run())
    assert list(blocks(tiny.model).details["calls"]) == ["compiled"]


@pytest.mark.parametrize("family", FAMILIES)
def test_the_blocks_of_every_family_are_found_and_restored(family):
    tiny = build(family)
    stock = tiny.run()
    enable_xpu_acceleration(tiny.model)
    tiny.run()
    assert blocks(tiny.model).details["calls"]
    disable_xpu_acceleration(tiny.model)
    assert torch.equal(tiny.run(), stock)


def test_by_default_a_job_compiles_if_it_repays_what_is_not_cached(a_second_saved, monkeypatch, graphs):
    monkeypatch.setattr(compiler, "COLD_SECONDS", 1000)
    monkeypatch.setattr(compiler, "CACHED_SHARE", 0)

    def compiles(videos):
        pipe = wan_pipeline(num_layers=1)
        pipe.enable_xpu_acceleration()
        fusion.expect(pipe, videos)
        pipe(**wan_call())  # four passes
        assert fusion.ran_compiled(pipe) == bool(compiled_calls(pipe))
        assert compiled_calls(pipe) or fusion.UNPAID in blocks(pipe).summary
        return compiled_calls(pipe) == 4

    assert not compiles(249)
    assert graphs.frame_count == 0
    assert compiles(250)
    new_process()
    assert compiles(1)


def test_short_jobs_add_up_and_no_video_changes_form_midway(a_second_saved, monkeypatch):
    monkeypatch.setattr(compiler, "COLD_SECONDS", 10)
    pipe, counts = wan_pipeline(num_layers=1), []
    pipe.enable_xpu_acceleration()
    for _ in range(3):
        pipe(**wan_call())
        counts.append(compiled_calls(pipe))
    assert counts == [0, 0, 4]


def crashes(graph, inputs):
    raise RuntimeError("no such instruction")


def miscompiles(graph, inputs):
    return lambda *given: [1.1 * out for out in graph(*given)]


@pytest.mark.parametrize(("backend", "cause"), [(crashes, "no such instruction"), (miscompiles, "wrong values")])
def test_a_bad_compiler_costs_no_video(backend, cause, monkeypatch):
    monkeypatch.setattr(compiler, "BACKEND", backend)
    pipe = wan_pipeline(num_layers=1)
    pipe.enable_xpu_acceleration(compile=False)
    expected = pipe(**wan_call()).frames
    pipe.enable_xpu_acceleration(compile=True)
    assert torch.equal(pipe(**wan_call()).frames, expected)
    assert cause in blocks(pipe).summary
    assert not compiled_calls(pipe)


def test_a_slower_block_stays_off_in_later_processes_unless_asked_for(a_second_saved, monkeypatch, graphs):
    monkeypatch.setattr(compiler, "LEAD", 1e6)
    monkeypatch.setattr(compiler, "COLD_SECONDS", 0)
    tiny = build("wan", num_layers=1)
    for _ in range(2):
        new_process()
        enable_xpu_acceleration(tiny.model)
        tiny.run()
        assert compiler.SLOWER in blocks(tiny.model).summary
    assert graphs.frame_count == 1
    enable_xpu_acceleration(tiny.model, compile=True)
    tiny.run()
    assert compiled_calls(tiny.model) == 1


def test_a_missing_compiler_is_named(monkeypatch, graphs):
    monkeypatch.setenv("CXX", "no-such-compiler")
    monkeypatch.setattr(compiler, "missing", compiler.missing.__wrapped__)
    tiny = build("wan", num_layers=1)
    enable_xpu_acceleration(tiny.model, compile=True)
    tiny.run()
    assert "no-such-compiler is not on the PATH" in blocks(tiny.model).summary
    assert graphs.frame_count == 0


def test_the_users_own_error_is_raised_and_not_held_against_the_compiler():
    tiny = build("wan", num_layers=1)
    enable_xpu_acceleration(tiny.model, compile=True)
    tiny.run()
    with pytest.raises(RuntimeError, match=r"batch|shape|size"):
        tiny.run(encoder_hidden_states=tiny.inputs["encoder_hidden_states"].repeat(3, 1, 1), timestep=torch.ones(3))
    tiny.run()
    assert compiled_calls(tiny.model) == 2


@pytest.mark.parametrize("compile", [None, True])
def test_forward_hooks_fire_once_for_each_call_even_if_added_late(compile, a_second_saved, monkeypatch):
    monkeypatch.setattr(compiler, "COLD_SECONDS", 0)
    tiny, fired = build("wan", num_layers=2), set()
    enable_xpu_acceleration(tiny.model, "fast", compile=compile)
    tiny.run()
    block, count = tiny.model.blocks[1], torch.zeros(())
    names = ("norm1", "attn1", "attn1.norm_q", "attn1.to_v", "ffn.net.0", "ffn.net.0.proj", "ffn.net.2")

    def hook(name, *_):
        fired.add(name)
        count.add_(1)

    for name in names:
        block.get_submodule(name).register_forward_hook(partial(hook, name))
    tiny.run()
    assert fired == set(names)
    assert count == len(names)
    assert compiled_calls(tiny.model) == (4 if compile else 3)


@pytest.mark.parametrize("level", ["block_level", "leaf_level"])
def test_offloading_stays_outside_the_compiled_code(level, graphs):
    tiny = build("wan")
    stock = tiny.run()
    enable_xpu_acceleration(tiny.model, compile=True)
    apply_group_offloading(tiny.model, torch.device("cpu"), offload_type=level, num_blocks_per_group=1)
    assert_as_accurate(tiny.run(), stock, build("wan", torch.float32).run())
    assert (compiled_calls(tiny.model), graphs.frame_count) == ((2, 1) if level == "block_level" else (0, 0))


def test_inductor_keeps_its_code_in_the_packages_cache(monkeypatch):
    monkeypatch.setattr(compiler, "BACKEND", "inductor")
    monkeypatch.setenv(compiler.FOLDER_VARIABLE, "")
    tiny = build("wan", num_layers=1)
    stock = tiny.run()
    enable_xpu_acceleration(tiny.model, compile=True)
    assert_as_accurate(tiny.run(), stock, build("wan", torch.float32, num_layers=1).run())
    assert compiled_calls(tiny.model) == 1
    assert any((cache_folder() / "compiled" / "fxgraph").iterdir())
