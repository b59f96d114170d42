"""Placement on a pretended Intel GPU. The weights stay on the CPU."""

from functools import partial

import pytest
import torch

from lightx2v_xpu.errors import UserError
from lightx2v_xpu.generation import place
from lightx2v_xpu.placement import offload, planning
from lightx2v_xpu.placement.devices import GB
from lightx2v_xpu.placement.place import placement_of
from lightx2v_xpu.placement.planning import Plan
from tests import tiny
from tests.placement.intel import XPU, card, describe

B580 = card("B580", 12, device_id=0xE20B, has_fp64=True)


@pytest.fixture
def pipe():
    return tiny.build("wan")


@pytest.fixture
def machine(pipe, monkeypatch, tmp_path):
    return partial(describe, monkeypatch, tmp_path)


@pytest.fixture
def plans(monkeypatch):
    """Those that are carried out."""
    applied = []
    monkeypatch.setattr(offload, "apply", lambda pipe, plan, device: applied.append(plan))
    return applied


@pytest.mark.parametrize(("free", "limit", "cap"), [(12, None, 11), (6.25, None, 6), (12, 3, 3), (6.25, 9, 6)])
def test_the_allocator_always_refuses_before_the_driver_does(pipe, machine, plans, free, limit, cap):
    gpu = machine(xpu=[B580])
    gpu.free = int(free * GB)
    place(pipe, max_memory=limit)
    assert gpu.share == cap / 12


def test_a_step_that_needs_over_4_gb_in_one_tensor_tries_no_other_plan(pipe, machine, plans, monkeypatch):
    machine(xpu=[card("A770", 16, device_id=0x56A0, has_fp64=True)])
    needs = planning.estimate(pipe, 9, 32, 64)._replace(step_tensor=5 * GB)
    monkeypatch.setattr(planning, "estimate", lambda *_: needs)
    place(pipe)
    with pytest.raises(UserError, match=r"9 frames of 64x32 need a tensor of 5.0 GB.*A770.*4 GB in one"):
        placement_of(pipe).step_down((9, 32, 64))


def test_blocks_stream_unpinned_if_they_cannot_be_pinned(pipe, machine, monkeypatch):
    def apply(pipe, plan, device):
        if plan.pinned:
            refusals.append(plan)
            raise RuntimeError("Failed to allocate 256.00 MiB of pinned host memory.")

    refusals = []
    machine(xpu=[B580])
    monkeypatch.setattr(offload, "apply", apply)
    assert placement_of(place(pipe, plan="block-offload")).plan == Plan("block-offload")
    assert len(refusals) == 1


def test_streams_are_those_of_the_placed_device_in_any_thread(pipe, machine, monkeypatch):
    def stream(model, device, use_stream=False, **_):
        if use_stream:
            current.append(gpu.current)
            model.forward = lambda: current.append(gpu.current)

    gpu, second, current = machine(xpu=[B580, B580]), torch.device("xpu", 1), []
    monkeypatch.setattr(offload, "apply_group_offloading", stream)
    monkeypatch.setattr(pipe.vae, "to", lambda device: None)
    offload.apply(pipe, Plan("block-offload"), second)
    gpu.current = XPU  # as in a new thread
    pipe.transformer()
    assert current == [second, second]
