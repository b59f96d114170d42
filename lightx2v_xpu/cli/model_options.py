"""The options that say which model to load and how, for `generate` and `ui`."""

import argparse
from typing import Any

from lightx2v_xpu.cli.options import add_acceleration_options, add_dtype_option, check_backend
from lightx2v_xpu.errors import UserError

PLANS = ("resident", "encoder-offload", "model-offload", "block-offload")
"""The keys of `planning.PLANS`, which `--help` cannot import without waiting for torch."""
DTYPES = ("bfloat16", "float16", "float32")
FILES = ("text_encoder", "vae", "image_encoder")
AS_GIVEN = ("device", "transformer", *FILES, "shift", "plan", "max_memory", "tile_vae")
"""Options that `load_pipeline` takes under the same name."""
LORA_TARGETS = {"lora": None, "lora_high_noise": "transformer", "lora_low_noise": "transformer_2"}


def weighted_file(text: str) -> tuple[str, float]:
    """FILE or FILE:WEIGHT. A drive letter's colon is never followed by a number alone."""
    file, _, weight = text.rpartition(":")
    try:
        return (file, float(weight)) if file else (text, 1.0)
    except ValueError:
        return text, 1.0


def add_model_options(parser: argparse.ArgumentParser, default: str | None, described: str) -> None:
    model = parser.add_argument_group("model")
    parser.set_defaults(default_model=default)
    model.add_argument(
        "--model", help=f"Hub name or folder of a pipeline (default: Wan as --transformer shows it, or {described})"
    )
    model.add_argument(
        "--transformer",
        action="append",
        default=[],
        metavar="FILE",
        help="safetensors or GGUF file, or owner/repository/file, to use as its transformer; twice for Wan 2.2",
    )
    for slot in FILES:
        words = slot.replace("_", " ").replace("vae", "VAE")
        model.add_argument(f"--{slot.replace('_', '-')}", metavar="FILE", help=f"likewise, for its {words}")
    lora: dict[str, Any] = {"action": "append", "default": [], "type": weighted_file, "metavar": "FILE[:WEIGHT]"}
    model.add_argument("--lora", **lora, help="LoRA file, or owner/repository/file; may be repeated")
    model.add_argument("--lora-high-noise", **lora, help="LoRA for Wan 2.2's first expert only")
    model.add_argument("--lora-low-noise", **lora, help="LoRA for Wan 2.2's second expert only")
    model.add_argument("--shift", type=float, help="the scheduler's flow shift, if a distilled LoRA names one")

    speed = parser.add_argument_group("speed and memory")
    add_acceleration_options(speed)
    add_dtype_option(speed, DTYPES, "default: bfloat16")
    speed.add_argument("--plan", choices=PLANS, help="where weights are kept (default: the fastest that fits)")
    speed.add_argument("--max-memory", type=float, metavar="GB", help="device memory to stay within")
    speed.add_argument("--tile-vae", action=argparse.BooleanOptionalAction, help="default: when memory requires it")


def load(args: argparse.Namespace, **overrides: Any) -> Any:
    """The pipeline that the options describe, placed but not yet accelerated."""
    from lightx2v_xpu.generation import Lora, load_pipeline

    loras = [Lora(file, weight, to) for option, to in LORA_TARGETS.items() for file, weight in getattr(args, option)]
    options = {name: getattr(args, name) for name in AS_GIVEN} | overrides
    check_backend(args.backend, options["device"])
    if args.dtype == "float32" and args.backend not in (None, "torch"):
        raise UserError(f"The {args.backend} back end is for bfloat16 and float16. Leave --dtype out.")
    return load_pipeline(_model(args), **options, loras=loras, int8=bool(args.int8), dtype=dtype(args))


def sketch(args: argparse.Namespace) -> Any:
    """That pipeline with no weights."""
    from lightx2v_xpu.loading.files import Files
    from lightx2v_xpu.loading.models import outline

    return outline(_model(args), Files.find(args.transformer, **{slot: getattr(args, slot) for slot in FILES}))


def dtype(args: argparse.Namespace) -> Any:
    import torch

    return args.dtype and getattr(torch, args.dtype)


def _model(args: argparse.Namespace) -> str | None:
    return args.default_model if args.model is None and not args.transformer else args.model
