import math

import pytest
import torch

from lightx2v_xpu import backends
from lightx2v_xpu.attention.dispatch.check import ATTENTION
from lightx2v_xpu.attention.dispatch.kinds import Variant
from lightx2v_xpu.backends.contract import DTYPES, unexpanded
from lightx2v_xpu.choice.operation import Verdict
from tests.choice.fakes import CPU, Altered, Raising, Right

PLAIN = Variant(torch.bfloat16, 16)
KEY_MASK = PLAIN._replace(mask=torch.bool)
DENSE_MASK = KEY_MASK._replace(dense=True)
ADDITIVE = PLAIN._replace(mask=torch.float32, dense=True)
CAUSAL = PLAIN._replace(causal=True)
LISTED = PLAIN._replace(listed=True)
INT8 = LISTED._replace(int8=True)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("variant", [PLAIN, KEY_MASK, DENSE_MASK, ADDITIVE, CAUSAL, LISTED, INT8], ids=str)
def test_correct_kernels_pass(variant, dtype):
    real = backends.get("cpu")
    usable = not real.missing(CPU) and (real.takes_int8(CPU) or not variant.int8)
    assert ATTENTION.check(real if usable else Right(), variant._replace(dtype=dtype), CPU) == Verdict()


def past_the_end(x):
    return x.as_strided((len(x), x.shape[1] + 1, *x.shape[2:]), x.stride())


def with_blocks(change):
    return lambda call: call._replace(blocks=call.blocks and change(call.blocks))


def with_scales(change):
    return lambda call: call._replace(scales=change(call.scales))


MISREADINGS = {
    "last key dropped": (PLAIN, lambda c: c._replace(k=c.k[:, :-1], v=c.v[:, :-1])),
    "reads past the end": (PLAIN, lambda c: c._replace(k=past_the_end(c.k), v=past_the_end(c.v))),
    "heads grouped wrongly": (PLAIN, lambda c: c._replace(k=c.k.repeat(1, 1, 2, 1), v=c.v.repeat(1, 1, 2, 1))),
    "batch stride ignored": (PLAIN, lambda c: c._replace(k=c.k[:1].expand(c.k.shape))),
    "bf16 narrowed to fp16": (PLAIN, lambda c: c._replace(v=c.v.half())),
    "mask ignored": (KEY_MASK, lambda c: c._replace(mask=None)),
    "first sample's mask": (KEY_MASK, lambda c: c._replace(mask=c.mask[:1].expand(c.mask.shape))),
    "first row's mask": (DENSE_MASK, lambda c: c._replace(mask=c.mask[:, :, :1].expand(c.mask.shape))),
    "bias read as bool": (ADDITIVE, lambda c: c._replace(mask=(unexpanded(c.mask) > -100).expand(c.mask.shape))),
    "causal rule ignored": (CAUSAL, lambda c: c._replace(causal=False)),
    "list ignored": (LISTED, lambda c: c._replace(blocks=None)),
    "key_end ignored": (LISTED, with_blocks(lambda b: b._replace(key_end=None))),
    "first head's list": (LISTED, with_blocks(lambda b: b._replace(index=b.index[:, :1].expand(b.index.shape)))),
    "another row's scale": (INT8, with_scales(lambda s: s._replace(q=s.q.roll(1, -1)))),
    "another block's scale": (INT8, with_scales(lambda s: s._replace(k=s.k.roll(1, -1)))),
}


@pytest.mark.parametrize(("variant", "misread"), MISREADINGS.values(), ids=MISREADINGS)
def test_misread_calls_fail(variant, misread):
    assert "wrong values" in ATTENTION.check(Altered(call=misread), variant, CPU).fault


def last_row_unwritten(result):
    result.out[-1, -1, -1] = 0
    return result


MISTAKES = {
    "one row unwritten": (PLAIN, last_row_unwritten, "wrong values"),
    "NaN for empty rows": (
        DENSE_MASK,
        lambda r: r._replace(out=r.out.where(r.lse[..., None].isfinite(), math.nan)),
        "wrong values",
    ),
    "base-2 logarithm": (PLAIN, lambda r: r._replace(lse=r.lse / math.log(2)), "log-sum-exp"),
    "a race": (PLAIN, lambda r: r._replace(out=r.out * (1 + 1e-3 * torch.randn_like(r.out))), "second run"),
}


@pytest.mark.parametrize(("variant", "change", "words"), MISTAKES.values(), ids=MISTAKES)
def test_wrong_results_fail(variant, change, words):
    assert words in ATTENTION.check(Altered(result=change), variant, CPU).fault


@pytest.mark.parametrize(
    ("error", "lasting"),
    [(RuntimeError("unsupported dpas"), True), (torch.OutOfMemoryError("XPU"), False), (OSError("disk full"), False)],
)
def test_only_the_kernels_own_errors_last(error, lasting):
    assert ATTENTION.check(Raising(error), PLAIN, CPU) == Verdict(f"it raised {type(error).__name__}: {error}", lasting)
