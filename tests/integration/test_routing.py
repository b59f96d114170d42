import pytest
import torch
import torch.nn.functional as F
from diffusers.hooks import LayerSkipConfig, apply_layer_skip
from hypothesis import given
from hypothesis import strategies as st
from torch.nn.attention.bias import causal_lower_right
from torch.overrides import TorchFunctionMode

from lightx2v_xpu import enable_xpu_sdp, report
from tests.integration.checks import assert_as_accurate, error
from tests.integration.families import build
from tests.integration.plain import Plain, qkv


def patched(backend="cpu", **options):
    layer = Plain(**options)
    enable_xpu_sdp(layer, backend=backend)
    return layer


@given(
    sizes=st.tuples(st.integers(1, 2), st.integers(1, 70), st.integers(2, 70), st.sampled_from([8, 64, 72])),
    kv_heads=st.sampled_from([1, 2, 4]),
    masking=st.sampled_from(["none", "causal", "keys", "rows and keys", "additive"]),
    scale=st.sampled_from([None, 0.3]),
)
def test_every_form_of_sdpa_call(sizes, kv_heads, masking, scale):
    batch, queries, keys, dim = sizes
    q, k, v = qkv((batch, 4, queries, dim), (batch, kv_heads, keys, dim))
    masks = {
        "keys": (torch.rand(batch, 1, 1, keys) < 0.7).index_fill(-1, torch.tensor(1), True),
        "rows and keys": (torch.rand(queries, keys) < 0.7).index_fill(-1, torch.tensor(1), True),
        "additive": torch.randn(batch, 4, 1, keys),
    }
    options = {"is_causal": masking == "causal", "scale": scale, "enable_gqa": kv_heads == 2}
    precise = F.scaled_dot_product_attention(q.float(), k.float(), v.float(), masks.get(masking), **options)
    layer = patched()
    assert error(layer(q, k, v, masks.get(masking), **options), precise) < torch.finfo(q.dtype).eps
    assert report(layer).calls == {"cpu": 1}


def test_masked_keys_leave_no_trace_and_masked_rows_follow_their_kind_of_mask():
    q, k, v = qkv((1, 2, 9, 64))
    v[:, :, 5:] = 1e4
    allowed = (torch.arange(9) < 5).repeat(9, 1)
    allowed[3] = False
    additive = (~allowed).bfloat16() * -10000  # as diffusers builds it: -9984, not -inf
    by_bool, by_sum = patched()(q, k, v, allowed), patched()(q, k, v, additive)
    assert not by_bool[:, :, 3].any()
    assert error(by_sum[:, :, 3], F.scaled_dot_product_attention(q.float(), k.float(), v.float())[:, :, 3]) < 0.01
    rows, quiet = allowed.any(1), F.scaled_dot_product_attention(q.float(), k[:, :, :5].float(), v[:, :, :5].float())
    assert error(by_bool[:, :, rows], quiet[:, :, rows]) < 0.01
    assert error(by_sum[:, :, rows], quiet[:, :, rows]) < 0.01


UNSERVED = {
    "float32": lambda: (qkv((1, 2, 9, 64), dtype=torch.float32), {}),
    "not 20": lambda: (qkv((1, 2, 9, 20)), {}),
    "not 384": lambda: (qkv((1, 1, 9, 384)), {}),
    "dropout": lambda: (qkv((1, 2, 9, 64)), {"dropout_p": 0.5}),
    "not dense": lambda: (qkv((2, 9, 64)), {}),
    "batch size": lambda: (qkv((2, 2, 9, 64), (1, 2, 9, 64)), {}),
    "differ in shape": lambda: ((*qkv((1, 2, 9, 64))[:2], qkv((1, 2, 9, 32))[2]), {}),
    "bias objects": lambda: (qkv((1, 2, 9, 64), (1, 2, 11, 64)), {"attn_mask": causal_lower_right(9, 11)}),
}


@pytest.mark.parametrize("cause", UNSERVED)
def test_a_call_that_no_kernel_serves(cause):
    tensors, options = UNSERVED[cause]()
    layer, results = patched(None), []
    for attention in (layer, Plain()):
        torch.manual_seed(0)
        results.append(attention(*tensors, **options))
    assert torch.equal(*results)
    assert report(layer).calls == {"torch": 1}
    assert [cause in reason for reason in report(layer).reasons] == [True]
    with pytest.raises(ValueError, match=f"backend 'cpu'.*{cause}"):
        patched("cpu")(*tensors, **options)


def test_autocast_casts_as_it_does_for_sdpa():
    tiny = build("wan", torch.float32)
    precise = tiny.run()
    with torch.autocast("cpu", torch.bfloat16):
        stock = tiny.run()
        enable_xpu_sdp(tiny.model, backend="cpu")
        assert_as_accurate(tiny.run(), stock, precise)


@pytest.mark.parametrize("skip", ["skip_attention", "skip_attention_scores"])
@pytest.mark.parametrize("patch_first", [True, False])
def test_layer_skip_guidance_still_skips(skip, patch_first):
    config = {"indices": [0], "skip_ff": False, "skip_attention": False, skip: True}
    stock, ours = build("latte"), build("latte")
    whole = stock.run()
    apply_layer_skip(stock.model, LayerSkipConfig(**config))
    changes = [
        lambda: enable_xpu_sdp(ours.model, backend="torch"),
        lambda: apply_layer_skip(ours.model, LayerSkipConfig(**config)),
    ]
    for change in changes if patch_first else changes[::-1]:
        change()
    assert torch.equal(ours.run(), stock.run())
    assert not torch.equal(ours.run(), whole)


def test_other_modes_see_the_call_first_and_stay_in_order(kernel_calls):
    seen = []

    class Listener(TorchFunctionMode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            if func is F.scaled_dot_product_attention:
                seen.append(self)
            return func(*args, **(kwargs or {}))

    layer, tensors = patched(), qkv((1, 2, 9, 64))
    with Listener() as outer, Listener() as inner:
        layer(*tensors)
        layer(*tensors)
    assert seen == [inner, outer] * 2
    assert len(kernel_calls) == 2


def test_an_error_leaves_no_mode_behind():
    with pytest.raises(ValueError, match="float32"):
        patched()(*qkv((1, 2, 9, 64), dtype=torch.float32))
    assert not torch.overrides.has_torch_function((torch.zeros(1),))
