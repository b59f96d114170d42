"""Whole videos, from prompt to frames, through the public API: Wan at its real sizes, with random weights.

Each variant makes 4-step videos in a process of its own, so that its first one is as cold as a user's.
"""

import itertools
import multiprocessing
import statistics
import time
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from diffusers import WanPipeline

from lightx2v_xpu import assets, presets
from lightx2v_xpu.attention.layer import exact_steps
from lightx2v_xpu.bench import wan
from lightx2v_xpu.bench.video_cases import STOCK, VideoCase
from lightx2v_xpu.bench.workload import video_qkv
from lightx2v_xpu.choice.timing import wait
from lightx2v_xpu.integration import enable_xpu_acceleration, report, step_cache
from lightx2v_xpu.placement.place import place, placement_of

SHORT, LONG = 4, 50
"""The steps of a distilled model, without guidance, and of a base model, with it."""
BUNDLED = {"num_frames": 33, "height": 128, "width": 192, "guidance_scale": 1.0}


class Stages(NamedTuple):
    prompt: float
    steps: tuple[float, ...]
    decode: float
    """With the frames' way to the host."""


@dataclass(frozen=True)
class Setup:
    device: torch.device
    backend: str | None = None
    max_memory: float | None = None
    rounds: int = 3


@dataclass
class Row:
    case: VideoCase
    variant: str
    steps: int
    seconds: dict[str, float]
    """Warm, by stage."""
    first: float | None
    """The whole of a new process's first video, with whatever checks and compilation were not cached."""
    projection: str | None
    """What was scaled up, if the figures were not measured as they stand."""
    served: dict[str, str] = field(default_factory=dict)

    @property
    def total(self) -> float:
        return sum(self.seconds.values())


def build(case: VideoCase, variant: str, setup: Setup) -> Any:
    """`variant` is "stock" or a preset, either of which may end in "+compile"."""
    name, _, compile = variant.partition("+")
    device, model = setup.device, wan.MODELS[case.model]
    transformer = wan.transformer(device, torch.bfloat16, **model | {"num_layers": case.blocks})
    profile = "wan-14b" if case.model == "14b" else "wan-1.3b"
    wan.substitute(transformer, *video_qkv(case.grid, model["num_attention_heads"], 128, profile, device=str(device)))
    pipe = WanPipeline(transformer=transformer, **wan.other_parts(case.model == "small", device, case.encoder_layers))
    pipe.set_progress_bar_config(disable=True)
    place(pipe.to("cpu") if setup.max_memory else pipe, device, max_memory=setup.max_memory, size=case.size)
    if name != STOCK:
        enable_xpu_acceleration(pipe, name, compile=bool(compile) or None, backend=setup.backend)
    elif compile:
        transformer.compile_repeated_blocks()
    return pipe


def make(pipe: Any, case: VideoCase, device: torch.device, seed: int) -> Stages:
    marks: list[float] = []

    def mark(*_: Any) -> dict[str, Any]:
        wait(device)
        marks.append(time.perf_counter())
        return {}

    def first_pass(*_: Any) -> None:
        hook.remove()
        mark()

    hook = pipe.transformer.register_forward_pre_hook(first_pass)
    frames, height, width = case.size
    mark()
    pipe(
        "a cat", num_frames=frames, height=height, width=width, num_inference_steps=SHORT, guidance_scale=1.0,
        generator=torch.Generator().manual_seed(seed), callback_on_step_end=mark,
    )  # fmt: skip
    mark()
    prompt, *steps, decode = (b - a for a, b in itertools.pairwise(marks))
    return Stages(prompt, tuple(steps), decode)


def measure(case: VideoCase, variant: str, setup: Setup) -> list[Row]:
    pipe = build(case, variant, setup)
    first, *warm = (make(pipe, case, setup.device, seed) for seed in range(1 + setup.rounds))
    found = report(pipe)
    preset = presets.PRESETS.get(variant.partition("+")[0], presets.Options())
    short, long = rows(case, variant, first, warm, computed_steps(preset.step_cache, setup.device))
    short.served = {"placement": placement.summary if (placement := placement_of(pipe)) else ""}
    if found.parts:
        short.served |= {"attention": found.summary} | {name: part.summary for name, part in found.parts.items()}
    return [short, long]


def rows(case: VideoCase, variant: str, first: Stages, warm: list[Stages], computed: tuple[float, float]) -> list[Row]:
    """The measured video, and the 50-step one that follows from its passes and from the steps that are `computed`."""
    blocks, layers = wan.MODELS[case.model]["num_layers"], wan.text_encoder_config(case.model == "small")["num_layers"]
    depth, text = blocks / case.blocks, layers / case.encoder_layers
    prompt = text * statistics.median(each.prompt for each in warm)
    decode = statistics.median(each.decode for each in warm)
    steps = [depth * statistics.median(each) for each in zip(*(each.steps for each in warm), strict=True)]
    short = {"prompt": prompt, "steps": sum(steps), "decode": decode}
    scaled = [f"{case.blocks} of {blocks} blocks"] * (depth != 1)
    scaled += [f"{case.encoder_layers} of {layers} encoder layers"] * (text != 1)
    # What a first video adds is paid once, however many blocks follow.
    extra = _total(first) - statistics.median(map(_total, warm))
    early = exact_steps(SHORT)
    passes = statistics.fmean(steps[:early]) * computed[0] + statistics.fmean(steps[early:]) * computed[1]
    long = {"prompt": 2 * prompt, "steps": 2 * passes, "decode": decode}
    skipping = [f"the bundled model's {sum(computed):.1f} computed steps"] * (sum(computed) < LONG)
    return [
        Row(case, variant, SHORT, short, sum(short.values()) + extra, ", ".join(scaled) or None),
        Row(case, variant, LONG, long, None, ", ".join([f"{SHORT} steps", *scaled, *skipping])),
    ]


def _total(stages: Stages) -> float:
    return stages.prompt + sum(stages.steps) + stages.decode


def computed_steps(limit: float, device: torch.device) -> tuple[float, float]:
    """Of 50 steps, how many are computed with exact attention and how many later, on average.

    Random weights say nothing about that, so it is counted on the bundled model, which is more forgiving than Wan.
    """
    early = exact_steps(LONG)
    if not limit:
        return early, LONG - early
    pipe = place(WanPipeline.from_pretrained(assets.MODEL), device)
    pipe.set_progress_bar_config(disable=True)
    step_cache.enable(pipe, presets.Options(step_cache=limit))
    skipped: list[int] = []
    prompts = assets.EXAMPLES[: 1 if device.type == "cpu" else 5]
    for seed, prompt in enumerate(prompts):
        generator = torch.Generator().manual_seed(seed)
        pipe(prompt, **BUNDLED, num_inference_steps=LONG, generator=generator, output_type="latent")
        skipped += report(pipe).parts["steps"].details["skipped"]
    among_early = sum(step < early for step in skipped) / len(prompts)
    return early - among_early, LONG - early - (len(skipped) / len(prompts) - among_early)


def in_new_process(case: VideoCase, variant: str, setup: Setup) -> list[Row]:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        return process.submit(measure, case, variant, setup).result()
