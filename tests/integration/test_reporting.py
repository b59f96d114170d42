import dataclasses
import json

import torch

from lightx2v_xpu import enable_xpu_sdp, report
from lightx2v_xpu.attention.layer_state import Outcome
from tests.integration.families import build


def test_like_layers_share_a_row():
    tiny = build("wan", torch.float32, num_layers=3)
    assert str(report(tiny.model)) == "lightx2v-xpu is not enabled"
    enable_xpu_sdp(tiny.model)
    assert "no attention calls yet" in str(report(tiny.model))
    tiny.run()
    assert str(report(tiny.model)).splitlines() == [
        "lightx2v-xpu, exact: 6 on torch",
        "",
        "layer               calls       notes",
        "blocks.*.attn1 (3)  3 on torch  [1]",
        "blocks.*.attn2 (3)  3 on torch  [1]",
        "",
        "[1] the kernels take float16 and bfloat16, not torch.float32 (6 of the calls)",
    ]


def test_density_precision_and_error_cover_the_calls_with_a_budget():
    model = build("wan").model
    enable_xpu_sdp(model, tolerance=0.05)
    layer = model.blocks[1].attn1.processor.xpu_layer
    for keys, outcome in (
        (99, Outcome("xe", None, 0.2, "int8", 0.04)),
        (99, Outcome("xe", None, 0.4, "16-bit", 0.03)),
        (7, Outcome("xe")),
    ):
        layer.budget(99, keys)
        layer.record(outcome)
    data = json.loads(json.dumps(dataclasses.asdict(report(model))))
    assert data["tolerance"] == 0.05
    assert data["layers"][2] == {
        "name": "blocks.1.attn1",
        "calls": {"xe": 3},
        "reasons": {"cross-attention runs exact": 1},
        "density": (0.2 + 0.4) / 2,
        "precisions": {"int8": 1, "16-bit": 1},
        "error": 0.04,
    }
    rows = [line.split() for line in str(report(model)).splitlines()]
    assert ["blocks.1.attn1", "3", "on", "xe", "30%", "int8,", "16-bit", "0.040", "[1]"] in rows


def test_enabling_again_starts_a_new_report():
    tiny = build("wan")
    for _ in range(2):
        enable_xpu_sdp(tiny.model, backend="cpu")
        tiny.run()
        assert report(tiny.model).calls == {"cpu": 4}


def test_attention_that_the_plugin_does_not_see_is_named():
    model = build("mochi").model
    model.extra = torch.nn.MultiheadAttention(8, 1)
    enable_xpu_sdp(model)
    attention = model.transformer_blocks[1].attn1
    attention.processor = attention.processor.original
    text = str(report(model))
    assert "time_embed.pooler computes attention outside any processor" in text
    assert "extra computes attention outside any processor" in text
    assert "transformer_blocks.1.attn1 has its own processor" in text
