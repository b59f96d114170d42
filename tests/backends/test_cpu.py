"""What is particular to the CPU kernel. test_kernels.py holds it to the contract."""

import ctypes
import mmap
import os
import platform
import shutil
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from unittest import mock

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.profiler import ProfilerActivity, profile

from lightx2v_xpu.backends import cpu, reference
from lightx2v_xpu.backends.contract import DTYPES, KEY_BLOCK, QUERY_BLOCK, BlockList, Call, Scales, count_blocks
from lightx2v_xpu.backends.cpu import ISAS, CpuBackend
from tests.backends.targets import relative_error
from tools.cpu import testbuild

CPU = torch.device("cpu")
X86_LINUX = sys.platform == "linux" and platform.machine() == "x86_64"
linux_only = pytest.mark.skipif(not X86_LINUX, reason="needs Linux on x86-64")
built_only = pytest.mark.skipif(CpuBackend().missing(CPU) is not None, reason="the CPU kernel is missing")


@pytest.fixture(scope="module", params=ISAS)
def backend(request, tmp_path_factory):
    """Each instruction set; AMX in software where the processor has all but the tiles."""
    backend = CpuBackend(request.param)
    if request.param == "amx" and X86_LINUX and backend.missing(CPU) and not CpuBackend("avx512bf16").missing(CPU):
        with mock.patch.object(cpu, "LIBRARY", testbuild.build(tmp_path_factory.mktemp("amx"))):
            return CpuBackend("amx")
    if reason := backend.missing(CPU):
        pytest.skip(reason)
    return backend


@contextmanager
def threads(count):
    before = torch.get_num_threads()
    torch.set_num_threads(count)
    try:
        yield
    finally:
        torch.set_num_threads(before)


def dense(queries, keys, *, batch=1, heads=1, kv_heads=None, dim=64, dtype=torch.bfloat16):
    k, v = torch.randn(2, batch, keys, kv_heads or heads, dim).to(dtype)
    return Call(torch.randn(batch, queries, heads, dim).to(dtype), k, v, dim**-0.5)


def same_list(call, index, whole, key_end=None):
    lists = (len(call.q), call.q.shape[2], count_blocks(call.q.shape[1], QUERY_BLOCK), -1)
    index, counts = (torch.tensor(x, dtype=torch.int32).expand(lists) for x in (index, [whole, len(index)]))
    return call._replace(blocks=BlockList(index, counts, key_end and torch.tensor(key_end, dtype=torch.int32)))


def assert_right(result, call):
    out, lse = reference.attend(call, torch.float64)
    assert relative_error(result.out, out) <= torch.finfo(call.v.dtype).eps
    torch.testing.assert_close(result.lse.double(), lse, atol=3e-4, rtol=1e-5)


def identical(a, b):
    return torch.equal(a.out, b.out) and torch.equal(a.lse, b.lse)


@pytest.mark.skipif(not (X86_LINUX and shutil.which("g++")), reason="the kernel is optional without a compiler")
def test_the_kernel_was_built():
    assert cpu.LIBRARY.exists(), "the kernel did not compile; `pip install -v -e .` shows why"
    assert CpuBackend("avx2").missing(CPU) in (None, "this processor or its operating system lacks avx2")


@linux_only
@built_only
def test_instruction_sets_agree_with_the_operating_system():
    flags = set(Path("/proc/cpuinfo").read_text().split())
    needs = {
        "avx2": {"avx2", "fma", "f16c"},
        "avx512": {"avx512f", "avx512dq", "avx512bw", "avx512vl"},
        "avx512bf16": {"avx512_bf16", "avx512_vnni"},
    }
    for isa, features in needs.items():
        assert (CpuBackend(isa).missing(CPU) is None) == (features <= flags)
    assert cpu._load(cpu.LIBRARY).lightx2v_is_intel() == ("GenuineIntel" in flags)


@built_only
@pytest.mark.parametrize(
    ("last", "intel", "chosen"),
    [("avx2", True, "avx2"), ("avx512bf16", False, "avx512bf16"), ("avx512bf16", True, "avx512"), ("amx", True, "amx")],
)
def test_the_fastest_instruction_set_is_chosen(last, intel, chosen):
    library = mock.Mock(lightx2v_supports=lambda isa: isa <= ISAS.index(last), lightx2v_is_intel=lambda: intel)
    with mock.patch.object(cpu, "_load", return_value=library):
        assert CpuBackend().describe(CPU) == chosen


@linux_only
def test_a_library_that_lacks_a_function_asks_for_a_rebuild(monkeypatch):
    monkeypatch.setattr(cpu, "LIBRARY", Path(torch._C.__file__))
    assert "reinstall" in CpuBackend().missing(CPU)


@pytest.mark.parametrize(
    ("machine", "content", "reason"),
    [("arm64", None, "x86-64.*arm64"), ("AMD64", None, "not built.*compiler"), ("x86_64", b"junk", "does not load")],
)
def test_a_missing_kernel_says_why(tmp_path, monkeypatch, machine, content, reason):
    monkeypatch.setattr(platform, "machine", lambda: machine)
    monkeypatch.setattr(cpu, "LIBRARY", tmp_path / "kernel.so")
    if content:
        cpu.LIBRARY.write_bytes(content)
    backend = CpuBackend()
    assert not backend.takes_int8(CPU)
    with pytest.raises(RuntimeError, match=reason) as error:
        backend.run(dense(1, 1))
    assert backend.missing(CPU) == str(error.value)


@built_only
def test_what_cannot_run_is_refused():
    with pytest.raises(ValueError, match="sse2"):
        CpuBackend("sse2")
    assert "meta" in CpuBackend().missing(torch.device("meta"))
    with pytest.raises(ValueError, match="avx2 kernel does not take int8"):
        CpuBackend("avx2").run(dense(1, 1)._replace(scales=Scales(torch.ones(1, 1, 1), torch.ones(1, 1, 1))))


@st.composite
def calls(draw, int8):
    """Every feature of the contract at once, with scores wide enough to move the shift mid-row."""
    torch.manual_seed(draw(st.integers(0, 2**31)))
    batch, kv_heads, group = (draw(st.integers(1, 2)) for _ in range(3))
    heads = kv_heads * group
    queries, keys = (int(torch.randint(1, most, ())) for most in (400, 700))
    dim, dtype = draw(st.sampled_from([72, 8, 24, 64, 128, 248])), draw(st.sampled_from(DTYPES[::-1]))
    call = dense(queries, keys, batch=batch, heads=heads, kv_heads=kv_heads, dim=dim, dtype=dtype)
    call = call._replace(scale=call.scale * draw(st.sampled_from([10, 1, -4])))
    blocks = count_blocks(keys, KEY_BLOCK)
    if int8 and draw(st.booleans()):
        q, k = ((x * 50).clamp(-128, 127).to(torch.int8) for x in call[:2])
        scales = ((torch.rand(shape) + 0.5) / 50 for shape in ((batch, heads, queries), (batch, kv_heads, blocks)))
        call = call._replace(q=q, k=k, scales=Scales(*scales))
    whole = keys // KEY_BLOCK
    if draw(st.booleans()):
        allowed = torch.rand(draw(st.sampled_from([queries, 1])), keys) < 0.6
        mask = draw(st.sampled_from([allowed, (allowed.log() + torch.randn(keys)).to(dtype), None]))
        mask = None if mask is None else mask.expand(batch, heads, queries, keys)
        call, whole = call._replace(mask=mask, causal=draw(st.booleans())), 0
    if draw(st.booleans()):
        shape = (batch, heads, count_blocks(queries, QUERY_BLOCK))
        counts = torch.randint(10, (*shape, 2)).sort().values
        counts[..., 0] *= whole > 0
        is_whole = torch.arange(9) < counts[..., :1]
        index = torch.where(is_whole, torch.randint(max(whole, 1), (*shape, 9)), torch.randint(blocks, (*shape, 9)))
        call = call._replace(blocks=BlockList(index.int(), counts.int(), torch.randint(keys + 1, (batch,)).int()))
    return call


@settings(max_examples=40)
@given(data=st.data())
def test_any_call_is_right(backend, data):
    call = data.draw(calls(backend.takes_int8(CPU)))
    result = backend.run(call)
    assert_right(result, call)
    assert torch.equal(backend.run(call._replace(need_lse=False)).out, result.out)


@pytest.mark.parametrize(
    "shape",
    [
        {"queries": 700, "keys": 900},  # the threads share one head
        {"queries": 260, "keys": 330, "heads": 12, "kv_heads": 6},  # heads take turns in the packed memory
        {"queries": 17, "keys": 70, "batch": 40, "heads": 8, "kv_heads": 4},  # each thread takes runs of heads
    ],
)
@pytest.mark.parametrize("causal", [False, True])
def test_the_thread_count_does_not_change_a_bit(backend, shape, causal):
    call = dense(**shape)._replace(scale=1.0, causal=causal)
    results = []
    for count in (1, 3, 7):
        with threads(count):
            results.append(backend.run(call))
    with threads(4), mock.patch.object(cpu, "_parallel_for", return_value=0):  # as before torch 2.10
        results.append(backend.run(call))
    assert_right(results[0], call)
    assert all(identical(result, results[0]) for result in results[1:])


def test_python_threads_each_run_a_team(backend):
    work = [dense(300 + n, 400 - n, heads=3) for n in range(6)]
    with threads(3), ThreadPoolExecutor(3) as pool:
        assert all(map(identical, list(pool.map(backend.run, work)), map(backend.run, work)))


@linux_only
@built_only
def test_it_runs_on_torchs_own_threads():
    def thread_ids():
        return set(os.listdir("/proc/self/task"))  # noqa: PTH208

    def fresh_threads():
        before = thread_ids()
        call = dense(512, 512, heads=4)  # large enough for torch to start its team
        of_torch = thread_ids() - before
        CpuBackend().run(call)
        return of_torch, thread_ids() - before

    with threads(3), ThreadPoolExecutor(1) as pool:  # a new thread has no team yet
        of_torch, of_both = pool.submit(fresh_threads).result()
    assert len(of_torch) >= 2
    assert of_both == of_torch


def test_denormals_work_afterwards(backend):
    backend.run(dense(1, 1))
    assert torch.tensor(1e-30) * 1e-10 > 0


def fenced(x, unreadable=()):
    """A copy of `x` that ends where an unreadable page starts. Ranges of its bytes can be made unreadable too."""
    size = count_blocks(x.nbytes, mmap.PAGESIZE) * mmap.PAGESIZE
    memory = torch.frombuffer(mmap.mmap(-1, size + mmap.PAGESIZE), dtype=torch.uint8)
    copy = memory[size - x.nbytes : size].view(x.dtype).view(x.shape).copy_(x)
    for start, length in ((x.nbytes, mmap.PAGESIZE), *unreadable):
        assert ctypes.CDLL(None).mprotect(ctypes.c_void_p(copy.data_ptr() + start), ctypes.c_size_t(length), 0) == 0
    return copy


@linux_only
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("dim", [8, 72])
def test_nothing_past_the_end_of_a_tensor_is_read(backend, dtype, dim):
    """The sanitizers do not see masked vector loads; a page fault does."""
    call = dense(19, 77, dim=dim, dtype=dtype)._replace(mask=torch.rand(1, 1, 19, 77) < 0.8)
    tight = call._replace(**{name: fenced(getattr(call, name)) for name in ("q", "k", "v", "mask")})
    assert_right(backend.run(tight), call)


@linux_only
def test_blocks_that_no_list_names_are_never_read(backend):
    call = same_list(dense(200, 6 * KEY_BLOCK), [4, 1, 4], whole=2, key_end=[4 * KEY_BLOCK + 9])
    block = call.k.nbytes // 6
    unnamed = [(i * block, block) for i in (0, 2, 3, 5)]
    assert_right(backend.run(call._replace(k=fenced(call.k, unnamed), v=fenced(call.v, unnamed))), call)


def extra_bytes(backend, call):
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as profiler:
        out, lse = backend.run(call)
    return sum(max(event.self_cpu_memory_usage, 0) for event in profiler.events()) - out.nbytes - lse.nbytes


@pytest.mark.parametrize("dtype", DTYPES)
def test_extra_memory_is_at_most_the_keys_and_values_in_use(backend, dtype):
    one_head, many_heads = dense(64, 4096, dtype=dtype), dense(64, 4096, heads=8, dtype=dtype)
    head = 2 * one_head.k.nbytes
    with threads(2):
        assert 0 < extra_bytes(backend, one_head) <= head
        assert extra_bytes(backend, many_heads) <= 2 * head
        assert extra_bytes(backend, same_list(one_head, [60, 3, 17], whole=3)) <= head / 16
