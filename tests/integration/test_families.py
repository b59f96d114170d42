import pytest
import torch

from lightx2v_xpu import XPUAttnProcessor, disable_xpu_sdp, enable_xpu_sdp, report
from lightx2v_xpu.integration.targets import attention_modules
from tests.integration.checks import CountPyTorchAttention, assert_as_accurate
from tests.integration.families import FAMILIES, build

OUTSIDE_PROCESSORS = {"mochi": ["time_embed.pooler"], "sana_wm": ["blocks.1.attn.attn", "blocks.1.attn.cam_attn"]}


def processors(model):
    return [module.processor for module in attention_modules(model).values()]


@pytest.mark.parametrize("family", FAMILIES)
def test_all_attention_runs_in_our_kernel_and_matches_stock(family, kernel_calls):
    tiny, outside = build(family), OUTSIDE_PROCESSORS.get(family, [])
    with CountPyTorchAttention() as before:
        stock = tiny.run()
    enable_xpu_sdp(tiny.model, backend="cpu")
    with CountPyTorchAttention() as after:
        ours = tiny.run()

    assert after.count == bool(outside)  # each of those families makes one such call here
    assert len(kernel_calls) == before.count - after.count > 0
    assert report(tiny.model).calls["cpu"] == len(kernel_calls)
    assert list(report(tiny.model).unpatched) == outside
    assert all(isinstance(processor, XPUAttnProcessor) for processor in processors(tiny.model))
    assert_as_accurate(ours, stock, build(family, torch.float32).run())


@pytest.mark.parametrize("family", FAMILIES)
def test_routing_changes_no_bit_and_comes_off_cleanly(family):
    """With PyTorch behind the plugin, a lost RoPE, mask or scale would show, however little it moves the output."""
    tiny = build(family)
    stock, originals, attributes = tiny.run(), processors(tiny.model), set(vars(tiny.model))
    enable_xpu_sdp(tiny.model, backend="torch")
    enable_xpu_sdp(tiny.model, backend="torch")
    assert torch.equal(tiny.run(), stock)
    assert report(tiny.model).calls["torch"]

    disable_xpu_sdp(tiny.model)
    assert all(now is before for now, before in zip(processors(tiny.model), originals, strict=True))
    assert set(vars(tiny.model)) == attributes
    assert not tiny.model._forward_pre_hooks


def test_a_family_that_forces_flex_attention_keeps_it():
    tiny = build("anyflow_far")
    stock = tiny.run()
    enable_xpu_sdp(tiny.model, backend="torch")
    assert torch.equal(tiny.run(), stock)
    assert [layer.calls for layer in report(tiny.model).layers] == [{"model": 1}, {"torch": 1}]
    assert "FlexAttention" in str(report(tiny.model))


@pytest.mark.parametrize("family", ["wan", "cogvideox", "hunyuan_15"])
def test_float16(family):
    tiny = build(family, torch.float16)
    stock = tiny.run()
    enable_xpu_sdp(tiny.model, backend="cpu")
    assert_as_accurate(tiny.run(), stock, build(family, torch.float32).run())
