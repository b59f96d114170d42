import json
import logging
import math
import multiprocessing
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta
from unittest import mock

import pytest
import torch
import torch.distributed as dist

from lightx2v_xpu import sdp
from lightx2v_xpu.attention import dispatch
from lightx2v_xpu.attention.dispatch import block_list_backend
from lightx2v_xpu.attention.dispatch.check import ATTENTION, CANDIDATES
from lightx2v_xpu.backends import reference
from lightx2v_xpu.choice import follow, ranks, store
from lightx2v_xpu.choice import machine as facts
from tests.choice import fakes
from tests.choice.fakes import Absent, Altered, Raising, Right, machine, make_call

CALL = make_call()
REAL = dict(CANDIDATES)


def chosen(call=CALL):
    return dispatch.choose(call)


def assert_sdp_is_right():
    torch.testing.assert_close(sdp(*CALL[:3]).double(), reference.attend(CALL, torch.float64).out, atol=2e-3, rtol=0)


@pytest.mark.parametrize(("xe", "triton", "winner"), [(2, 1.5, "xe"), (1.5, 2, "triton"), (1.02, 0.3, "torch")])
def test_the_fastest_wins_and_pytorch_wins_ties(tmp_path, xe, triton, winner):
    with machine(tmp_path, xe=Right(xe), triton=Right(triton)):
        assert chosen()[0] == winner


@pytest.mark.parametrize(
    ("kernel", "why"),
    [
        (fakes.doubled(), "wrong values"),
        (Raising(RuntimeError("no dpas")), "raised RuntimeError: no dpas"),
        (Right(speed=0.5), "no faster"),
        (Absent(), "install the driver"),
    ],
    ids=["wrong", "raising", "slow", "absent"],
)
def test_a_bad_kernel_is_passed_over(tmp_path, kernel, why):
    with machine(tmp_path, xe=kernel, triton=Right()):
        assert_sdp_is_right()
        assert chosen() == ("triton", None)
    with machine(tmp_path, xe=kernel):
        assert_sdp_is_right()
        assert chosen()[0] == "torch"
        assert why in chosen()[1]


def test_a_transform_neither_reaches_a_kernel_nor_is_held_against_it(tmp_path):
    with machine(tmp_path, xe=(kernel := Right())):
        answers = []
        torch.vmap(lambda x: answers.append(chosen()) or x)(torch.ones(1))
        with torch.autograd.forward_ad.dual_level():
            answers.append(chosen())
        assert ([name for name, _ in answers], kernel.calls) == (["torch", "torch"], 0)
        assert chosen() == ("xe", None)


def test_triton_is_no_candidate_on_an_intel_gpu_that_xe_serves(tmp_path):
    for xe, names in ((Right(), ["xe"]), (Absent(), ["xe", "triton"])):
        with machine(tmp_path, xe=xe, triton=Right()):
            assert list(ATTENTION.kernels(torch.device("xpu"))) == names


def test_a_kernel_that_is_wrong_only_at_the_users_size_is_caught(tmp_path):
    def first_3000_keys(call):
        return call._replace(k=call.k[:, :3000], v=call.v[:, :3000])

    with machine(tmp_path, xe=Altered(call=first_3000_keys)):
        assert chosen() == ("xe", None)
        assert "wrong values" in chosen(make_call(40, 4000))[1]


def test_a_kernel_that_is_wrong_with_masks_still_serves_plain_calls(tmp_path):
    with machine(tmp_path, xe=Altered(call=lambda call: call._replace(mask=None))):
        assert "wrong values" in chosen(make_call(mask=torch.ones(50, dtype=torch.bool)))[1]
        assert chosen() == ("xe", None)


def test_pytorch_is_checked_too(tmp_path):
    with machine(tmp_path, xe=Right(speed=0.5), torch=fakes.doubled()):
        assert chosen() == ("xe", None)


def test_block_lists_go_to_the_fastest_kernel_that_reads_them_rightly(tmp_path):
    wrong_scales = Altered(call=lambda call: call._replace(scales=None))
    with (
        machine(tmp_path, xe=wrong_scales, triton=Right(0.5)),
        mock.patch.object(dispatch, "typical", return_value=CALL),
    ):
        assert block_list_backend(CALL, int8=False) == "xe"
        assert block_list_backend(CALL) == "triton"
    with machine(tmp_path, xe=Altered(call=lambda call: call._replace(blocks=None))):
        assert block_list_backend(CALL) is None


def test_the_twin_and_the_interpreter_are_never_chosen(tmp_path):
    with machine(tmp_path, cpu=Right(0.5), xe=Right(9), triton=Right(9)), mock.patch.dict(CANDIDATES, REAL):
        assert (chosen()[0], block_list_backend(CALL)) == ("torch", "cpu")


def test_a_known_class_runs_nothing_and_reads_no_file(tmp_path):
    with machine(tmp_path, xe=(kernel := Right())):
        chosen()
        kernel.calls = 0
        with mock.patch.object(store.Store, "read", side_effect=AssertionError):
            assert chosen(make_call(39, 52)) == ("xe", None)
    assert kernel.calls == 0


def test_a_new_class_is_timed_but_not_checked_again(tmp_path, caplog):
    with machine(tmp_path, xe=Right()), caplog.at_level(logging.INFO, "lightx2v_xpu"):
        chosen()
        chosen(make_call(200, 77))
    assert [message.split()[0] for message in caplog.messages] == ["Checking", "Timing", "Timing"]


def test_the_saved_choice_does_not_flip(tmp_path):
    with machine(tmp_path, xe=Right(2)):
        assert chosen()[0] == "xe"
    with machine(tmp_path, xe=(now_slow := Right(0.5))):
        assert chosen()[0] == "xe"
        assert now_slow.calls == 0


@pytest.mark.parametrize(
    "change",
    [
        mock.patch.object(facts, "hardware", return_value={"name": "another", "driver": "2"}),
        mock.patch.object(facts, "__version__", "99"),
        mock.patch.object(torch, "__version__", "99"),
        mock.patch.object(store, "_code_digest", return_value="rebuilt"),
    ],
    ids=["device", "package", "torch", "kernels"],
)
def test_other_hardware_or_software_is_measured_afresh(tmp_path, change):
    with machine(tmp_path, xe=Right(2)):
        chosen()
    with machine(tmp_path, xe=Right(0.5)), change:
        assert chosen()[0] == "torch"


def with_entries(value):
    def damage(text):
        content = json.loads(text)
        return json.dumps(content | {"entries": value(content["entries"])}).encode()

    return damage


DAMAGE = {
    "empty": lambda text: b"",
    "cut short": lambda text: text[:-30],
    "binary": lambda text: b"\xff\x00\xfe" * 99,
    "a list": lambda text: b"[1]",
    "no table": with_entries(lambda entries: 7),
    "not text": with_entries(lambda entries: dict.fromkeys(entries, 7)),
    "garbled": with_entries(lambda entries: dict.fromkeys(entries, "xf")),
}


@pytest.mark.parametrize("damage", DAMAGE.values(), ids=DAMAGE)
def test_a_damaged_cache_costs_one_measurement(tmp_path, damage):
    with machine(tmp_path, xe=Right()):
        chosen()
    (path,) = tmp_path.rglob("*.json")
    path.write_bytes(damage(path.read_bytes()))
    for measures in (True, False):
        with machine(tmp_path, xe=(kernel := Right())):
            assert chosen() == ("xe", None)
        assert bool(kernel.calls) == measures


def test_a_cache_that_cannot_be_written_costs_one_measurement_in_each_process(tmp_path):
    (tmp_path / "file").touch()  # Unlike permissions, this stops root too.
    with machine(tmp_path / "file" / "cache", xe=(kernel := Right())):
        assert chosen() == ("xe", None)
        kernel.calls = 0
        assert (chosen(), kernel.calls) == (("xe", None), 0)


def test_a_passing_shortage_of_memory_is_not_saved(tmp_path):
    with machine(tmp_path, xe=Raising(torch.OutOfMemoryError("full"))):
        assert chosen()[0] == "torch"
    with machine(tmp_path, xe=Right()), mock.patch.object(dispatch, "shrink", side_effect=torch.OutOfMemoryError):
        assert chosen() == ("torch", "there was too little free memory to time the kernels")
    with machine(tmp_path, xe=Right()):
        assert chosen()[0] == "xe"


def test_a_choice_made_on_nan_is_not_saved(tmp_path):
    with machine(tmp_path, xe=Right(0.5)):
        assert "no faster" in chosen(CALL._replace(q=CALL.q * math.nan))[1]
    with machine(tmp_path, xe=Right()):
        assert chosen()[0] == "xe"


def test_choosing_leaves_the_callers_state_alone(tmp_path):
    call = make_call(mask=torch.rand(40, 50) < 0.7)
    q, before, rng = call.q.clone().requires_grad_(), [x.clone() for x in call[1:3]], torch.get_rng_state()
    saved = []
    with (
        machine(tmp_path, xe=Right()),
        torch.autocast("cpu"),
        torch.device("meta"),
        torch.autograd.graph.saved_tensors_hooks(saved.append, lambda x: x),
    ):
        assert chosen(call._replace(q=q)) == ("xe", None)
        assert torch.is_grad_enabled()
        assert torch.is_autocast_enabled("cpu")
    assert not saved
    assert torch.equal(torch.get_rng_state(), rng)
    assert all(map(torch.equal, before, call[1:3]))


def test_nothing_is_measured_during_graph_capture(tmp_path):
    capture = mock.patch.object(torch.cpu, "is_current_stream_capturing", return_value=True, create=True)
    with machine(tmp_path, xe=(kernel := Right())):
        with capture:
            assert "graph capture" in chosen()[1]
        assert kernel.calls == 0
        assert chosen()[0] == "xe"
    with machine(tmp_path, xe=kernel), capture:
        assert chosen()[0] == "xe"


def test_threads_share_one_measurement(tmp_path):
    with machine(tmp_path / "alone", xe=(alone := Right())):
        chosen()
    with machine(tmp_path / "shared", xe=(shared := Right())), ThreadPoolExecutor(4) as pool:
        assert set(pool.map(chosen, [CALL] * 8)) == {("xe", None)}
    assert shared.calls == alone.calls


def as_rank(rank, folder, barrier, results):
    """The kernel is fast on rank 0 only, so that the two would disagree if each chose for itself."""
    torch.set_num_threads(1)
    speed = 0.5 if rank else 2
    with machine(folder / "common", xe=(kernel := Right(speed))):
        barrier.wait()
        common = chosen()[0], kernel.calls > 0
    dist.init_process_group("gloo", f"file://{folder}/group", rank=rank, world_size=2)
    with machine(folder / f"own-{rank}", xe=Right(speed)):
        follow()
        barrier.wait()
        followed = chosen()[0]
        with mock.patch.object(ranks, "ARRIVAL", timedelta(seconds=0.1)):
            unshared = chosen(make_call(300 * (rank + 1), 20))[0]
        barrier.wait()
    results.put((rank, common, followed, unshared))


def test_processes_agree_through_the_cache_and_ranks_through_their_group(tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    spawn = multiprocessing.get_context("spawn")
    barrier, results = spawn.Barrier(2, timeout=120), spawn.Queue()
    workers = [spawn.Process(target=as_rank, args=(rank, tmp_path, barrier, results), daemon=True) for rank in (0, 1)]
    for worker in workers:
        worker.start()
    _, common, followed, unshared = zip(*sorted(results.get(timeout=240) for _ in workers), strict=True)
    for worker in workers:
        worker.join()
    names, measured = zip(*common, strict=True)
    assert names[0] == names[1]
    assert sorted(measured) == [False, True]
    assert followed == ("xe", "xe")
    assert unshared == ("xe", "torch")
