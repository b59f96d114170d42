"""Make a video from a prompt, or from a prompt and an image."""

import argparse
import logging
import os
import time
from contextlib import nullcontext
from pathlib import Path
from typing import Any

from lightx2v_xpu import presets
from lightx2v_xpu.cli import model_options, saving
from lightx2v_xpu.cli.options import acceleration
from lightx2v_xpu.errors import UserError

log = logging.getLogger(__name__)

DEFAULT_MODEL = "Wan-AI/Wan2.1-T2V-1.3B-Diffusers"
DEFAULT_OUTPUT = Path("video.mp4")
IMAGES = ("image", "last_image")
SETTINGS = ("negative_prompt", "height", "width", "frames", "steps", "guidance", "fps", "seed")
SAMPLING = ("recipe", "scheduler", "shift", "sigmas")
SCHEDULERS = ("euler", "unipc", "dpm++", "lcm")
RECIPES = ("wan-4step", "wan-lightning", "ltx2-distilled")
"""The keys of `generation`'s tables, which `--help` cannot import without waiting for torch."""


def numbers(text: str) -> tuple[float, ...]:
    if not (parts := text.strip("[]() ").replace(",", " ").split()):
        raise ValueError(text)
    return tuple(map(float, parts))


def guidance(text: str) -> float | tuple[float, ...]:
    values = numbers(text)
    return values[0] if len(values) == 1 else values


def seed(text: str) -> int | str:
    return text if text == "random" else int(text)


def count(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError(f"must be at least 1; got {text}")
    return int(text)


def configure(parser: argparse.ArgumentParser) -> None:
    source = parser.add_mutually_exclusive_group()
    source.add_argument("prompt", nargs="?", metavar="PROMPT", help="what the video shows")
    source.add_argument("--prompts", type=Path, metavar="FILE", help="make a video for each line of a text file")
    source.add_argument("--latents", type=Path, metavar="FILE", help="decode the latents that a failed run saved")
    parser.add_argument(
        "--from",
        dest="source",
        type=Path,
        metavar="VIDEO",
        help="make it again from its record; other options override",
    )
    parser.add_argument("--count", type=count, default=1, metavar="N", help="make N videos, from --seed upwards")
    existing = parser.add_mutually_exclusive_group()
    saving.add_output_options(parser, DEFAULT_OUTPUT, existing)
    existing.add_argument("--resume", action="store_true", help="make only the videos that a batch still lacks")
    parser.add_argument("--preview", type=Path, metavar="FILE.png", help="keep a small picture of each step here")
    parser.add_argument(
        "--compare", action="store_true", help="also make it with the stock pipeline, and print the speed-up and PSNR"
    )

    video = parser.add_argument_group("video (each defaults to the recipe's, or the model's own)")
    video.add_argument("--image", type=Path, metavar="FILE", help="first frame, for an image-to-video model")
    video.add_argument("--last-image", type=Path, metavar="FILE", help="last frame, for a model that takes one")
    video.add_argument("--negative-prompt", metavar="TEXT")
    for name in ("height", "width", "frames", "steps"):
        video.add_argument(f"--{name}", type=int, metavar="N")
    video.add_argument(
        "--guidance", type=guidance, metavar="SCALE", help="1 turns it off; 3.5,1 sets each expert of Wan 2.2"
    )
    video.add_argument("--fps", type=float)
    video.add_argument("--seed", type=seed, metavar="N", help="a number, or random (default: 0)")
    video.add_argument("--recipe", choices=RECIPES, help="the settings that a distilled model or LoRA needs")
    video.add_argument("--scheduler", choices=SCHEDULERS, help="the solver")
    video.add_argument("--sigmas", type=numbers, metavar="LIST", help="each step's noise level, such as 1,0.9,0.6")

    model_options.add_model_options(parser, DEFAULT_MODEL, DEFAULT_MODEL)
    parser.add_argument("--ring", type=int, metavar="N", help="under torchrun, the ring degree (default: the least)")
    parser.set_defaults(made_by=None)


def run(args: argparse.Namespace) -> int:
    if args.latents:
        return _decode(args)
    if args.prompt is None and not (args.prompts or args.source):
        raise UserError("Give a prompt, or one of --prompts, --from and --latents.")
    from lightx2v_xpu import generation
    from lightx2v_xpu.cli import remake
    from lightx2v_xpu.generation.preview import preview_file
    from lightx2v_xpu.placement.devices import pick_device

    record = args.source and generation.read_record(args.source)
    while_loading = remake.fill(args, record) if args.source else nullcontext()
    tolerance = presets.resolve(**acceleration(args)).tolerance
    # Under torchrun, the files may be on the first rank's machine alone.
    first = os.environ.get("RANK", "0") == "0"
    jobs = _jobs(args, record) if first else None
    preview = preview_file(args.preview, args.overwrite or args.resume) if args.preview and first else None
    device = pick_device(args.device)
    from lightx2v_xpu.integration.parallel import check_split, ranks, split_across_ranks

    with ranks(device) as world:
        if not (jobs := world.share(jobs)):
            return 0
        if args.compare and world.size > 1:
            raise UserError("--compare runs on one device.")
        if not first:
            logging.getLogger("lightx2v_xpu").setLevel(logging.WARNING)
        start = time.perf_counter()
        with while_loading:
            if world.size > 1 or args.ring is not None:
                check_split(model_options.sketch(args), world, args.ring, tolerance)
            pipe = model_options.load(args, device=world.device, settings=list(jobs.values()), shift=None)
        split_across_ranks(pipe, world, ring=args.ring)
        _accelerate(pipe, args, len(jobs))
        load_seconds: float | None = time.perf_counter() - start
        for output, settings in jobs.items():
            if not first:
                generation.generate(pipe, settings, lambda done, total: None, decode=False)
                continue
            if args.seed == "random" or args.count > 1:
                log.info("Seed %d for %s", settings.seed, output)
            video = _make(pipe, settings, args, rescue=saving.rescue_for(output), on_preview=preview)
            saved, stages = saving.save(video, output, args, load_seconds)
            log.info("Times: %s", stages)
            print(saved, flush=True)
            load_seconds = None
    return 0


def _jobs(args: argparse.Namespace, record: dict[str, Any] | None) -> dict[Path, Any]:
    """The settings of each video to make, by its output file."""
    from lightx2v_xpu.cli import batch
    from lightx2v_xpu.generation import Settings, random_seed, read_image, read_prompts, settings_from
    from lightx2v_xpu.loading.sources import loading

    prompts = read_prompts(args.prompts) if args.prompts else [args.prompt]
    given: dict[str, Any] = {"prompt": prompts[0], **{name: getattr(args, name) for name in (*SETTINGS, *SAMPLING)}}
    given |= {name: read_image(file) for name in IMAGES if (file := getattr(args, name))}
    given |= {"seed": random_seed()} if args.seed == "random" else {}
    given = {name: value for name, value in given.items() if value is not None}
    with loading(f"the record in {args.source}") if args.source else nullcontext():
        shared = Settings(**given) if record is None else settings_from(record, args.source.parent, **given)
        if args.prompts or args.count > 1:
            prompts = prompts if args.prompts else [shared.prompt]
            return batch.plan(args, shared, prompts, args.output or DEFAULT_OUTPUT)
    if args.resume:
        raise UserError("--resume continues a batch, so it needs --prompts or --count.")
    return {saving.single_output(args, DEFAULT_OUTPUT): shared}


def _accelerate(pipe: Any, args: argparse.Namespace, videos: int) -> None:
    """By the options' preset, unless this repeats a video that was made without one."""
    from lightx2v_xpu.integration import fusion, step_cache

    if args.made_by is None:
        pipe.enable_xpu_acceleration(**acceleration(args))
        fusion.expect(pipe, videos)
        return
    options = presets.resolve(**acceleration(args))
    if args.made_by == "enable_xpu_sdp":
        pipe.enable_xpu_sdp(tolerance=options.tolerance, backend=options.backend)
    step_cache.enable(pipe, options)
    if options.compile:
        fusion.enable(pipe, options)


def _make(pipe: Any, settings: Any, args: argparse.Namespace, **options: Any) -> Any:
    from lightx2v_xpu import generation, report

    if not args.compare:
        return generation.generate(pipe, settings, **options)
    comparison = generation.compare(pipe, settings, **options, **acceleration(args))
    log.info("%s\n\n%s\n", report(pipe), comparison)
    return comparison.accelerated


def _decode(args: argparse.Namespace) -> int:
    needless = [
        name for name in (*IMAGES, *SETTINGS, *SAMPLING, "source", "preview") if getattr(args, name) is not None
    ]
    if needless or args.resume or args.compare or args.count > 1:
        raise UserError("The latents are finished, so --latents takes only options for the model and the output.")
    from lightx2v_xpu.generation import decode_latents

    output = saving.single_output(args, DEFAULT_OUTPUT)
    model = args.model or (None if args.vae else DEFAULT_MODEL)
    video = decode_latents(args.latents, model, args.device, model_options.dtype(args), vae=args.vae)
    print(saving.save(video, output, args)[0])
    return 0
