"""What the plugin does to the bundled model's videos, over its ten example prompts.

    python -m benchmarks.quality generate exact tolerance early [--jobs N]
    python -m benchmarks.quality score
    python -m benchmarks.quality draw docs/images/tolerance.png

exact       stock bf16 and exact mode, each against an fp32 run
tolerance   each tolerance against exact mode
early       the share of early steps that run exact

`generate` keeps every clip in --folder, and skips those that are there. `score` compares them and writes
scores.json, from which `draw` makes the chart.
"""

import argparse
import functools
import json
import statistics
import time
from collections import defaultdict
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from matplotlib.figure import Figure
from PIL import Image

from lightx2v_xpu import assets, disable_xpu_sdp, enable_xpu_sdp
from lightx2v_xpu.choice.machine import hardware, versions
from lightx2v_xpu.generation import Settings, generate, load_pipeline, psnr
from lightx2v_xpu.generation.files import write_whole
from lightx2v_xpu.integration import steps

BLUE, FAINT = "#0068b5", "#888888"


class Run(NamedTuple):
    name: str
    tolerance: float | None = None
    """None is stock attention."""
    share: float = steps.EXACT_SHARE
    dtype: torch.dtype = torch.bfloat16


class Study(NamedTuple):
    reference: Run
    runs: list[Run]
    prompts: int


def within(tolerance: float, share: float = steps.EXACT_SHARE) -> Run:
    return Run(f"tolerance {tolerance:.2f}, share {share:g}", tolerance, share)


EXACT = Run("exact", 0.0)
STUDIES = {
    "exact": Study(Run("fp32", dtype=torch.float32), [Run("stock bf16"), EXACT], 10),
    "tolerance": Study(EXACT, [within(tolerance) for tolerance in (0.02, 0.05, 0.10)], 10),
    "early": Study(EXACT, [within(0.10, share) for share in (0, 0.1, 0.2, 0.5)], 5),
}


@functools.cache
def pipeline(device: str, dtype: torch.dtype) -> Any:
    return load_pipeline(assets.MODEL, device, dtype=dtype)


def clip_file(folder: Path, run: Run, prompt: int) -> Path:
    return folder / f"{run.name}, prompt {prompt}.npz"


def make_clip(args: argparse.Namespace, run: Run, prompt: int) -> None:
    pipe = pipeline(args.device, run.dtype)
    disable_xpu_sdp(pipe)
    if run.tolerance is not None:
        enable_xpu_sdp(pipe, tolerance=run.tolerance, backend=args.backend)
    steps.EXACT_SHARE = run.share
    # One thread's processor time is what an idle machine would take, so other jobs do not count.
    clock = time.process_time if (args.device, args.threads) == ("cpu", 1) else time.perf_counter
    marks: list[float] = []
    video = generate(
        pipe, Settings(assets.EXAMPLES[prompt], seed=prompt), lambda *_: marks.append(clock()), rescue=None
    )
    seconds = marks[-1] - marks[0]
    machine = {**hardware(torch.device(args.device)), **versions(), "jobs": args.jobs, "threads": args.threads}

    def save(path: Path) -> None:
        with path.open("wb") as file:
            np.savez(file, frames=video.frames, seconds=seconds, machine=json.dumps(machine))

    write_whole(clip_file(args.folder, run, prompt), save)
    print(f"{run.name}, prompt {prompt}: steps took {seconds:.1f} s", flush=True)


def generate_clips(args: argparse.Namespace) -> None:
    args.folder.mkdir(parents=True, exist_ok=True)
    studies = [STUDIES[name] for name in args.studies]
    wanted = [(run, n) for each in studies for n in range(each.prompts) for run in (each.reference, *each.runs)]
    missing = [job for job in dict.fromkeys(wanted) if not clip_file(args.folder, *job).exists()]
    with ProcessPoolExecutor(args.jobs, initializer=torch.set_num_threads, initargs=(args.threads,)) as pool:
        for job in [pool.submit(make_clip, args, *job) for job in missing]:
            job.result()


def complete_prompts(folder: Path, study: Study) -> Iterator[tuple[int, list[dict[str, Any]]]]:
    """Each prompt that has all its clips, the reference first."""
    for prompt in range(study.prompts):
        files = [clip_file(folder, run, prompt) for run in (study.reference, *study.runs)]
        if all(file.exists() for file in files):
            yield prompt, [dict(np.load(file)) for file in files]


def score(args: argparse.Namespace) -> None:
    scores: dict[str, Any] = {}
    for name, study in STUDIES.items():
        rows = scores[name] = defaultdict(list)
        for prompt, (reference, *clips) in complete_prompts(args.folder, study):
            scores["machine"] = json.loads(str(reference["machine"]))
            for run, clip in zip(study.runs, clips, strict=True):
                speedup = float(reference["seconds"] / clip["seconds"])
                rows[run.name].append({"psnr": psnr(reference["frames"], clip["frames"]), "speedup": speedup})
            if name == "tolerance":
                middles = [clip["frames"][len(clip["frames"]) // 2] for clip in (reference, *clips)]
                Image.fromarray(np.hstack(middles)).save(args.folder / f"frames-{prompt}.png")
        print(f"\n{name + ', against ' + study.reference.name:30} prompts  mean dB  worst dB  median speed-up of steps")
        for run, found in rows.items():
            decibels, speedup = [row["psnr"] for row in found], statistics.median(row["speedup"] for row in found)
            print(f"{run:30} {len(found):7} {statistics.mean(decibels):8.1f} {min(decibels):9.1f} {speedup:8.2f}")
    (args.folder / "scores.json").write_text(json.dumps(scores))


def draw(args: argparse.Namespace) -> None:
    """Each prompt's PSNR and speed-up, above the middle frames of the prompts with the median and the worst PSNR."""
    scores = json.loads((args.folder / "scores.json").read_bytes())["tolerance"]
    labels = [f"{run.tolerance:.2f}" for run in STUDIES["tolerance"].runs]
    figure = Figure(figsize=(10, 7), layout="constrained")
    above, below = figure.subfigures(2, height_ratios=(3, 4), squeeze=False)[:, 0]

    panels = {"psnr": ("PSNR against exact attention, dB", "{:.1f}"), "speedup": ("Speed-up of the steps", "{:.2f}x")}
    for axes, (key, (title, form)) in zip(above.subplots(1, 2), panels.items(), strict=True):
        values = np.array([[row[key] for row in rows] for rows in scores.values()])
        medians = np.median(values, axis=1)
        each, *_ = axes.plot(labels, values, "o", color=FAINT, markersize=4, alpha=0.6)
        (middle,) = axes.plot(labels, medians, "o-", color=BLUE)
        offset = (9, 6 if medians[-1] < medians[0] else -14)  # Clear of the line.
        for label, median in zip(labels, medians, strict=True):
            axes.annotate(form.format(median), (label, median), offset, textcoords="offset points", color=BLUE)
        axes.legend([each, middle], ["one prompt", "median"], frameon=False)
        axes.set(xlabel="Tolerance", xlim=(-0.3, len(labels) - 0.6))
        axes.set_title(title, loc="left", weight="bold")
        axes.spines[["top", "right"]].set_visible(False)

    ranked = np.argsort([row["psnr"] for row in [*scores.values()][-1]])
    shown = {"Median prompt": ranked[len(ranked) // 2], "Worst prompt": ranked[0]}
    for row, (name, prompt) in zip(below.subplots(len(shown), len(labels) + 1), shown.items(), strict=True):
        frames = np.hsplit(np.array(Image.open(args.folder / f"frames-{prompt}.png")), len(row))
        titles = [
            f"{label}: {rows[prompt]['psnr']:.1f} dB" for label, rows in zip(labels, scores.values(), strict=True)
        ]
        for axes, frame, title in zip(row, frames, [f"{name}, exact", *titles], strict=True):
            axes.imshow(frame)
            axes.set_title(title, fontsize=10)
            axes.set_axis_off()
    figure.savefig(args.output, dpi=150)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--folder", type=Path, default=Path("build/quality"), help="default: %(default)s")
    commands = parser.add_subparsers(required=True)
    making, scoring, drawing = map(commands.add_parser, ("generate", "score", "draw"))
    making.add_argument("studies", nargs="+", choices=STUDIES)
    making.add_argument("--device", default="cpu")
    making.add_argument("--backend", default="cpu")
    making.add_argument("--jobs", type=int, default=1, help="clips to make at once")
    making.add_argument("--threads", type=int, default=torch.get_num_threads(), help="for each job")
    drawing.add_argument("output", type=Path, help="a .png file")
    for command, function in ((making, generate_clips), (scoring, score), (drawing, draw)):
        command.set_defaults(run=function)
    args = parser.parse_args()
    args.run(args)


if __name__ == "__main__":
    main()
