"""What `doctor` says of kernels that misbehave is tested with the choice, in attention/choice."""

import json
from unittest import mock

import torch

from lightx2v_xpu import backends, doctor
from lightx2v_xpu.choice import machine
from lightx2v_xpu.cli import main
from tests.choice.fakes import CPU, make_call


def test_json_holds_versions_checks_and_speeds(capsys):
    with mock.patch.object(doctor, "typical", return_value=make_call()), mock.patch.object(doctor, "HEAD_DIM", 16):
        main(["doctor", "--device", "cpu", "--full", "--json"])
    findings = json.loads(capsys.readouterr().out)
    assert findings["versions"]["torch"] == torch.__version__
    (device,) = findings["devices"]
    xe, kernel, pytorch = (next(b for b in device["backends"] if b["name"] == name) for name in ("xe", "cpu", "torch"))
    assert xe["missing"] == "it is for xpu devices"
    assert (kernel["missing"], kernel["faults"]) == (backends.get("cpu").missing(CPU), {})
    assert kernel["missing"] or "bfloat16, head dim 16, block lists" in kernel["passed"]
    assert set(pytorch["tflops"]) == {"float16", "bfloat16"}


def test_a_new_back_end_that_is_no_candidate(capsys, monkeypatch):
    monkeypatch.setattr(backends, "NAMES", (*backends.NAMES, "new"))
    monkeypatch.setattr(doctor, "typical", lambda *_: make_call())
    monkeypatch.setattr(doctor, "HEAD_DIM", 16)
    main(["doctor", "--device", "cpu"])
    text = capsys.readouterr().out
    assert "new     out: it runs only when named" in text
    assert backends.get("cpu").missing(CPU) or "x PyTorch" in text


def test_an_unusable_gpu_and_a_broken_driver_are_findings(capsys):
    with (
        mock.patch.object(doctor, "unusable_intel_gpu", return_value="Install torch's XPU build."),
        mock.patch.object(machine, "hardware", side_effect=RuntimeError("device lost")),
    ):
        assert main(["doctor"]) == 1
    text = capsys.readouterr().out
    assert "Install torch's XPU build." in text
    assert "RuntimeError: device lost" in text
