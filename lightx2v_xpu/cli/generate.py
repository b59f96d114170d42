"""Make a video from a prompt, or from a prompt and an image."""

import argparse
import logging
import os
from pathlib import Path
from typing import Any

from lightx2v_xpu.cli.model_options import add_model_options, load
from lightx2v_xpu.errors import UserError

log = logging.getLogger(__name__)

DEFAULT_MODEL = "Wan-AI/Wan2.1-T2V-1.3B-Diffusers"
DEFAULT_OUTPUT = Path("video.mp4")
SETTINGS = ("negative_prompt", "height", "width", "frames", "steps", "guidance", "fps", "seed")


def configure(parser: argparse.ArgumentParser) -> None:
    source = parser.add_mutually_exclusive_group(required=True)
    source.add_argument("prompt", nargs="?", metavar="PROMPT", help="what the video shows")
    source.add_argument("--prompts", type=Path, metavar="FILE", help="make a video for each line of a text file")
    source.add_argument("--latents", type=Path, metavar="FILE", help="decode the latents that a failed run saved")
    parser.add_argument(
        "-o", "--output", type=Path, metavar="FILE.mp4", help="default: video.mp4, or the next free name"
    )
    existing = parser.add_mutually_exclusive_group()
    existing.add_argument("--overwrite", action="store_true", help="replace files that exist")
    existing.add_argument("--resume", action="store_true", help="skip the videos of a batch that exist")

    video = parser.add_argument_group("video (each defaults to the model's own)")
    video.add_argument("--image", type=Path, metavar="FILE", help="first frame, for an image-to-video model")
    video.add_argument("--negative-prompt", metavar="TEXT")
    for name in ("height", "width", "frames", "steps"):
        video.add_argument(f"--{name}", type=int, metavar="N")
    video.add_argument("--guidance", type=float, metavar="SCALE", help="1 turns it off, as distilled models need")
    video.add_argument("--fps", type=float)
    video.add_argument("--seed", type=int, default=0, metavar="N", help="default: 0")

    add_model_options(parser, DEFAULT_MODEL, DEFAULT_MODEL)
    parser.add_argument("--ring", type=int, metavar="N", help="under torchrun, the ring degree (default: the least)")


def run(args: argparse.Namespace) -> int:
    import torch

    from lightx2v_xpu import generation
    from lightx2v_xpu.loading.models import outline
    from lightx2v_xpu.placement.devices import pick_device

    if args.latents:
        (output,) = _outputs(args, 1)
        video = generation.decode_latents(
            args.latents, args.model, args.device, args.dtype and getattr(torch, args.dtype)
        )
        print(generation.save_video(video, output, args.overwrite))
        return 0

    # Under torchrun, the files may be on the first rank's machine alone.
    jobs = _jobs(args) if os.environ.get("RANK", "0") == "0" else None
    device = pick_device(args.device)
    from lightx2v_xpu.integration.parallel import check_split, ranks, split_across_ranks

    with ranks(device) as world:
        if not (jobs := world.share(jobs)):
            return 0
        first = world.rank == 0
        if not first:
            logging.getLogger("lightx2v_xpu").setLevel(logging.WARNING)
        if world.size > 1 or args.ring is not None:
            check_split(outline(args.model), world, args.ring, args.tolerance)
        pipe = load(args, device=world.device, settings=list(jobs.values()))
        split_across_ranks(pipe, world, ring=args.ring)
        pipe.enable_xpu_sdp(tolerance=args.tolerance, backend=args.backend)
        for output, settings in jobs.items():
            if first:
                video = generation.generate(pipe, settings, rescue=output.with_suffix(".latents.safetensors"))
                print(generation.save_video(video, output, args.overwrite), flush=True)
            else:
                generation.generate(pipe, settings, lambda done, total: None, decode=False)
    return 0


def _jobs(args: argparse.Namespace) -> dict[Path, Any]:
    """The settings of each video still to make, by its output file."""
    from lightx2v_xpu.generation import Settings, read_image, read_prompts

    prompts = read_prompts(args.prompts) if args.prompts else [args.prompt]
    shared = {name: getattr(args, name) for name in SETTINGS}
    image = args.image and read_image(args.image)
    jobs = {
        output: Settings(prompt, image=image, **shared)
        for prompt, output in zip(prompts, _outputs(args, len(prompts)), strict=True)
        if not (args.resume and output.exists())
    }
    if args.resume:
        log.info("Videos left to make: %d of %d", len(jobs), len(prompts))
    return jobs


def _outputs(args: argparse.Namespace, count: int) -> list[Path]:
    """Where each video goes, checked now so that no work is wasted. A batch is numbered from NAME-001.mp4."""
    from lightx2v_xpu.generation import check_output, free_name

    if args.resume and not args.prompts:
        raise UserError("--resume continues a batch, so it needs --prompts.")
    output = args.output or (DEFAULT_OUTPUT if args.prompts or args.overwrite else free_name(DEFAULT_OUTPUT))
    check_output(output, args.overwrite or bool(args.prompts))
    if not args.prompts:
        return [output]
    outputs = [output.with_stem(f"{output.stem}-{number:03}") for number in range(1, count + 1)]
    if not (args.overwrite or args.resume) and (taken := next(filter(Path.exists, outputs), None)):
        raise UserError(f"{taken} exists. Pass --resume to continue that batch, --overwrite, or another --output.")
    for each in outputs:
        check_output(each, overwrite=True)
    return outputs
