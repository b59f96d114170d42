"""The one suite that every back end passes."""

from concurrent.futures import ThreadPoolExecutor
from functools import cache
from unittest import mock

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from lightx2v_xpu import paged_sdp
from lightx2v_xpu.attention import exact
from lightx2v_xpu.backends import reference
from lightx2v_xpu.backends.contract import KEY_BLOCK, QUERY_BLOCK, BlockList, Call, Scales, count_blocks
from tests.backends.targets import assert_accurate, relative_error


@pytest.fixture(params=["direct", "listed"])
def masking(request):
    """Small masked calls skip mask analysis; run each both ways."""
    least = 0 if request.param == "listed" else 2**62
    with mock.patch.dict(exact.ANALYSED_SCORES, cpu=least, gpu=least):
        yield


@pytest.mark.parametrize(("queries", "keys"), [(1, 1), (9, 9), (45, 45), (128, 256), (257, 193)])
def test_any_length(target, queries, keys):
    target.check(*target.qkv(queries, keys))


@pytest.mark.parametrize("dim", [8, 40, 72, 96, 112, 128, 200, 256])
def test_any_head_dim(target, dim):
    target.check(*target.qkv(37, 150, dim=dim))


@pytest.mark.parametrize("kv_heads", [1, 2])
def test_grouped_heads(target, kv_heads):
    target.check(*target.qkv(20, 70, batch=2, heads=4, kv_heads=kv_heads))


@pytest.mark.parametrize("scale", [0.0, -0.3, 1.0])
def test_any_scale(target, scale):
    q, k, v = target.qkv(70, 150)
    target.check(q, k, v, scale=scale)
    target.check(q, k, v, scale=scale, causal=True)


@pytest.mark.parametrize(("queries", "keys"), [(300, 300), (45, 200), (200, 45)])
def test_causal(target, masking, queries, keys):
    target.check(*target.qkv(queries, keys, heads=1), causal=True)


@pytest.mark.parametrize("additive", [False, True])
def test_masked_keys_leave_no_trace(target, masking, additive):
    q, k, v = target.qkv(45, 330)
    allowed = torch.ones(330, dtype=torch.bool, device=target.device)
    allowed[60:200] = allowed[-3] = False
    v[:, ~allowed] = 1e4
    assert target.check(q, k, v, mask=allowed.to(q.dtype).log() if additive else allowed).abs().max() < 5


@pytest.mark.parametrize("pattern", [[0, 0, 1, 1], [1, 0, 1, 0]])
@pytest.mark.parametrize("run", [1, KEY_BLOCK])
def test_mask_need_not_be_a_prefix(target, masking, pattern, run):
    mask = torch.tensor(pattern, dtype=torch.bool, device=target.device).repeat_interleave(run)
    target.check(*target.qkv(9, len(mask)), mask=mask)


def test_key_mask_is_not_applied_to_queries(target, masking):
    mask = (torch.arange(11) < torch.tensor([[4], [9]]))[:, None, None].to(target.device)
    assert target.check(*target.qkv(45, 11, batch=2), mask=mask).ne(0).any(-1).all()


@pytest.mark.parametrize("additive", [False, True])
def test_rows_with_no_allowed_key_are_zero(target, masking, additive):
    q, k, v = target.qkv(140, 130, heads=1)
    mask = torch.ones(140, 130, dtype=torch.bool, device=target.device)
    mask[7] = mask[QUERY_BLOCK:] = False
    out = target.check(q, k, v, mask=mask.to(q.dtype).log() if additive else mask)
    assert out[:, 7].eq(0).all()
    assert out[:, QUERY_BLOCK:].eq(0).all()


@pytest.mark.parametrize("lowest", [False, True])
def test_rows_under_a_finite_mask_still_attend(target, masking, lowest):
    q, k, v = target.qkv(20, 130)
    mask = q.new_zeros(20, 130)
    mask[3] = mask[:, 100:] = torch.finfo(q.dtype).min if lowest else -9984
    assert target.check(q, k, v, mask=mask)[:, 3].ne(0).any()


def test_long_flat_rows_neither_stall_nor_overflow(target):
    for keys, value in ((75_600, 1), (32_768, 4)):
        q, k, v = target.qkv(1, keys, heads=1)
        assert target.sdp(q.zero_(), k, v.fill_(value)).eq(value).all()


def test_values_use_the_whole_range_of_the_dtype(target):
    q, k, v = target.qkv(45, 200)
    target.check(q, k, v * (1e6 if target.dtype == torch.bfloat16 else 1e4))


HARD_SCORES = ["hundreds", "largest last", "largest first", "rising", "very negative", "peaked"]


@pytest.mark.parametrize("case", HARD_SCORES)
def test_hard_scores(target, case):
    q, k, v = target.qkv(40, 450, heads=1)
    q[..., 0] = 8  # so channel 0 of a key adds to its score, one for one
    if case in ("hundreds", "peaked"):
        q *= 100 if case == "hundreds" else 6
    elif case == "largest last":
        k[:, 380, :, 0], k[:, -1, :, 0] = 300, 301
    elif case == "largest first":
        k[:, 0, :, 0] = 300
    elif case == "rising":
        k[0, :, 0, 0] = torch.linspace(0, 80, 450)
    else:
        k[..., 0] = -600
    target.check(q, k, v)


def test_a_sink_key_does_not_drown_the_many_small_ones(target):
    q, k, v = target.qkv(4, 8192, heads=1)
    q[..., 0], k[:, 0, :, 0] = 8, 9
    target.check(q, k, v + 1)


def test_nan_is_passed_on_and_stays_in_its_row(target):
    q, k, v = target.qkv(20, 200, heads=1)
    q[:, 5, :, 1] = torch.nan
    assert target.sdp(q, k, v).isnan().any(-1).flatten().nonzero().flatten().tolist() == [5]


@pytest.mark.parametrize(("queries", "keys", "dim"), [(9, 9, 72), (1001, 503, 64)])
def test_nothing_outside_a_view_is_read(target, queries, keys, dim):
    def surrounded(x):
        buffer = x.new_full((1, x.shape[1] + 140, 2, 192), torch.nan)
        return buffer[:, 3 : 3 + x.shape[1], 1:, 32 : 32 + dim].copy_(x)

    target.check(*map(surrounded, target.qkv(queries, keys, heads=1, dim=dim)))


def test_every_output_element_is_written(target):
    target.check(*target.qkv(4096, 16, heads=1))


@pytest.mark.parametrize("far", ["batch", "tokens", "heads"])
def test_offsets_past_32_bits(target, far):
    """The buffer is 4 GB of address space, of which only the rows in use are touched."""
    axis = ("batch", "tokens", "heads").index(far)
    try:
        buffer = torch.empty(2**31 + 2**20, dtype=target.dtype, device=target.device)
    except RuntimeError:
        if target.device.type != "xpu":
            raise
        pytest.skip("some Arc cards refuse one allocation over 4 GB")
    strides = [4096, 512, 64, 1]
    strides[axis] = 2**30 + 2**14
    views = (buffer.as_strided((3, 3, 3, 64), strides, offset) for offset in (0, 2**15, 2**16))
    target.check(*(view.copy_(target.randn(3, 3, 3, 64)) for view in views))


def test_samples_are_independent_and_results_repeat(target):
    q, k, v = target.qkv(45, 150, batch=2)
    before = target.sdp(q, k, v)
    for x in (q, k, v):
        x[1] *= 3
    after = target.sdp(q, k, v)
    assert torch.equal(after[0], before[0])
    assert not torch.equal(after[1], before[1])


def test_threads_do_not_disturb_each_other(target):
    if target.backend.name == "triton" and target.device.type == "cpu":
        pytest.skip("Triton's interpreter is not thread-safe")
    calls = [Call(*target.qkv(40 + n, 200 - n), scale=0.1) for n in range(4)]
    alone = [target.backend.run(call).out for call in calls]
    with ThreadPoolExecutor(4) as pool:
        together = list(pool.map(target.backend.run, calls))
    assert all(torch.equal(a, b.out) for a, b in zip(alone, together, strict=True))


LAYOUTS = {
    "plain": lambda x: x,
    "heads first": lambda x: x.transpose(1, 2).contiguous().transpose(1, 2),
    "channels first": lambda x: x.transpose(1, 3).contiguous().transpose(1, 3),
    "fused projection": lambda x: torch.stack((x, x, x), dim=2)[:, :, 1],
    "odd offset": lambda x: torch.cat((x.new_zeros(1), x.flatten()))[1:].view(x.shape),
    "odd pitch": lambda x: torch.cat((x, x[..., :3]), dim=-1)[..., :-3],
    "shared by the batch": lambda x: x[:1].expand(x.shape),
    "shared by the tokens": lambda x: x[:, :1].expand(x.shape),
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_any_layout(target, layout):
    target.check(*map(LAYOUTS[layout], target.qkv(19, 70, batch=2)))


@settings(max_examples=10)
@given(data=st.data())
def test_random_shapes_strides_and_masks(target, masking, data):
    draw = data.draw
    torch.manual_seed(draw(st.integers(0, 2**31)))
    batch, kv_heads, group = (draw(st.integers(1, 2)) for _ in range(3))
    queries, keys = draw(st.integers(1, 150)), draw(st.integers(1, 260))
    dim = draw(st.sampled_from([64, 128]))
    inputs = target.qkv(queries, keys, batch=batch, heads=kv_heads * group, kv_heads=kv_heads, dim=dim)
    q, k, v = (LAYOUTS[draw(st.sampled_from(list(LAYOUTS)))](x) for x in inputs)
    shape = [draw(st.sampled_from([n, 1])) for n in (batch, kv_heads * group, queries, keys)]
    allowed = torch.rand(shape, device=target.device) < draw(st.sampled_from([0.7, 0.05, 0.999]))
    if draw(st.booleans()):
        allowed = allowed.mT.contiguous().mT
    bias = torch.randn(shape, device=target.device) + allowed.log()
    mask = draw(st.sampled_from([allowed, bias.to(q.dtype), bias, None]))
    target.check(q, k, v, mask=mask, causal=draw(st.booleans()))


def random_blocks(q, keys):
    """Lists in any order, of any length from none up, with rubbish in the unused entries."""
    batch, queries, heads, _ = q.shape
    shape = (batch, heads, count_blocks(queries, QUERY_BLOCK))
    full = keys // KEY_BLOCK
    index = torch.cat((torch.rand(*shape, full).argsort(), torch.zeros(*shape, 1, dtype=torch.long)), dim=-1)
    whole = torch.randint(full + 1, (*shape, 1))
    total = whole + torch.randint(2, whole.shape)
    whole[0, 0, 0] = total[0, 0, 0] = 0
    index = index.scatter(-1, whole, full).masked_fill(torch.arange(full + 1) >= total, 2**30)
    return BlockList(index.int().to(q.device), torch.cat((whole, total), dim=-1).int().to(q.device))


def assert_matches_reference(target, call):
    with target.installed():
        out, lse = target.backend.run(call)
    on_host = torch.utils._pytree.tree_map_only(torch.Tensor, torch.Tensor.cpu, call)
    exact_out, exact_lse = reference.attend(on_host, torch.float64)
    eps = torch.finfo(target.dtype).eps
    assert relative_error(out, exact_out) <= eps
    torch.testing.assert_close(lse.cpu().double(), exact_lse, atol=eps, rtol=1e-5)


@pytest.mark.parametrize("dim", [64, 128])
def test_block_lists(target, dim):
    q, k, v = target.qkv(140, 330, batch=2, kv_heads=1, dim=dim)
    assert_matches_reference(target, Call(q, k, v, 0.2, blocks=random_blocks(q, 330)))


@pytest.mark.parametrize(("dim", "listed"), [(64, False), (72, True), (128, True)])
def test_int8_queries_and_keys(target, dim, listed):
    if not target.backend.takes_int8(target.device):
        pytest.skip("this back end does not take int8")
    q, k, v = target.qkv(140, 330, batch=2, kv_heads=1, dim=dim)
    q, k = ((x * 40).clamp(-127, 127).round().to(torch.int8) for x in (q, k))
    scales = Scales(*((torch.rand(shape, device=q.device) + 0.5) / 40 for shape in ((2, 2, 140), (2, 1, 6))))
    blocks = random_blocks(q, 330) if listed else None
    assert_matches_reference(target, Call(q, k, v, 0.2, blocks=blocks, scales=scales))


@pytest.mark.parametrize("page_size", [64, 192])
def test_paged_keys_equal_gathered_keys(target, page_size):
    q = target.randn(4, 21, 2, 64)
    k_pages, v_pages = target.randn(6, page_size, 1, 64), target.randn(6, page_size, 1, 64)
    table = torch.tensor([[4, 0, 2], [4, 1, -7], [99, 99, 99], [0, 0, 3]])
    lengths = torch.tensor([3 * page_size - 5, 2 * page_size, 0, page_size + 1])
    for pages in (k_pages, v_pages):
        pages[2, -5:] = pages[3] = pages[5] = torch.nan
    with target.installed():
        out, lse = paged_sdp(q, k_pages, v_pages, table, lengths, return_lse=True, backend=target.backend.name)
    assert out[2].eq(0).all()
    assert lse[2].isneginf().all()
    for b in (0, 1, 3):
        used = table[b, : count_blocks(int(lengths[b]), page_size)]
        k, v = (pages[used].flatten(0, 1)[None, : lengths[b]] for pages in (k_pages, v_pages))
        assert_accurate(out[b, None], lse[b, None], q[b, None], k, v)


@cache
def real_tensors():
    from tests.dinov2 import attention_inputs

    layers = attention_inputs(pixels=224)
    return [layers[i] for i in (0, 5, 11)]


def test_real_tensors(target):
    for layer in real_tensors():
        target.check(*(x[:, :, :2].to(target.device, target.dtype) for x in layer))
