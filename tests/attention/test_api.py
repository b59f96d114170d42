"""`sdp` and `paged_sdp` as users meet them: bad input, empty input, gradients and compilation."""

import math
from unittest import mock

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.utils._python_dispatch import TorchDispatchMode

from lightx2v_xpu import paged_sdp, sdp
from lightx2v_xpu.attention.masks import block_list, block_map
from lightx2v_xpu.attention.op import attend, attention
from lightx2v_xpu.attention.paged import paged_attention
from lightx2v_xpu.backends import reference
from lightx2v_xpu.backends.contract import Call
from tests.attention.listener import Listener


def randn(*shape, dtype=torch.bfloat16, **options):
    return torch.randn(shape, dtype=dtype, **options)


Q, K = randn(2, 6, 12, 16), randn(2, 5, 4, 16)


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        (
            {"k": randn(2, 5, 5, 16), "v": randn(2, 5, 5, 16)},
            ValueError,
            r"12 query heads.*5 key heads.*\(2, 5, 5, 16\)",
        ),
        ({"v": randn(2, 7, 4, 16)}, ValueError, r"k \(2, 5, 4, 16\) and v \(2, 7, 4, 16\)"),
        ({"q": Q[:1]}, ValueError, r"batch size; got q \(1, 6"),
        ({"q": Q[..., :8]}, ValueError, r"head dim.*\(2, 6, 12, 8\)"),
        ({"q": Q[0]}, ValueError, r"got q \(6, 12, 16\)"),
        ({"q": [1.0]}, TypeError, "q must be a tensor; got list"),
        ({"v": K.half()}, TypeError, "torch.bfloat16 and torch.float16"),
        ({"q": Q.int(), "k": K.int(), "v": K.int()}, TypeError, "torch.int32"),
        ({"k": K.to("meta")}, ValueError, "cpu, meta and cpu"),
        ({"mask": torch.ones(5, 6, dtype=torch.bool)}, ValueError, r"\(5, 6\) does not broadcast.*\(2, 12, 6, 5\)"),
        ({"mask": torch.ones(1, 1, 1, 1, 5)}, ValueError, "does not broadcast"),
        ({"mask": torch.ones(5, dtype=torch.int64)}, TypeError, "torch.int64"),
        ({"mask": torch.ones(5, device="meta")}, ValueError, "got meta"),
        ({"scale": math.nan}, ValueError, "got nan"),
        ({"backend": "flash"}, ValueError, "xe, triton, cpu, torch; got 'flash'"),
        ({"tolerance": -0.1}, ValueError, "got -0.1"),
        ({"tolerance": math.nan}, ValueError, "got nan"),
        ({"tolerance": 1}, ValueError, "got 1"),
        ({"tolerance": "0.1"}, TypeError, "got '0.1'"),
        ({"grid": (1, 2, 4)}, ValueError, "holds 8 tokens, but q has 6"),
        ({"grid": (-1, -2, 3)}, ValueError, "positive"),
        ({"grid": (2, 3)}, ValueError, r"got \(2, 3\)"),
        ({"q": Q.float(), "k": K.float(), "v": K.float(), "backend": "cpu"}, TypeError, "not torch.float32"),
        ({"q": Q[..., :12], "k": K[..., :12], "v": K[..., :12], "backend": "cpu"}, ValueError, "not 12"),
    ],
)
def test_bad_input_is_named(changes, error, message):
    with pytest.raises(error, match=message):
        sdp(**{"q": Q, "k": K, "v": K, **changes})


def test_a_named_back_end_that_cannot_run_says_why():
    with (
        mock.patch("lightx2v_xpu.backends.cpu.CpuBackend.missing", return_value="no compiler"),
        pytest.raises(RuntimeError, match="'cpu' cannot run on cpu: no compiler"),
    ):
        sdp(Q, K, K, backend="cpu")


def test_what_no_kernel_takes_runs_on_pytorch_with_a_reason():
    site = Listener()
    q, k = Q.float(), K.float()
    out, _ = attend(q, k, k, state=site)
    torch.testing.assert_close(out, textbook(q, k, k, None, False)[0].float())
    assert site.outcomes[0][:2] == ("torch", "the kernels take float16 and bfloat16, not torch.float32")


@pytest.mark.parametrize("backend", [None, "cpu", "torch"])
@pytest.mark.parametrize(("batch", "queries", "keys"), [(0, 6, 5), (2, 0, 5), (2, 6, 0)])
def test_empty_calls(backend, batch, queries, keys):
    q, k = Q[:batch, :queries].clone().requires_grad_(), K[:batch, :keys]
    out, lse = sdp(q, k, k, return_lse=True, backend=backend)
    assert torch.equal(out, torch.zeros_like(q))
    assert torch.equal(lse, torch.full(q.shape[:3], -math.inf))
    assert torch.equal(torch.autograd.grad(out.sum(), q)[0], torch.zeros_like(q))


@pytest.mark.parametrize("backend", ["cpu", "torch"])
def test_autocast_changes_nothing(backend):
    q, k = Q.half(), K.half()
    with torch.autocast("cpu", torch.bfloat16):
        out = sdp(q, k, k, backend=backend)
    assert torch.equal(out, sdp(q, k, k, backend=backend))


def textbook(q, k, v, mask, causal):
    q, k, v = (x.double().repeat_interleave(q.shape[2] // x.shape[2], dim=2).transpose(1, 2) for x in (q, k, v))
    s = q @ k.mT * q.shape[-1] ** -0.5
    if mask is not None:
        s = s.masked_fill(~mask, -math.inf) if mask.dtype == torch.bool else s + mask
    if causal:
        s = s.masked_fill(~torch.ones(s.shape[2:], dtype=torch.bool).tril(), -math.inf)
    empty = s.isneginf().all(-1, keepdim=True)
    s = s.masked_fill(empty, 0)
    return (s.softmax(-1) * ~empty @ v).transpose(1, 2), (s.logsumexp(-1) * ~empty[..., 0]).transpose(1, 2)


@given(
    st.integers(1, 70),
    st.integers(2, 70),
    st.sampled_from([(1, 1), (4, 2), (3, 3)]),
    st.sampled_from(["none", "bool", "additive", "per key", "lowest"]),
    st.booleans(),
    st.sampled_from([("cpu", torch.bfloat16), ("cpu", torch.float16), ("torch", torch.float32)]),
)
def test_gradients(queries, keys, head_counts, kind, causal, route):
    backend, dtype = route
    heads, kv_heads = head_counts
    inputs = [randn(2, n, h, 16, dtype=dtype) for n, h in ((queries, heads), (keys, kv_heads), (keys, kv_heads))]
    mask = {
        "none": None,
        "bool": torch.rand(2, 1, queries, keys) < 0.5,
        "additive": torch.randn(heads, queries, keys) + (torch.rand(queries, 1) < 0.8).log(),
        "per key": torch.randn(keys),
        "lowest": torch.finfo(torch.float32).min * (torch.rand(queries, keys) < 0.9),
    }[kind]
    leaves = [x.requires_grad_() for x in (*inputs, mask) if x is not None and x.is_floating_point()]
    cotangents = randn(2, queries, heads, 16, dtype=dtype), torch.randn(2, queries, heads)
    if kind == "lowest":  # autograd's own logsumexp is wrong beside such values
        cotangents[1].zero_()
    with mock.patch.object(reference, "TILE_SCORES", 2000):
        found = torch.autograd.grad(
            sdp(*inputs, mask=mask, causal=causal, return_lse=True, backend=backend), leaves, cotangents
        )
    exact = torch.autograd.grad(textbook(*inputs, mask, causal), leaves, [x.double() for x in cotangents])
    for ours, truth in zip(found, exact, strict=True):
        assert ours.dtype == truth.dtype
        assert (ours.double() - truth).norm() <= 10 * torch.finfo(dtype).eps * (truth.double().norm() + 1) / (
            1 if backend == "torch" else 5
        )


def test_no_temporary_grows_with_the_square_of_the_length():
    class Largest(TorchDispatchMode):
        size = 0

        def __torch_dispatch__(self, func, types, args, kwargs):
            result = func(*args, **kwargs)
            if isinstance(result, torch.Tensor):
                self.size = max(self.size, result.untyped_storage().nbytes())
            return result

    from lightx2v_xpu.attention import exact
    from lightx2v_xpu.attention.backward import gradients

    q = randn(1, 2048, 1, 16)
    call = Call(q, q, q, 0.25, (torch.arange(2048) < 2000).expand(1, 1, 2048, 2048), causal=True)
    with mock.patch.object(reference, "TILE_SCORES", 2**16), Largest() as largest:
        for name in ("torch", "cpu"):
            out, lse = exact.run(name, call)
        gradients(call, out, lse, out, lse, None)
    assert 0 < largest.size < 2048 * 2048 / 4


@given(st.integers(1, 300), st.integers(1, 200), st.booleans(), st.booleans(), st.data())
def test_block_lists_say_what_the_mask_says(queries, keys, additive, causal, data):
    top, left = data.draw(st.integers(0, queries)), data.draw(st.integers(0, keys))
    allowed = torch.ones(queries, keys, dtype=torch.bool)
    allowed[top:, left : left + data.draw(st.integers(0, keys))] = False
    mask = allowed.float().log() if additive else allowed
    call = Call(randn(1, queries, 1, 8), randn(1, keys, 1, 8), None, 1.0, mask[None, None], causal)
    index, counts = block_list(block_map(call), call)[:2]
    for row, band in enumerate((allowed.tril() if causal else allowed).split(128)):
        blocks = band.split(64, dim=1)
        whole = [i for i, block in enumerate(blocks) if block.all() and block.shape[1] == 64]
        needed = {i for i, block in enumerate(blocks) if block.any()}
        first, total = counts[0, 0, row].tolist()
        listed = index[0, 0, row, :total].tolist()
        assert set(listed[:first]) <= set(whole)
        assert needed <= set(listed)
        if not causal:
            assert (listed[:first], set(listed)) == (whole, needed)


@pytest.mark.parametrize("training", [False, True])
def test_opcheck(training):
    q, k, mask = (x.clone().requires_grad_(training) for x in (Q, K, torch.randn(6, 5)))
    arguments = (q.transpose(0, 1).contiguous().transpose(0, 1), k, k + 1, mask, True, 0.3, 0.0, None, "cpu", None)
    assert set(torch.library.opcheck(attention, (*arguments, False, training)).values()) == {"SUCCESS"}


def test_one_graph_serves_every_length():
    graphs = []

    def keep(graph, _):
        graphs.append(graph)
        return graph

    def layer(q, k, mask):
        return sdp(q * 2, k, k, mask=mask, tolerance=0.05, grid=(1, 1, q.shape[1]), backend="cpu") + 1

    compiled = torch.compile(layer, fullgraph=True, dynamic=True, backend=keep)
    for length in (7, 19):
        inputs = randn(2, length, 4, 16), randn(2, length + 2, 4, 16), torch.rand(length + 2) < 0.8
        assert torch.equal(compiled(*inputs), layer(*inputs))
    assert len(graphs) == 1


PAGED = {
    "q": Q,
    "k_pages": randn(3, 64, 4, 16),
    "v_pages": randn(3, 64, 4, 16),
    "block_table": torch.tensor([[2, 0], [1, -1]]),
    "kv_lens": torch.tensor([100, 64]),
}


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"kv_lens": torch.tensor([100, 65])}, ValueError, r"block_table\[1, 1\] is -1, but there are 3 pages"),
        ({"block_table": torch.tensor([[3, 0], [1, 1]])}, ValueError, r"block_table\[0, 0\] is 3"),
        ({"kv_lens": torch.tensor([129, 1])}, ValueError, r"kv_lens\[0\] is 129.*128"),
        ({"kv_lens": torch.tensor([1, -1])}, ValueError, r"kv_lens\[1\] is -1"),
        ({"kv_lens": torch.tensor([1])}, ValueError, r"B = 2; got \(1,\)"),
        ({"kv_lens": [1, 1]}, TypeError, "got list"),
        ({"block_table": torch.zeros(2, 2)}, TypeError, "torch.float32"),
        ({"k_pages": randn(3, 48, 4, 16), "v_pages": randn(3, 48, 4, 16)}, ValueError, "multiple of 64; got 48"),
        ({"q": Q.clone().requires_grad_()}, ValueError, "no gradients"),
    ],
)
def test_bad_paged_input_is_named(changes, error, message):
    with pytest.raises(error, match=message):
        paged_sdp(**{**PAGED, **changes})


def test_an_empty_cache_gives_zeros():
    assert paged_sdp(**{**PAGED, "kv_lens": torch.tensor([0, 0])}).eq(0).all()


def test_paged_calls_compile():
    assert set(torch.library.opcheck(paged_attention, (*PAGED.values(), 0.3, "cpu")).values()) == {"SUCCESS"}
    assert torch.equal(torch.compile(paged_sdp, fullgraph=True, backend="aot_eager")(**PAGED), paged_sdp(**PAGED))
