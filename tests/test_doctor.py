import ast
import getpass
import json
import os
from pathlib import Path
from pkgutil import resolve_name
from unittest import mock

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import lightx2v_xpu
from lightx2v_xpu import assets, backends
from lightx2v_xpu.attention import dispatch
from lightx2v_xpu.attention.dispatch import check
from lightx2v_xpu.bench import video
from lightx2v_xpu.bench.video_cases import CASES
from lightx2v_xpu.choice import isolation
from lightx2v_xpu.cli import main
from lightx2v_xpu.doctor import examine, sharing, videos
from lightx2v_xpu.placement import devices
from lightx2v_xpu.presets import PRESETS
from tests import tiny
from tests.choice.fakes import CPU, Absent, Crashing, Hanging, Raising, Right, doubled, machine, make_call

OPERATIONS = examine.OPERATIONS


@pytest.fixture(autouse=True)
def small_attention_alone(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(examine, "OPERATIONS", OPERATIONS[:1])
    monkeypatch.setattr(check, "HEAD_DIM", 16)
    monkeypatch.setattr(check, "typical", lambda *_: make_call())


def doctor(capsys, *options):
    status = main(["doctor", "--device", "cpu", *map(str, options)])
    return status, capsys.readouterr().out


def test_json_holds_versions_checks_and_times(capsys):
    findings = json.loads(doctor(capsys, "--full", "--json")[1])
    assert (findings["versions"]["torch"], findings["finished"]) == (torch.__version__, True)
    (attention,) = findings["devices"][0]["operations"]
    (kernel,) = attention["kernels"]
    assert (kernel["missing"], kernel["faults"]) == (backends.get("cpu").missing(CPU), {})
    if not kernel["missing"]:
        assert "bfloat16, head dim 16, block lists" in kernel["passed"]
        assert len(kernel["seconds"].keys() & attention["torch_seconds"].keys()) == 2


def test_every_operation_with_something_to_check_is_examined():
    package = Path(lightx2v_xpu.__file__).parent
    offering = {
        ".".join(path.relative_to(package.parent).with_suffix("").parts)
        for path in package.rglob("*.py")
        for node in ast.walk(ast.parse(path.read_bytes()))
        if isinstance(node, ast.FunctionDef) and node.name == "examples" and "choice" not in path.parts
    }
    listed = [resolve_name(f"lightx2v_xpu.{name}") for name in OPERATIONS]
    assert {type(operation).__module__ for operation in listed} == offering
    assert all(list(operation.examples(CPU, False)) for operation in listed)


@pytest.mark.parametrize(
    ("kernel", "why", "status"),
    [
        (doubled(), "out, because it gave wrong values", 1),
        (Raising(RuntimeError("no dpas")), "raised RuntimeError: no dpas", 1),
        (Right(speed=0.5), "0.50x PyTorch: no faster", 0),
        (Absent(), "out: install the driver", 0),
    ],
    ids=["wrong", "raising", "slow", "absent"],
)
def test_it_says_why_a_kernel_is_passed_over(tmp_path, capsys, kernel, why, status):
    with machine(tmp_path, triton=Right(), xe=kernel):
        found, text = doctor(capsys)
    good, _, bad = text.partition("  xe ")
    assert found == status
    assert "1.50x PyTorch" in good
    assert why in bad


def test_saved_choices_are_shown_and_all_of_a_devices_go_with_reset(tmp_path, capsys):
    with machine(tmp_path, xe=Right(2)):
        dispatch.choose(make_call())
        others = [tmp_path / "choices" / name for name in ("cpu-int8-0.json", "xpu-int8-0.json")]
        for path in others:
            path.touch()
        assert "-> xe" in doctor(capsys)[1]
        assert "-> xe" not in doctor(capsys, "--reset")[1]
    assert [path.exists() for path in others] == [False, True]
    with machine(tmp_path, xe=Right(0.5)):
        assert dispatch.choose(make_call()).name == "torch"


def test_a_crash_or_hang_leaves_the_call_to_pytorch_and_doctor_says_why(tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(isolation, "needed", lambda device: True)
    monkeypatch.setattr(isolation, "TIME_LIMIT", 2)
    with machine(tmp_path, xe=Crashing(), triton=Hanging()):
        name, reason = dispatch.choose(make_call())
        status, text = doctor(capsys)
    assert (name, status) == ("torch", 1)
    for said in (reason, text):
        assert ("it crashed (Segmentation fault" if os.name == "posix" else "it crashed") in said
        assert "it hung" in said


def test_a_driver_error_that_has_no_explanation_is_quoted(capsys, monkeypatch):
    monkeypatch.setattr(examine, "_hardware", mock.Mock(side_effect=RuntimeError("device lost")))
    status, text = doctor(capsys)
    assert status == 1
    assert "RuntimeError: device lost" in text


def test_an_unusable_gpu_a_lost_device_and_a_broken_library_are_findings(capsys, monkeypatch):
    monkeypatch.setattr(examine, "OPERATIONS", ["absent:X", OPERATIONS[0]])
    monkeypatch.setattr(devices, "unusable_intel_gpu", lambda: "Install torch's XPU build.")
    monkeypatch.setattr(check.ATTENTION, "examples", mock.Mock(side_effect=RuntimeError("UR_RESULT_ERROR_DEVICE_LOST")))
    status, text = doctor(capsys)
    assert status == 1
    assert "Install torch's XPU build." in text
    assert "absent:X could not be examined: ModuleNotFoundError" in text
    assert "attention could not be examined: The GPU stopped responding" in text


def test_the_report_has_videos_and_tells_nothing_of_its_maker(tmp_path, capsys, monkeypatch):
    def bench(case, variant, setup):
        if variant == "fastest":
            raise OSError(f"no room in {Path.home()}")
        return [video.Row(case, variant, 4, {"steps": 6.0 if variant == "stock" else 2.0}, None, None)]

    pipe = tiny.load()
    monkeypatch.setattr("lightx2v_xpu.generation.load_pipeline", lambda *_, **__: pipe)
    monkeypatch.setattr(videos, "REAL_SIZE", {"cpu": CASES["small"][0]})
    monkeypatch.setattr(video, "in_new_process", bench)
    monkeypatch.setattr(examine, "OPERATIONS", [])
    (earlier := tmp_path / "lightx2v-xpu-report.json").write_text("an earlier one")
    status, text = doctor(capsys, "--report")

    assert earlier.read_text() == "an earlier one"
    content = (tmp_path / "lightx2v-xpu-report-2.json").read_text()
    assert len(list(tmp_path.iterdir())) == 2
    assert not [private for private in (str(Path.home()), tmp_path.name, assets.PROMPT) if private in content]
    made = json.loads(content)["devices"][0]["videos"]
    assert [each["preset"] for each in made] == [*PRESETS] * 2
    assert [each["error"] for each in made] == [None] * 5 + ["OSError: no room in <path>"]
    assert made[0]["same_frames"] or made[0]["psnr"] > 35
    assert (status, text.count("3.00x stock")) == (1, 2)


def test_a_video_that_is_unlike_stocks_is_a_fault(capsys, monkeypatch):
    made = mock.Mock(seconds=1.0, metadata={"placement": "cpu"})
    monkeypatch.setattr("lightx2v_xpu.generation.load_pipeline", lambda *_, **__: tiny.build("wan"))
    monkeypatch.setattr(
        "lightx2v_xpu.generation.compare", lambda *_, **__: mock.Mock(stock=made, accelerated=made, psnr=12)
    )
    monkeypatch.setattr(examine, "OPERATIONS", [])
    status, text = doctor(capsys, "--report")
    assert (status, text.count("failed: its frames differ from stock's, with a PSNR of 12.0 dB")) == (1, 3)


def test_a_process_that_ends_early_leaves_a_report_of_where(tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(check.ATTENTION, "examples", mock.Mock(side_effect=KeyboardInterrupt))
    doctor(capsys, "--report", "mine.json")
    findings = json.loads((tmp_path / "mine.json").read_text())
    assert not findings["finished"]
    assert "attention" in findings["devices"][0]["operations"][-1]["name"]


def test_a_report_that_cannot_be_written_is_refused_before_the_work(capsys, monkeypatch):
    monkeypatch.setattr(examine, "_hardware", hardware := mock.Mock())
    assert doctor(capsys, "--report", "absent/report.json") == (1, "")
    hardware.assert_not_called()


WORDS = st.lists(st.sampled_from(["Zoë", "O'Brien", "secret", "(2)", "my-film"]), min_size=1, max_size=3).map(" ".join)


@given(st.sampled_from(["C:\\", "\\\\nas\\", "/home/", "~/", "D:/", "sers\\"]), st.lists(WORDS, min_size=1, max_size=3))
def test_no_folder_is_named_in_a_message(start, folders):
    path = start + start[-1].join([*folders, "ze_api.h"])
    assert (
        sharing.anonymous(f"C1083: Cannot open {path}: it is absent")
        == "C1083: Cannot open <path>/ze_api.h it is absent"
    )


def test_nor_is_the_user_or_the_machine(monkeypatch):
    monkeypatch.setattr(getpass, "getuser", lambda: "ann")
    monkeypatch.setattr(sharing.platform, "node", lambda: "ANN-PC")
    assert sharing.anonymous("Ann at ann-pc cannot lock torchinductor_ann") == (
        "<name> at <name> cannot lock torchinductor_<name>"
    )
