import os
import signal
import sys
from pathlib import Path

import psutil
import pytest
import torch

from lightx2v_xpu.attention.dispatch.check import ATTENTION
from lightx2v_xpu.attention.dispatch.kinds import Variant
from lightx2v_xpu.choice import isolation
from lightx2v_xpu.choice.operation import Verdict
from tests.choice.fakes import CPU, Crashing, Hanging, Right

PLAIN = Variant(torch.float16, 16)


def check(kernel, device=CPU):
    return isolation.check_in_child(ATTENTION, kernel, PLAIN, device)


def test_a_correct_kernel_passes_whatever_the_folder_holds_and_with_no_path_to_the_package(tmp_path, monkeypatch):
    (tmp_path / "torch.py").write_text("raise SystemExit(3)")
    root = Path(isolation.__file__).resolve().parents[2]
    monkeypatch.setattr(sys, "path", [path for path in sys.path if Path(path).resolve() != root])
    monkeypatch.chdir(tmp_path)
    assert check(Right()) == Verdict()


def test_a_crash_stays_in_the_child_and_is_held_against_the_kernel():
    verdict = check(Crashing())
    assert verdict.fault.startswith("it crashed (Segmentation fault" if os.name == "posix" else "it crashed")
    assert verdict.lasting


def test_a_time_out_ends_the_child_and_is_not(monkeypatch):
    children = set(psutil.Process().children())
    monkeypatch.setattr(isolation, "TIME_LIMIT", 2)
    assert check(Hanging()) == Verdict("it hung (no answer within the time limit)", lasting=False)
    assert set(psutil.Process().children()) <= children


def test_nor_is_a_device_that_cannot_be_opened():
    verdict = check(Right(), torch.device("xpu", 99))
    assert "could not start" in verdict.fault
    assert not verdict.lasting


@pytest.mark.parametrize(
    ("status", "last_words", "lasting"),
    [
        (-signal.SIGABRT, "IGC: internal compiler error", True),
        (-signal.SIGABRT, "terminate called after throwing an instance of 'std::bad_alloc'", False),
        (-signal.SIGTERM, "", False),
        (-signal.SIGINT, "", False),
        (0xC0000005, "", True),
        (0xC0000409, "", True),
        (0xC000013A, "", False),  # Ctrl+C on Windows
        (0xC0000017, "", False),  # no memory
        (1, "", False),  # Task Manager
    ],
)
def test_only_a_crash_of_its_own_lasts(tmp_path, status, last_words, lasting):
    (tmp_path / "started").touch()
    (tmp_path / "log").write_text(last_words)
    verdict = isolation._verdict(tmp_path, status)
    assert verdict.lasting == lasting
    assert last_words in verdict.fault


def test_intel_gpus_are_checked_in_a_child():
    assert isolation.needed(torch.device("xpu"))
    assert not isolation.needed(CPU)
