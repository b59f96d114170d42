"""A run of `bench video`: its table and its record."""

from collections.abc import Callable, Sequence
from dataclasses import asdict
from typing import Any

from lightx2v_xpu.bench import video
from lightx2v_xpu.bench.video import Row, Setup
from lightx2v_xpu.bench.video_cases import STOCK, VideoCase
from lightx2v_xpu.choice import machine

FORMAT = 1
BASELINES = (STOCK, f"{STOCK}+compile")
_LINE = "{:<17}{:>6}{:>8}{:>9}{:>8}{:>9}{:>8}{:>12}{:>9}  {}"
HEADER = _LINE.format("seconds", "steps", "prompt", "passes", "decode", "video", "/stock", "/compiled", "first", "")


def run_videos(
    cases: Sequence[VideoCase], variants: Sequence[str], setup: Setup, show: Callable[[str], None] = lambda _: None
) -> dict[str, Any]:
    """Measure stock and `variants`, showing each line when it is known. One that fails does not stop the rest."""
    hardware, versions = machine.hardware(setup.device), machine.versions() | machine.installed("diffusers")
    show(f"{hardware['name']}; {', '.join(f'{name} {version}' for name, version in versions.items())}")
    show("Random weights, with synthetic video tokens in self-attention. `first` is a new process's first video.")
    rows, failures = [], []
    for case in cases:
        show(f"\n{case.name}\n{HEADER.rstrip()}")
        totals: dict[tuple[str, int], float] = {}
        for variant in sorted(dict.fromkeys([STOCK, *variants]), key=lambda name: name not in BASELINES):
            try:
                measured = video.in_new_process(case, variant, setup)
            except Exception as error:
                failures.append({"case": case.name, "variant": variant, "error": f"{type(error).__name__}: {error}"})
                show(f"{variant} failed: {failures[-1]['error']}")
                continue
            for row in measured:
                totals[variant, row.steps] = row.total
                ratios = {
                    name: totals[name, row.steps] / row.total for name in BASELINES if (name, row.steps) in totals
                }
                rows.append(asdict(row) | {"total": row.total, "ratios": ratios})
                show(_line(row, ratios))
            show("\n".join(f"    {name}: {summary}" for name, summary in measured[0].served.items()))
    facts = {"format": FORMAT, "hardware": hardware, "versions": versions, "max_memory": setup.max_memory}
    return facts | {"rounds": setup.rounds, "rows": rows, "failures": failures}


def _line(row: Row, ratios: dict[str, float]) -> str:
    return _LINE.format(
        row.variant,
        row.steps,
        *(f"{seconds:.2f}" for seconds in (*row.seconds.values(), row.total)),
        *(f"{ratios[name]:.2f}x" if name in ratios else "-" for name in BASELINES),
        "-" if row.first is None else f"{row.first:.2f}",
        f"projection from {row.projection}" if row.projection else "",
    ).rstrip()
