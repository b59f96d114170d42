import json
import runpy
from dataclasses import replace
from functools import partial
from pathlib import Path
from unittest import mock

import pytest
import torch

from lightx2v_xpu.backends.cpu import CpuBackend
from lightx2v_xpu.bench import baseline, calls, cases, figures, inputs, run, wan
from lightx2v_xpu.bench.cases import Case
from lightx2v_xpu.choice import timing
from lightx2v_xpu.choice.timing import Rival
from lightx2v_xpu.cli import main
from tests.choice.fakes import CPU, Clock

SETTINGS = figures.Settings(CPU, "torch", seconds=0, rounds=1)
TINY = Case("tiny", 220, 220, 2, 64, grid=(10, 3, 4))
BENCHMARKS = Path(__file__).parents[2] / "benchmarks"


def test_full_sizes_are_the_models_own():
    found = {case.name: (case.queries, case.heads, case.head_dim) for case in cases.select(["quick", "masks"], "full")}
    assert found == {
        "wan-1.3b": (32_760, 12, 128),
        "wan-14b": (75_600, 40, 128),
        "cogvideox": (17_776, 30, 64),
        "hunyuan": (119_056, 24, 128),
        "hunyuan-1.5": (51_275, 16, 128),
        "skyreels": (51_000, 16, 128),
    }


def test_a_name_selects_each_of_its_cases_once():
    found = [(case.dtype, case.inputs) for case in cases.select(["wan-14b", "wan-14b"], "small")]
    assert sorted(found) == [(dtype, kind) for dtype in ("bf16", "fp16") for kind in ("normal", "video")]


@pytest.mark.parametrize(
    ("mask", "shape", "allowed"),
    [
        ("key-padding", (1, 1, 1, 220), 180),
        ("additive", (1, 2, 1, 220), 2 * 180),
        ("dense-padding", (1, 1, 220, 220), 180 * 180),
        ("block-causal", (1, 1, 120, 120), 60 * 60 + 60 * 120),
    ],
)
def test_masks_have_diffusers_forms(mask, shape, allowed):
    built = inputs.mask(replace(TINY, mask=mask, queries=shape[3], keys=shape[3]), CPU)
    assert built.shape == shape
    assert (built if built.dtype == torch.bool else built == 0).sum() == allowed


@pytest.mark.parametrize(
    "changes",
    [
        {"inputs": "video", "mask": "dense-padding"},
        {"dtype": "fp16", "mask": "additive", "batch": 2},
        {"group": 2, "layout": "transposed", "mask": "key-padding"},
        {"layout": "fused"},
        {"kind": "paged", "queries": 30},
    ],
    ids=str,
)
def test_a_row_holds_consistent_figures(changes):
    case = replace(TINY, **changes)
    (row,) = run.measure(case, SETTINGS)
    assert row.served["backend"] == "torch"
    assert row.ratio == row.baseline.ms / row.subject.ms
    for each in (row.subject, row.baseline):
        assert 0 < each.error < torch.finfo(inputs.DTYPES[case.dtype]).eps
        assert each.tflops * each.ms * 1e9 == pytest.approx(case.flops)
        assert each.peak_mb * 2**20 >= case.batch * case.queries * case.heads * case.head_dim * 2


def test_the_error_under_a_tolerance_counts_every_row():
    def one_row_off(*args, tolerance=0.0, grid=None, sdp=calls.sdp, **options):
        out = sdp(*args, **options)
        out[:, 1] += tolerance and 1
        return out

    with mock.patch.object(calls, "sdp", one_row_off):
        assert run.measure(replace(TINY, tolerance=0.05), SETTINGS)[0].subject.error > 0.3


def test_peak_memory_counts_what_was_freed_again():
    def work():
        torch.empty(3 << 20, dtype=torch.uint8)
        return torch.empty(1 << 20, dtype=torch.uint8)

    assert figures.with_peak(Rival(work), CPU)[1] == 3


def test_rivals_take_turns_and_short_calls_come_in_bursts():
    order = []

    def work(name, cost):
        order.append(name)
        Clock.now += cost

    rivals = {name: Rival(partial(work, name, cost)) for name, cost in (("a", 0.5), ("b", 0.25))}
    with mock.patch.object(timing, "time", Clock):
        samples = timing.race(rivals, CPU, budget=2, rounds=1)
        short = timing.race({"c": Rival(partial(work, "c", 3e-4))}, CPU, budget=0, rounds=2)
        timing.race({"d": Rival(partial(work, "d", 1.9e-3)), "e": Rival(partial(work, "e", 2.1e-3))}, CPU, 0, 1)
    assert "".join(order) == "abbaab" + "c" * (1 + 2 * 7) + "de" + "ddee"
    assert samples == {"a": pytest.approx([0.5] * 3), "b": pytest.approx([0.25] * 3)}
    assert short == {"c": pytest.approx([3e-4] * 2)}


def test_baselines_are_fused_when_scores_would_be_large_and_include_fp32_for_fp16():
    def names(tokens, dtype):
        x = torch.empty(1, tokens, 2, 64, dtype=dtype)
        with mock.patch.object(baseline, "seconds", return_value=1.0):
            return set(baseline.contenders(x, x, x, None))

    assert names(100, torch.float16) == {"flash", "math", "fp32"}
    assert names(10_000, torch.bfloat16) == {"flash"}


def test_a_step_reports_what_served_and_its_distance_from_stock():
    case = replace(TINY, queries=120, keys=120, kind="step", inputs="video", layers=2)
    with mock.patch.dict(wan.CONFIG, num_attention_heads=2, attention_head_dim=64, ffn_dim=32, text_dim=32):
        (row,) = run.measure(case, SETTINGS)
    assert (row.subject.name, row.baseline.name, row.served["backend"]) == ("ours", "stock", "torch")
    assert row.subject.error < 0.01


def test_a_failed_case_does_not_stop_the_rest_and_the_record_draws(tmp_path, capsys):
    suite = [replace(TINY, name="broken", group=2, heads=5), TINY]
    with mock.patch.dict(cases.SUITES, quick=lambda size: suite):
        assert main(["bench", "--device", "cpu", "--backend", "torch", "--seconds", "0", "--json"]) == 1
    printed = capsys.readouterr()
    record = json.loads(printed.out)
    assert [row["case"]["name"] for row in record["rows"]] == ["tiny"]
    assert "5 query heads" in record["failures"][0]["error"]
    assert record["versions"]["torch"] == torch.__version__
    assert f"{record['rows'][0]['ratio']:.2f}x" in printed.err

    pytest.importorskip("matplotlib")
    (tmp_path / "bench.json").write_text(printed.out)
    with mock.patch("sys.argv", ["chart", str(tmp_path / "bench.json"), "--output", str(tmp_path / "chart.svg")]):
        runpy.run_path(BENCHMARKS / "chart.py", run_name="__main__")
    assert f"{record['rows'][0]['ratio']:.2f}x" in (tmp_path / "chart.svg").read_text()


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["wan"], "wan-1.3b"),
        (["--rounds", "0"], "--rounds"),
        (["--seconds", "nan"], "nan"),
        (["--device", "gpu"], "gpu"),
    ],
)
def test_bad_options_get_one_line(capsys, arguments, words):
    assert main(["bench", *arguments]) == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert words in line


def test_a_back_end_that_cannot_run_gets_one_line(capsys):
    with mock.patch.object(CpuBackend, "missing", return_value="no compiler"):
        assert main(["bench", "--device", "cpu", "--backend", "cpu"]) == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert "cannot run on cpu: no compiler" in line
