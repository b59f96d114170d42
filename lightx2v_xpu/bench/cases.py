"""What the benchmark measures: named shapes, at a size for each class of device, grouped into suites."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Literal

Grid = tuple[int, int, int]

SIZES = ("small", "medium", "full")
"""For processors, for desktop GPUs, and the models' own default sizes."""
TOLERANCES = (0.02, 0.05, 0.10)


@dataclass(frozen=True)
class Case:
    name: str
    queries: int
    keys: int
    heads: int
    head_dim: int
    batch: int = 1
    group: int = 1
    """Query heads for each key head."""
    grid: Grid | None = None
    """The video tokens. Any further tokens are text, and come last."""
    dtype: str = "bf16"
    inputs: Literal["normal", "video"] = "normal"
    profile: str = "wan-1.3b"
    layout: Literal["contiguous", "transposed", "fused"] = "contiguous"
    mask: Literal["key-padding", "additive", "dense-padding", "block-causal"] | None = None
    tolerance: float = 0.0
    kind: Literal["call", "paged", "step"] = "call"
    layers: int = 1
    compiled: bool = False

    @property
    def text(self) -> int:
        return self.keys - math.prod(self.grid) if self.grid else 0

    @property
    def flops(self) -> int:
        """Of dense attention, whatever a mask or a tolerance lets a kernel skip."""
        return 4 * self.batch * self.queries * self.keys * self.heads * self.head_dim


def _sized[T](size: str, small: T, medium: T, full: T) -> T:
    return (small, medium, full)[SIZES.index(size)]


def _video(name: str, grid: Grid, heads: int, head_dim: int, text: int = 0) -> Case:
    tokens = math.prod(grid) + text
    return Case(name, tokens, tokens, heads, head_dim, grid=grid)


def _models(size: str) -> list[Case]:
    return [
        _video("wan-1.3b", (_sized(size, 3, 21, 21), 30, 52), 12, 128),
        replace(_video("wan-14b", (_sized(size, 1, 6, 21), 45, 80), 40, 128), profile="wan-14b"),
        _video("cogvideox", (_sized(size, 3, 13, 13), 30, 45), 30, 64, text=226),
    ]


def quick(size: str) -> list[Case]:
    return [replace(case, inputs="video") for case in _models(size)]


def models(size: str) -> list[Case]:
    return [replace(case, dtype=dtype) for dtype in ("bf16", "fp16") for case in (*_models(size), *quick(size))]


def masks(size: str) -> list[Case]:
    hunyuan = _video("hunyuan", (_sized(size, 1, 7, 33), 45, 80), 24, 128, text=256)
    hunyuan_15 = _video("hunyuan-1.5", (_sized(size, 2, 11, 31), 30, 53), 16, 128, text=1985)
    skyreels = _video("skyreels", _sized(size, (25, 10, 17), (25, 20, 34), (25, 34, 60)), 16, 128)
    return [
        replace(hunyuan, mask="key-padding"),
        replace(hunyuan_15, mask="dense-padding"),
        replace(skyreels, mask="block-causal"),
    ]


def shapes(size: str) -> list[Case]:
    """Twenty shapes that no kernel was tuned on."""
    video, joint, many = _sized(size, (3510, 1430, 1), (14040, 5070, 4), (28080, 9750, 16))
    return [
        Case("cross-77", video, 77, 16, 64),
        Case("cross-257", video, 257, 12, 128),
        Case("cross-512", video, 512, 12, 128),
        Case("cross-77-d72", video // 2, 77, 16, 72, batch=2, dtype="fp16"),
        Case("cross-300-d112", video // 2, 300, 20, 112, mask="additive"),
        Case("cross-512-d96", video // 4, 512, 24, 96, batch=2, mask="key-padding"),
        Case("short-16", 16, 16, 16, 72, batch=256 * many, layout="transposed"),
        Case("short-49", 49, 49, 8, 64, batch=96 * many, dtype="fp16"),
        Case("short-144", 144, 144, 12, 128, batch=16 * many),
        Case("short-256", 256, 256, 16, 96, batch=6 * many, layout="fused"),
        Case("short-577", 577, 577, 12, 64, batch=3 * many, dtype="fp16"),
        Case("short-1024", 1024, 1024, 16, 72, batch=many),
        Case("d72", joint, joint, 16, 72, dtype="fp16"),
        Case("d96", joint, joint, 12, 96),
        Case("d112", joint, joint, 10, 112),
        Case("gqa-4", joint, joint, 16, 128, group=4),
        Case("gqa-8", joint + 77, joint + 77, 16, 64, group=8, dtype="fp16"),
        Case("batch-2", joint, joint, 6, 128, batch=2),
        Case("transposed", joint, joint, 12, 128, layout="transposed"),
        Case("fused", joint + 1, joint + 1, 10, 64, batch=2, layout="fused"),
    ]


def lengths(size: str) -> list[Case]:
    heads = {2000: 12, 8190: 2, 32760: 1}
    return [
        Case(f"length-{tokens}-d{head_dim}", tokens, tokens, _sized(size, few, 12, 12), head_dim)
        for head_dim in (64, 128)
        for tokens, few in heads.items()
    ]


def long(size: str) -> list[Case]:
    """Ten times Wan's usual length, for the memory column."""
    return [_video("ten-times", (_sized(size, 30, 210, 210), 30, 52), _sized(size, 1, 1, 2), 128)]


def tolerance(size: str) -> list[Case]:
    small = replace(_video("tolerance-1.3b", (_sized(size, 9, 21, 21), 30, 52), 12, 128), inputs="video")
    large = replace(quick(size)[1], name="tolerance-14b")
    noise = replace(_models(size)[0], name="tolerance-noise", tolerance=0.05)
    return [*(replace(case, tolerance=level) for case in (small, large) for level in TOLERANCES), noise]


def paged(size: str) -> list[Case]:
    """A chunk of new frames attends to a cache of earlier ones."""
    queries, keys = _sized(size, (1560, 7800), (4680, 32760), (4680, 32760))
    return [Case("paged", queries, keys, 12, 128, kind="paged")]


def step(size: str) -> list[Case]:
    """A forward pass of Wan 1.3B; on a processor, of one of its blocks."""
    frames, layers = _sized(size, (9, 1), (21, 30), (21, 30))
    return [replace(_video("step", (frames, 30, 52), 12, 128), kind="step", layers=layers)]


def compiled(size: str) -> list[Case]:
    return [replace(case, name="compiled", compiled=True) for case in step(size)]


SUITES: dict[str, Callable[[str], list[Case]]] = {
    suite.__name__: suite for suite in (quick, models, masks, shapes, lengths, long, tolerance, paged, step, compiled)
}


def select(names: list[str], size: str) -> list[Case]:
    """The cases of these suites, and the cases with these names, each once."""
    suites = {name: suite(size) for name, suite in SUITES.items()}
    everything = list(dict.fromkeys(case for cases in suites.values() for case in cases))
    chosen: list[Case] = []
    for name in names:
        found = suites.get(name) or [case for case in everything if case.name == name]
        if not found:
            known = dict.fromkeys([*suites, *(case.name for case in everything)])
            raise ValueError(f"no suite or case is called {name!r}; there are: {', '.join(known)}")
        chosen += found
    return list(dict.fromkeys(chosen))
