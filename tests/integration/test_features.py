"""The plugin beside diffusers' other features."""

import threading
from concurrent.futures import ThreadPoolExecutor

import accelerate
import diffusers
import pytest
import torch
from peft import LoraConfig

from lightx2v_xpu import enable_xpu_sdp, report
from tests.integration.checks import assert_as_accurate
from tests.integration.families import build, to_dtype, wan_call, wan_pipeline


def with_lora(family, dtype=torch.bfloat16):
    tiny = build(family, torch.float32)
    tiny.model.add_adapter(LoraConfig(r=4, target_modules=["to_q", "to_k", "to_v"], init_lora_weights=False))
    return build(family, dtype)._replace(model=to_dtype(tiny.model, dtype))


def lora_gradients(tiny):
    out = tiny.run().float()
    weights = torch.randn(out.shape, generator=torch.Generator().manual_seed(1))
    return torch.autograd.grad((out * weights).sum(), [p for p in tiny.model.parameters() if p.requires_grad])


@pytest.mark.parametrize(("family", "checkpointing"), [("wan", False), ("wan", True), ("hunyuan", True)])
def test_lora_gradients(family, checkpointing):
    tiny = with_lora(family)
    if checkpointing:
        tiny.model.enable_gradient_checkpointing()
    stock = lora_gradients(tiny)
    enable_xpu_sdp(tiny.model, backend="cpu", tolerance=0.1)
    ours = lora_gradients(tiny)
    assert set(report(tiny.model).calls) == {"cpu"}
    for gradients in zip(ours, stock, lora_gradients(with_lora(family, torch.float32)), strict=True):
        assert_as_accurate(*gradients)


def test_a_lora_added_after_enabling_and_its_scale():
    results = []
    for patch in (False, True):
        tiny = build("wan")
        if patch:
            enable_xpu_sdp(tiny.model, backend="torch")
        tiny.model.add_adapter(LoraConfig(r=4, target_modules=["to_v"], init_lora_weights=False))
        with torch.no_grad():
            results.append(torch.stack([tiny.run(attention_kwargs={"scale": scale}) for scale in (1.0, 0.5)]))
    assert torch.equal(*results)
    assert not torch.equal(*results[0])


def group_offload(pipe, kind):
    cpu = torch.device("cpu")
    pipe.transformer.enable_group_offload(cpu, cpu, offload_type=kind, num_blocks_per_group=1)


def cache(pipe, config):
    pipe.transformer.enable_cache(config)


FEATURES = {
    "model offload": lambda pipe: pipe.enable_model_cpu_offload(device="cpu"),
    "sequential offload": lambda pipe: accelerate.cpu_offload(pipe.transformer.blocks, torch.device("cpu")),
    "block offload": lambda pipe: group_offload(pipe, "block_level"),
    "leaf offload": lambda pipe: group_offload(pipe, "leaf_level"),
    "layerwise casting": lambda pipe: pipe.transformer.enable_layerwise_casting(torch.float8_e4m3fn, torch.bfloat16),
    "first-block cache": lambda pipe: cache(pipe, diffusers.FirstBlockCacheConfig(threshold=10)),
    "broadcast cache": lambda pipe: cache(
        pipe,
        diffusers.PyramidAttentionBroadcastConfig(
            spatial_attention_block_skip_range=2,
            spatial_attention_timestep_skip_range=(0, 1000),
            current_timestep_callback=lambda: pipe.current_timestep,
        ),
    ),
    "taylor cache": lambda pipe: cache(
        pipe,
        diffusers.TaylorSeerCacheConfig(cache_interval=3, disable_cache_before_step=1, cache_identifiers=[".*attn1"]),
    ),
    "magnitude cache": lambda pipe: cache(
        pipe, diffusers.MagCacheConfig(mag_ratios=torch.ones(4), num_inference_steps=4, retention_ratio=0.25)
    ),
}


@pytest.mark.parametrize("feature", FEATURES)
@pytest.mark.parametrize("patch_first", [True, False])
def test_offloading_and_step_caches(feature, patch_first):
    stock, pipe = wan_pipeline(), wan_pipeline()
    FEATURES[feature](stock)
    expected = [stock(**wan_call(num_inference_steps=4)).frames for _ in range(2)]
    if patch_first:
        pipe.enable_xpu_sdp(backend="torch")
    FEATURES[feature](pipe)
    if not patch_first:
        pipe.enable_xpu_sdp(backend="torch")
    for frames in expected:
        assert torch.equal(pipe(**wan_call(num_inference_steps=4)).frames, frames)
    calls, uncached = report(pipe).calls["torch"], 2 * 4 * 2 * 4  # runs, steps, guidance passes, layers
    assert 0 < calls < uncached if "cache" in feature else calls == uncached


def test_two_pipelines_in_two_threads():
    jobs = [
        (wan_pipeline(), {"backend": "cpu", "tolerance": 0.1}, {"grid": (3, 5, 6), "num_inference_steps": 3}),
        (wan_pipeline(torch.float16), {"backend": "torch"}, {"grid": (2, 4, 9), "num_inference_steps": 3}),
    ]
    in_step = threading.Barrier(2, timeout=60)

    def generate(job, **callback):
        pipe, options, call = job
        pipe.enable_xpu_sdp(**options)
        return pipe(**wan_call(**call), **callback).frames, report(pipe)

    def meet(pipe, step, timestep, tensors):
        in_step.wait()
        return tensors

    alone = [generate(job) for job in jobs]
    with ThreadPoolExecutor(2) as pool:
        together = list(pool.map(lambda job: generate(job, callback_on_step_end=meet), jobs))
    for (video, account), (expected_video, expected_account) in zip(together, alone, strict=True):
        assert torch.equal(video, expected_video)
        assert account == expected_account
