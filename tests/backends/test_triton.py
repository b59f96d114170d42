"""What the shared suite cannot reach on Triton's interpreter, which runs only fp16 and the processor's tiling."""

import os
import subprocess
import sys
from unittest import mock

import pytest
import torch

from lightx2v_xpu import backends
from lightx2v_xpu.backends.contract import QUERY_BLOCK, BlockList, Call
from lightx2v_xpu.backends.triton import attention as triton
from lightx2v_xpu.backends.triton.gpu import Gpu
from tests.backends import test_kernels as suite
from tests.backends.targets import CPU, GPU, Target


@pytest.fixture
def target():
    found = Target(backends.get("triton"), GPU or CPU, torch.float16)
    if reason := found.backend.missing(found.device):
        pytest.skip(reason)
    return found


@pytest.fixture
def fixed_shift():
    with mock.patch.object(triton, "FIXED_SHIFT_DTYPES", (torch.float16,)):
        yield


@pytest.mark.parametrize("case", suite.HARD_SCORES)
def test_the_fixed_shift_is_redone_when_it_fails(target, fixed_shift, case):
    suite.test_hard_scores(target, case)


@pytest.mark.parametrize("case", suite.HARD_SCORES)
def test_a_second_launch_takes_the_tiles_that_would_overflow(target, fixed_shift, case):
    with mock.patch.object(triton, "LONG", 0):
        suite.test_hard_scores(target, case)


def test_steep_scores_in_one_head_with_block_lists_and_int8(target, fixed_shift):
    q, k, v = target.qkv(200, 300)
    q[:, :, 1] *= 30
    with mock.patch.object(triton, "LONG", 0):
        target.check(q, k, v)
        suite.test_int8_queries_and_keys(target, 64, listed=True)


def test_the_fixed_shift_under_block_lists_and_int8(target, fixed_shift):
    suite.test_block_lists(target, 64)
    suite.test_int8_queries_and_keys(target, 128, listed=True)


def as_on(family, target):
    if target.device != CPU:
        pytest.skip("a GPU runs its own tiles")
    return mock.patch.object(triton, "gpu", return_value=Gpu(family, 1e12, {}))


@pytest.mark.parametrize("dim", [64, 128])
@pytest.mark.parametrize("family", ["hopper", "xmx", "other"])
def test_the_tilings_of_gpus(target, family, dim):
    with as_on(family, target):
        for queries, keys in ((300, 290), (20, 17), (49, 64)):
            target.check(*target.qkv(queries, keys, heads=1, dim=dim))
            target.check(*target.qkv(queries, keys, heads=1, dim=dim), causal=True)
        suite.test_block_lists(target, dim)
        suite.test_int8_queries_and_keys(target, dim, listed=True)


@pytest.mark.parametrize("family", ["hopper", "xmx"])
def test_a_tile_spans_query_blocks_that_share_a_list(target, family):
    q, k, v = target.qkv(300, 330, heads=2, dim=128)
    index, counts = (x[:, :, 1:2].expand(-1, -1, 3, -1) for x in suite.random_blocks(q, 330)[:2])
    call = Call(q, k, v, 0.1, blocks=BlockList(index, counts))
    assert triton.tiling(call, 128, family).rows > QUERY_BLOCK
    with as_on(family, target):
        suite.assert_matches_reference(target, call)


@pytest.mark.parametrize("half", [slice(0, 128), slice(128, 256)])
def test_an_overflow_in_either_part_of_a_tile_is_redone(target, fixed_shift, half):
    q, k, v = target.qkv(256, 200, heads=1, dim=128)
    q[:, half, :, 0], k[:, 100, :, 0] = 20, 20
    with as_on("hopper", target):
        target.check(q, k, v)


def test_the_order_of_heads_changes_no_value(target):
    q, k, v = target.qkv(140, 200, heads=3)
    call = Call(q, k, v, 0.1, blocks=suite.random_blocks(q, 200))
    reordered = call._replace(blocks=call.blocks._replace(head_order=torch.tensor([2, 0, 1], device=q.device)))
    with target.installed():
        assert all(map(torch.equal, target.backend.run(call), target.backend.run(reordered)))


@pytest.mark.parametrize(("capability", "family", "kilobytes"), [(90, "hopper", 227), (86, "other", 99)])
def test_the_kernels_compile_and_fit_shared_memory(capability, family, kilobytes):
    """The interpreter accepts much that the compiler does not."""
    pytest.importorskip("triton.backends.nvidia")
    command = [sys.executable, "-m", "tests.backends.compile_triton", str(capability), family]
    sizes = subprocess.check_output(command, env=os.environ | {"TRITON_INTERPRET": "0"}, text=True).split()
    assert len(sizes) == 17
    assert max(map(int, sizes)) <= kilobytes * 1024


def test_a_long_call_is_split_into_launches(target):
    call = Call(*target.qkv(300, 130, batch=2), scale=0.1)
    whole = target.backend.run(call)
    with (
        mock.patch.object(triton, "gpu", return_value=triton.gpu(target.device)._replace(launch_flops=2e7)),
        mock.patch.object(triton, "launch", wraps=triton.launch) as launches,
        target.installed(),
    ):
        split = target.backend.run(call)
    assert launches.call_count > 2
    assert torch.equal(split.out, whole.out)
    assert torch.equal(split.lse, whole.lse)
