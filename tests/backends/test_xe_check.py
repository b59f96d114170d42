"""`make xe-check` must be able to fail, so its counting and its limits are tested on a made-up listing."""

import pytest

from tools.xe import BY_NAME
from tools.xe.assembly import usual_path
from tools.xe.check import EXTENSIONS, measure, products
from tools.xe.ocloc import Compiled

PRODUCT = "dpas.8x8 (16|M0) r7:f r7:f r228:bf r154.0:bf"
DUMMY = "dpasw.8x8 (8|M0) r101:f null:f r101:bf r101.0:bf"
LOAD = "send.ugm (1|M0) r154 r243 null:0 0x0 0x03000203 // load_block2d.ugm.d16.a64"
MOVE = "(W) mov (1|M0) r1.2:d r238.10:d"
SOUND = {"grf_count": "256", "slm_size": "16384"}


def listing(count, extra=()):
    """A loop with a way around all its work, and a rare detour."""
    detour = ["(W&f1.0) jmpi L2", *[MOVE] * 500, "L2:"]
    body = [LOAD, *[PRODUCT] * count, *extra, *detour]
    return "\n".join([MOVE, "L0:", "(W) sync.bar 0x0", "(W&f0.0) jmpi L1", *body, "L1:", "(W) jmpi L0"])


def faults(name, target, extra=(), unresolved=(), lacking=None, **facts):
    compiled = Compiled(listing(products(BY_NAME[name]), extra), SOUND | facts, list(unresolved))
    return list(measure(BY_NAME[name], target, compiled, set(EXTENSIONS.values()) - {lacking}).faults())


def test_the_usual_path_does_the_work_and_takes_no_detour():
    path = usual_path(listing(4, [DUMMY]), 4)
    assert [sum(each.is_product for each in path), sum(each.is_load for each in path), len(path)] == [4, 1, 10]
    with pytest.raises(ValueError, match="no loop with 5 dpas"):
        usual_path(listing(4), 5)


@pytest.mark.parametrize(
    ("name", "target", "within", "past", "fault"),
    [
        ("attention-simd16-bf16-128", "bmg-g21", {"extra": [MOVE] * 251}, {"extra": [MOVE] * 252}, "budget of 4"),
        ("attention-simd16-bf16-128", "bmg-g31", {"extra": [LOAD] * 18}, {"extra": [LOAD] * 19}, "budget of 0.3"),
        ("attention-simd8-paired-bf16-128", "dg2", {"extra": [DUMMY] * 763}, {"extra": [DUMMY] * 764}, "budget of 6"),
        ("product-simd16-fp16", "bmg-g21", {"extra": [MOVE] * 59}, {"extra": [MOVE] * 60}, "budget of 2"),
        (
            "rounding-vector-fp16",
            "dg2",
            {"grf_count": "128"},
            {"grf_count": "128", "private_size": "64"},
            "64 bytes spilled",
        ),
        ("attention-simd16-fp16-64", "pvc", {}, {"spill_size": "32"}, "32 bytes spilled"),
        ("attention-simd16-fp16-64", "pvc", {}, {"grf_count": "128"}, "128 registers"),
        ("attention-simd16-fp16-64", "pvc", {}, {"unresolved": ["_Z3foo"]}, "unresolved symbol _Z3foo"),
        ("attention-simd8-paired-fp16-64", "dg2", {}, {"require_disable_eufusion": "true"}, "unfused"),
        (
            "attention-simd8-paired-fp16-64",
            "arl-h",
            {},
            {"lacking": EXTENSIONS[b"_split_matrix_mad_"]},
            "the GPU lacks",
        ),
    ],
)
def test_each_limit_can_fail(name, target, within, past, fault):
    assert faults(name, target, **within) == []
    (found,) = faults(name, target, **past)
    assert fault in found
