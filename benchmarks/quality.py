"""What each approximation does to a model's videos: by default the bundled model's, over its ten example prompts.

    python -m benchmarks.quality measure steps presets [--device xpu] [--jobs N] [--model FOLDER --prompt TEXT ...]
    python -m benchmarks.quality draw steps docs/images/steps.png

exact       stock bf16 and exact attention, each against an fp32 run
tolerance   each tolerance against exact attention
early       the share of early steps that run exact
steps       ways to do less than 50 steps, against all 50; in fp16, since bf16's own rounding is about 50 dB
presets     `fast` and `fastest` against stock, 50 steps, with int8 and sparse attention forced on

`measure` keeps each prompt's scores and middle frames in --folder, skips those that are there, and prints medians.
The steps' times mean nothing when several jobs share a GPU.
"""

import argparse
import functools
import json
import math
import multiprocessing
import statistics
import time
from collections import defaultdict
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack
from pathlib import Path
from typing import Any, NamedTuple
from unittest import mock

import numpy as np
import torch
from diffusers import FirstBlockCacheConfig, SeaCacheConfig
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from PIL import Image

from lightx2v_xpu import assets, disable_xpu_acceleration, enable_xpu_acceleration, enable_xpu_sdp, families, report
from lightx2v_xpu.attention import layer
from lightx2v_xpu.choice.machine import hardware, versions
from lightx2v_xpu.generation import Settings, generate, load_pipeline, psnr
from lightx2v_xpu.integration import int8, step_cache
from lightx2v_xpu.presets import PRESETS, Options
from tests.attention.free_planning import free_planning

BLUE, FAINT = "#0068b5", "#888888"
STEPS = 50
OURS = "step_cache"

type Switch = Callable[[Any, ExitStack, str | None], object]
"""Given a pipeline, a stack for what must be undone, and the attention back end."""
type Rows = dict[str, list[dict[str, Any]]]
"""For each run, each prompt's scores."""


class Run(NamedTuple):
    method: str
    setting: float | None = None
    switch: Switch | None = None
    steps: int | None = None
    dtype: torch.dtype = torch.bfloat16

    def __str__(self) -> str:
        return self.method if self.setting is None else f"{self.method} {self.setting:g}"


class Study(NamedTuple):
    reference: Run
    runs: list[Run]
    shown: tuple[str, ...] = ()
    """The runs whose frames the chart sets beside the reference's."""


def within(tolerance: float, share: float | None = None) -> Run:
    def switch(pipe: Any, undo: ExitStack, backend: str | None) -> None:
        enable_xpu_sdp(pipe, tolerance=tolerance, backend=backend)
        if share is not None:
            undo.enter_context(mock.patch.object(layer, "EXACT_SHARE", share))

    return Run("tolerance", tolerance, switch) if share is None else Run("share", share, switch)


def skipping(limit: float, dtype: torch.dtype = torch.float16) -> Run:
    return Run(OURS, limit, lambda pipe, *_: step_cache.enable(pipe, Options(step_cache=limit)), STEPS, dtype)


def cached(method: str, config: Any) -> Run:
    def switch(pipe: Any, undo: ExitStack, _: str | None) -> None:
        for model in families.denoisers(pipe).values():
            model.enable_cache(config)
            undo.callback(model.disable_cache)

    return Run(method, config.threshold, switch, STEPS, torch.float16)


def preset(name: str) -> Run:
    def switch(pipe: Any, undo: ExitStack, backend: str | None) -> None:
        undo.enter_context(free_planning())
        enable_xpu_acceleration(pipe, name, backend=backend, compile=False)
        int8.enable(pipe, PRESETS[name], kernel="reference")

    return Run(name, None, switch, STEPS)


FAST, FASTEST = (PRESETS[name].step_cache for name in ("fast", "fastest"))
EXACT = within(0.0)._replace(method="exact attention", setting=None)
STUDIES = {
    "exact": Study(Run("fp32", dtype=torch.float32), [Run("stock bf16"), EXACT]),
    "tolerance": Study(
        EXACT, [within(each) for each in (0.02, 0.05, 0.10)], ("tolerance 0.02", "tolerance 0.05", "tolerance 0.1")
    ),
    "early": Study(EXACT, [within(0.10, share) for share in (0, 0.1, 0.2, 0.5)]),
    "steps": Study(
        Run("all 50 steps", steps=STEPS, dtype=torch.float16),
        [
            *(skipping(limit) for limit in (FAST / 2, FAST, FASTEST)),
            *(cached("SeaCache", SeaCacheConfig(threshold)) for threshold in (0.06, 0.12, 0.5)),
            # By default it computes at least every third step.
            *(cached("SeaCache, no cap", SeaCacheConfig(t, max_consecutive_cached=0)) for t in (0.1, 0.2, 0.4)),
            *(cached("first-block cache", FirstBlockCacheConfig(threshold)) for threshold in (0.05, 0.1, 0.25)),
            *(Run("fewer steps", steps, steps=steps, dtype=torch.float16) for steps in (28, 20, 13)),
        ],
        (f"{OURS} {FAST}", f"{OURS} {FASTEST}", "first-block cache 0.1", "fewer steps 20"),
    ),
    "presets": Study(
        Run("stock bf16", steps=STEPS),
        [skipping(FAST, torch.bfloat16), skipping(FASTEST, torch.bfloat16), preset("fast"), preset("fastest")],
        ("fast", "fastest"),
    ),
}


@functools.lru_cache(1)
def pipeline(model: str, device: str, dtype: torch.dtype) -> Any:
    return load_pipeline(model, device, dtype=dtype)


def make_clip(args: argparse.Namespace, run: Run, prompt: int) -> tuple[np.ndarray, dict[str, Any]]:
    """The frames, and what the steps cost. A pass counts if it reaches the last block."""
    pipe = pipeline(args.model, args.device, run.dtype)
    # One thread's processor time is what an idle machine would take, so other jobs do not count.
    clock = time.process_time if (args.device, args.threads) == ("cpu", 1) else time.perf_counter
    marks: list[float] = []
    passes: list[None] = []
    with ExitStack() as undo:
        undo.callback(disable_xpu_acceleration, pipe)
        if run.switch:
            run.switch(pipe, undo, args.backend)
        for model in families.denoisers(pipe).values():
            *_, blocks = families.block_lists(model).values()
            *_, last = (each for each in blocks[-1].modules() if isinstance(each, torch.nn.Linear))
            undo.enter_context(last.register_forward_hook(lambda *_: passes.append(None)))
        settings = Settings(args.prompt[prompt], steps=run.steps, frames=args.frames, seed=prompt)
        frames = generate(pipe, settings, lambda *_: marks.append(clock()), rescue=None).frames
        return frames, {"passes": len(passes), "seconds": marks[-1] - marks[0], "report": str(report(pipe))}


def score_prompt(args: argparse.Namespace, name: str, prompt: int) -> None:
    study, stem = STUDIES[name], args.folder / f"{name}-{prompt}"
    reference, whole = make_clip(args, study.reference, prompt)
    scores, middles = {}, [reference[len(reference) // 2]]
    for run in study.runs:
        frames, cost = make_clip(args, run, prompt)
        scores[str(run)] = {
            "psnr": psnr(reference, frames),
            "saving": whole["passes"] / cost["passes"],
            "speedup": whole["seconds"] / cost["seconds"],
            "report": cost["report"],
        }
        if str(run) in study.shown:
            middles.append(frames[len(frames) // 2])
    Image.fromarray(np.hstack(middles)).save(stem.with_suffix(".png"))
    machine = {**hardware(torch.device(args.device)), **versions(), "jobs": args.jobs, "threads": args.threads}
    stem.with_suffix(".json").write_text(json.dumps({"machine": machine, "scores": scores}))


def read(args: argparse.Namespace, name: str) -> Rows:
    rows: Rows = defaultdict(list)
    for path in sorted(args.folder.glob(f"{name}-*.json")):
        for run, scores in json.loads(path.read_bytes())["scores"].items():
            rows[run].append(scores | {"frames": path.with_suffix(".png")})
    return rows


def median(rows: list[dict[str, Any]], key: str) -> float:
    return float(statistics.median(row[key] for row in rows))


def curves(study: Study, rows: Rows) -> dict[str, np.ndarray]:
    """Each method's median savings of passes, in rising order, and the median PSNR at each."""
    points = defaultdict(list)
    for run in study.runs:
        points[run.method].append([median(rows[str(run)], key) for key in ("saving", "psnr")])
    return {method: np.array(sorted(each)).T for method, each in points.items()}


def measure(args: argparse.Namespace) -> None:
    args.folder.mkdir(parents=True, exist_ok=True)
    args.prompt = args.prompt or assets.EXAMPLES
    wanted = [(name, prompt) for name in args.studies for prompt in range(len(args.prompt))]
    missing = [(name, prompt) for name, prompt in wanted if not (args.folder / f"{name}-{prompt}.json").exists()]
    spawn = multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(args.jobs, spawn, torch.set_num_threads, (args.threads,)) as pool:
        for job in [pool.submit(score_prompt, args, *job) for job in missing]:
            job.result()
    for name in args.studies:
        study, rows = STUDIES[name], read(args, name)
        print(f"\n{f'{name}, against {study.reference}':36} median dB  worst dB  fewer passes  faster steps")
        for run, found in rows.items():
            decibels, saving, speedup = (median(found, key) for key in ("psnr", "saving", "speedup"))
            print(f"{run:36} {decibels:9.1f} {min(row['psnr'] for row in found):9.1f} {saving:12.2f}x {speedup:12.2f}x")
        if name == "steps":
            lines = curves(study, rows)
            for saving in lines[OURS][0]:
                equal = (f"{way} {np.interp(saving, x, y, math.nan, math.nan):.1f}" for way, (x, y) in lines.items())
                print(f"At {saving:.2f}x, interpolated dB: {'; '.join(equal)}")


def plot_settings(axes: Axes, rows: Rows, key: str, form: str) -> None:
    labels, values = list(rows), np.array([[row[key] for row in found] for found in rows.values()])
    medians = np.median(values, axis=1)
    each, *_ = axes.plot(labels, values, "o", color=FAINT, markersize=4, alpha=0.6)
    (middle,) = axes.plot(labels, medians, "o", color=BLUE)
    for label, value in zip(labels, medians, strict=True):
        axes.annotate(form.format(value), (label, value), (9, -3), textcoords="offset points", color=BLUE)
    axes.legend([each, middle], ["one prompt", "median"], frameon=False)
    axes.set(xlim=(-0.3, len(labels) - 0.5))


def plot_methods(axes: Axes, study: Study, rows: Rows) -> None:
    for (method, line), marker in zip(curves(study, rows).items(), "osD^v", strict=False):
        colour, width = (BLUE, 2.5) if method == OURS else (FAINT, 1)
        axes.plot(*line, marker=marker, color=colour, linewidth=width, label=method)
    for name, limit in (("fast", FAST), ("fastest", FASTEST)):
        point = median(rows[f"{OURS} {limit}"], "saving"), median(rows[f"{OURS} {limit}"], "psnr")
        axes.annotate(f"{name}: {point[0]:.2f}x, {point[1]:.1f} dB", point, (8, 6), textcoords="offset points", c=BLUE)
    axes.legend(frameon=False)
    axes.set(xlabel="Times fewer passes, median")


def draw(args: argparse.Namespace) -> None:
    """The scores, above the middle frames of the prompts with the median and the worst PSNR."""
    study, rows = STUDIES[args.study], read(args, args.study)
    figure = Figure(figsize=(11, 7), layout="constrained")
    above, below = figure.subfigures(2, squeeze=False)[:, 0]
    titles = [f"PSNR against {study.reference}, dB"]
    if args.study == "steps":
        plot_methods(above.subplots(), study, rows)
    else:
        left, right = above.subplots(1, 2)
        timed = args.study == "tolerance"
        plot_settings(left, rows, "psnr", "{:.1f}")
        plot_settings(right, rows, "speedup" if timed else "saving", "{:.2f}x")
        titles.append("Speed-up of the steps" if timed else "Times fewer passes")
    for axes, title in zip(above.axes, titles, strict=True):
        axes.set_title(title, loc="left", weight="bold")
        axes.spines[["top", "right"]].set_visible(False)

    ours = [name for name in study.shown if name.startswith(study.runs[0].method)] or study.shown
    ranked = np.argsort([row["psnr"] for row in rows[ours[-1]]])
    shown = {"Median prompt": ranked[len(ranked) // 2], "Worst prompt": ranked[0]}
    for row, (name, prompt) in zip(below.subplots(len(shown), len(study.shown) + 1), shown.items(), strict=True):
        frames = np.hsplit(np.array(Image.open(rows[ours[-1]][prompt]["frames"])), len(row))
        captions = [f"{run}: {rows[run][prompt]['psnr']:.1f} dB" for run in study.shown]
        for axes, frame, caption in zip(row, frames, [f"{name}, {study.reference}", *captions], strict=True):
            axes.imshow(frame)
            axes.set_title(caption, fontsize=9)
            axes.set_axis_off()
    figure.savefig(args.output, dpi=130)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--folder", type=Path, default=Path("build/quality"), help="default: %(default)s")
    commands = parser.add_subparsers(required=True)
    measuring, drawing = map(commands.add_parser, ("measure", "draw"))
    measuring.add_argument("studies", nargs="+", choices=STUDIES)
    measuring.add_argument("--model", default=str(assets.MODEL), help="give each model a --folder of its own")
    measuring.add_argument("--prompt", action="append", help="may be repeated")
    measuring.add_argument("--frames", type=int)
    measuring.add_argument("--device", default="cpu")
    measuring.add_argument("--backend")
    measuring.add_argument("--jobs", type=int, default=1, help="prompts to work on at once")
    measuring.add_argument("--threads", type=int, default=torch.get_num_threads(), help="for each job")
    drawing.add_argument("study", choices=[name for name, study in STUDIES.items() if study.shown])
    drawing.add_argument("output", type=Path, help="a .png file")
    measuring.set_defaults(run=measure)
    drawing.set_defaults(run=draw)
    args = parser.parse_args()
    args.run(args)


if __name__ == "__main__":
    main()
