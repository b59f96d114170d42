import json

import pytest
import torch
from torch._dynamo.backends.common import aot_autograd

from lightx2v_xpu.bench import video, video_cases, wan
from lightx2v_xpu.bench.video import Stages
from lightx2v_xpu.bench.video_cases import VideoCase
from lightx2v_xpu.cli import main

CPU = torch.device("cpu")
TINY = VideoCase("small", (5, 32, 32), 3, 2)


def test_substituted_tokens_leave_the_compiler_no_projection_to_delete():
    def products(substituted):
        def count(graph, inputs):
            graph.graph.eliminate_dead_code()
            counts.append(sum(node.target is torch.ops.aten.addmm.default for node in graph.graph.nodes))
            return graph

        model, counts = wan.transformer(CPU, **wan.MODELS["small"]), []
        if substituted:
            wan.substitute(model, *torch.randn(3, 1, 8, 1, 128, dtype=torch.bfloat16))
        torch.compiler.reset()
        model.compile_repeated_blocks(fullgraph=True, backend=aot_autograd(fw_compiler=count))
        with torch.no_grad():
            model(**wan.forward_inputs(model, (2, 2, 2)))
        return counts

    assert products(True) == products(False) == [10]


def test_fewer_blocks_and_steps_are_scaled_up_and_labelled():
    warm = [Stages(0.1, (2.0, 1.0, 1.0, 1.0), decode) for decode in (3.0, 9.0, 3.0)]
    first = Stages(0.1, (9.0, 1.0, 1.0, 1.0), 3.0)
    short, long = video.rows(VideoCase("14b", (81, 720, 1280), 4, 2), "fast", first, warm, (5, 15))
    assert short.seconds == pytest.approx({"prompt": 1.2, "steps": 50, "decode": 3})
    assert short.first == pytest.approx(short.total + 7)
    assert short.projection == "4 of 40 blocks, 2 of 24 encoder layers"
    assert long.seconds == pytest.approx({"prompt": 2.4, "steps": 2 * (5 * 20 + 15 * 10), "decode": 3})
    assert "20.0 computed steps" in long.projection
    assert video.rows(video_cases.CASES["full"][0], "exact", first, warm, (10, 40))[0].projection is None


def test_the_command_times_each_variant_against_stock(monkeypatch, capsys):
    def measure(case, variant, setup):
        return 1 / 0 if variant == "fastest" else video.measure(case, variant, setup)

    monkeypatch.setitem(video_cases.CASES, "small", (TINY,))
    monkeypatch.setattr(video, "in_new_process", measure)
    monkeypatch.setattr(video, "BUNDLED", video.BUNDLED | {"num_frames": 1, "height": 32, "width": 32})
    assert main(["bench", "video", "--size", "small", "--rounds", "1", "--json", "--variants", "fastest", "fast"]) == 1
    printed = capsys.readouterr()
    record = json.loads(printed.out)
    stock, _, fast, long = record["rows"]
    assert [failure["variant"] for failure in record["failures"]] == ["fastest"]
    assert fast["ratios"] == {"stock": stock["total"] / fast["total"]}
    assert fast["served"].keys() >= {"attention", "blocks", "int8", "steps", "decoder"}
    assert "bundled model" in long["projection"]
    assert "projection from 4 steps" in printed.err


@pytest.mark.parametrize("arguments", ["video quick", "video --tolerance 0.1", "quick --model 14b"])
def test_what_would_have_no_effect_is_refused(arguments, capsys):
    assert main(["bench", *arguments.split()]) != 0
    assert arguments.split()[1] in capsys.readouterr().err
