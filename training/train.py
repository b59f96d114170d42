"""Train the bundled text-to-video model on synthetic clips.

    python -m training.train text vae transformer

Each stage loads the pipeline folder, trains one component and saves it, so a run can stop and
resume between stages. `text` starts a new folder. Seeds are fixed, but a stage that ends by the clock,
as the transformer's does, takes more steps on a faster GPU.
"""

import argparse
import itertools
import json
import logging
import random
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from diffusers import AutoencoderKLWan, FlowMatchEulerDiscreteScheduler, WanPipeline, WanTransformer3DModel
from torch import Tensor, nn
from transformers import UMT5Config, UMT5EncoderModel

from lightx2v_xpu.assets import MAX_SHAPES
from training import whole_clip
from training.captions import FEATURES, MAX_TOKENS, describe, new_tokenizer
from training.optimise import Length, Optimiser
from training.scenes import FRAMES, HEIGHT, WIDTH, Renderer, random_scenes

LATENT_CHANNELS = 12
TOKEN_FRAMES, TOKEN_PIXELS = 4, 16  # what one token covers
TEXT_DIM = 64
TEXT_TOKENS = 512  # WanPipeline pads every prompt to this with zeros, and does not mask them
SHIFT = 6.0  # moves training and sampling towards high noise, where the layout is decided
DEFAULTS = {"height": HEIGHT, "width": WIDTH, "num_frames": FRAMES, "num_inference_steps": 8, "guidance_scale": 1.0}

VAE_BATCHES = ((10, 9, 128), (8, 41, 64))  # clips, frames, pixels across the crop
CLIPS_PER_BATCH = {9: 24, 25: 10, FRAMES: 4}  # by frames: about 27,000 tokens each
FRAME_COUNTS = (9, FRAMES, 9, 25, 9, FRAMES)  # taken in turn; short clips show the most scenes for their cost
POOL_BATCHES, REUSE = 64, 16  # encoding a batch costs as much as a step, so each is kept and used several times


def new_pipeline() -> WanPipeline:
    tokenizer = new_tokenizer()
    text = UMT5Config(
        vocab_size=len(tokenizer), d_model=TEXT_DIM, d_kv=16, d_ff=128, num_layers=3, num_heads=4, dropout_rate=0.0
    )
    vae = AutoencoderKLWan(
        base_dim=16,
        decoder_base_dim=32,
        z_dim=LATENT_CHANNELS,
        dim_mult=[1, 2, 2],
        num_res_blocks=1,
        temperal_downsample=[True, True],
        latents_mean=[0.0] * LATENT_CHANNELS,
        latents_std=[1.0] * LATENT_CHANNELS,
        patch_size=2,
        in_channels=12,
        out_channels=12,
    )
    transformer = WanTransformer3DModel(
        num_attention_heads=4,
        attention_head_dim=64,
        in_channels=LATENT_CHANNELS,
        out_channels=LATENT_CHANNELS,
        text_dim=TEXT_DIM,
        freq_dim=128,
        ffn_dim=1024,
        num_layers=6,
    )
    whole_clip.initialise(vae)
    for name, parameter in transformer.named_parameters():
        if "norm_q" in name or "norm_k" in name:  # sharper attention finds the few keys that matter sooner
            nn.init.constant_(parameter, 1.5)
    scheduler = FlowMatchEulerDiscreteScheduler(shift=SHIFT)
    return WanPipeline(tokenizer, UMT5EncoderModel(text), vae, scheduler, transformer)


def train_text(pipe: WanPipeline, length: Length) -> None:
    """Teach the encoder to give each word the colour, shape and direction of its subject."""

    def loss() -> Tensor:
        captions, meanings = describe(random_scenes(48, pipe.device))
        target = F.rms_norm(F.pad(meanings, (0, TEXT_DIM - len(FEATURES))), [TEXT_DIM])
        return F.mse_loss(_embed(pipe, captions), target)[None]

    pipe.text_encoder.encoder.final_layer_norm.requires_grad_(False)
    optimiser = Optimiser(pipe.text_encoder, muon_rate=0.01, adam_rate=0.015)
    optimiser.run((optimiser.step(loss) for _ in itertools.count()), length)


def train_vae(pipe: WanPipeline, length: Length) -> None:
    """Reconstruct crops from noised latents, so that the decoder forgives the transformer's errors."""
    vae, device, render = pipe.vae, pipe.device, Renderer(pipe.device)
    for coder in (vae.encoder, vae.decoder):
        coder.mid_block.attentions.requires_grad_(False)

    def loss(clips: int, frames: int, crop: int) -> Tensor:
        video = render(random_scenes(clips, device), frames, crop).video
        latents = whole_clip.encode(vae, video.bfloat16()).float()
        spread, mean = torch.std_mean(latents, (0, 1, 2, 3))
        noise = 0.25 * torch.rand(clips, 1, 1, 1, 1, device=device) * spread * torch.randn_like(latents)
        error = whole_clip.decode(vae, (latents + noise).bfloat16()) - video
        edges = error.diff(dim=2).abs().mean() + error.diff(dim=3).abs().mean()
        scale = (mean.square() + spread.log().square()).mean()
        return torch.stack([error.abs().mean(), 4 * error.square().mean(), edges, 0.01 * scale])

    optimiser = Optimiser(vae, muon_rate=0.008, adam_rate=0.003)
    steps = [optimiser.prepare(partial(loss, *batch)) for batch in VAE_BATCHES]
    optimiser.run((step() for step in itertools.cycle(steps)), length)

    with torch.no_grad():
        vae.quant_conv.weight[LATENT_CHANNELS:] = 0  # the log-variance: encoding is deterministic
        vae.quant_conv.bias[LATENT_CHANNELS:] = -20
        videos = (render(random_scenes(1, device), 25).video.bfloat16() for _ in range(POOL_BATCHES))
        spread, mean = torch.std_mean(torch.cat([whole_clip.encode(vae, v) for v in videos]).float(), (0, 1, 2, 3))
    vae.register_to_config(latents_mean=mean.tolist(), latents_std=spread.tolist())


def train_transformer(pipe: WanPipeline, length: Length) -> None:
    """Flow matching, with the help of two linear probes that are dropped afterwards.

    Wan's positions are relative, so in pure noise a token must work out where it is: one probe asks
    an early block for that. The other asks a later block how far it is from the centre of each shape
    nearby, which makes the tokens of a shape agree on one outline.
    """
    model, device = pipe.transformer, pipe.device
    if device.type == "cuda":
        for block in model.blocks:
            block.forward = torch.compile(block.forward, dynamic=False)
    position_probe, offset_probe = Probe(model.blocks[1], 3), Probe(model.blocks[3], 2 * MAX_SHAPES)

    def loss(pool: Pool) -> Tensor:
        latents, text, centres = pool.draw()
        clips = len(latents)
        level = ((torch.arange(clips, device=device) + torch.rand(clips, device=device)) / clips).view(-1, 1, 1, 1, 1)
        sigma = SHIFT * level / (1 + (SHIFT - 1) * level)
        noise = torch.randn_like(latents)
        with torch.autocast(device.type, torch.bfloat16, cache_enabled=False):
            velocity = model(torch.lerp(latents, noise, sigma), 1000 * sigma.flatten(), text).sample
        flow = F.mse_loss(velocity.float(), noise - latents)

        position_error = position_probe.read() - (pool.positions / 6 - 1)
        offsets = pool.positions[:, None, 1:] - centres[:, pool.positions[:, 0]]
        nearby = offsets.norm(dim=-1, keepdim=True) < 4
        offset_error = F.smooth_l1_loss(offset_probe.read().view_as(offsets), offsets, reduction="none", beta=0.25)
        return torch.stack(
            [flow, 0.05 * position_error.square().mean(), 0.025 * (offset_error * nearby).sum() / nearby.sum()]
        )

    trained = nn.ModuleList([model, position_probe, offset_probe]).to(device)
    optimiser = Optimiser(trained, muon_rate=0.005, adam_rate=0.002)
    pools = {frames: Pool(pipe, frames) for frames in CLIPS_PER_BATCH}
    steps = {frames: optimiser.prepare(partial(loss, pool)) for frames, pool in pools.items()}

    def take_steps() -> Iterator[Tensor]:
        for frames in itertools.cycle(FRAME_COUNTS):
            pools[frames].age()
            yield steps[frames]()

    optimiser.run(take_steps(), length)


class Probe(nn.Linear):
    """A linear read-out of a block's latest output."""

    def __init__(self, block: Any, outputs: int) -> None:
        super().__init__(block.attn1.inner_dim, outputs)
        self.seen: list[Tensor] = []
        block.register_forward_hook(lambda _block, _inputs, hidden: self.seen.append(hidden))

    def read(self) -> Tensor:
        hidden = F.layer_norm(self.seen.pop(), [self.in_features])
        return F.linear(hidden, self.weight.to(hidden.dtype)) + self.bias


class Pool:
    """Encoded clips of one length, the oldest steadily replaced by new ones."""

    def __init__(self, pipe: WanPipeline, frames: int) -> None:
        self.pipe, self.frames, self.render, self.steps = pipe, frames, Renderer(pipe.device), 0
        config = pipe.vae.config
        self.mean, self.spread = torch.tensor([config.latents_mean, config.latents_std], device=pipe.device)
        self.fields = [torch.stack(x) for x in zip(*(self._new_batch() for _ in range(POOL_BATCHES)), strict=True)]
        grid = frames // TOKEN_FRAMES + 1, HEIGHT // TOKEN_PIXELS, WIDTH // TOKEN_PIXELS
        self.positions = torch.cartesian_prod(*map(torch.arange, grid)).to(pipe.device)

    def draw(self) -> tuple[Tensor, Tensor, Tensor]:
        """Latents, text, and the shapes' centres in tokens: [B, latent frames, MAX_SHAPES, yx]."""
        clips = CLIPS_PER_BATCH[self.frames]
        chosen = torch.randint(POOL_BATCHES * clips, (clips,), device=self.positions.device)
        latents, text, centres = (field.flatten(0, 1)[chosen] for field in self.fields)
        return latents, F.pad(text, (0, 0, 0, TEXT_TOKENS - MAX_TOKENS)), centres

    def age(self) -> None:
        self.steps += 1
        if self.steps % REUSE == 0:
            for field, new in zip(self.fields, self._new_batch(), strict=True):
                field[self.steps // REUSE % POOL_BATCHES] = new

    @torch.no_grad()
    def _new_batch(self) -> tuple[Tensor, Tensor, Tensor]:
        scenes = random_scenes(CLIPS_PER_BATCH[self.frames], self.pipe.device)
        text = _embed(self.pipe, describe(scenes)[0])
        video, paths = self.render(scenes, self.frames)
        latents = (whole_clip.encode(self.pipe.vae, video.bfloat16()) - self.mean) / self.spread
        return latents.movedim(-1, 1), text, paths[:, :, ::TOKEN_FRAMES].transpose(1, 2).flip(-1) / TOKEN_PIXELS - 0.5


def _embed(pipe: WanPipeline, captions: list[str]) -> Tensor:
    """What the pipeline computes for these prompts, up to `MAX_TOKENS`, and differentiable."""
    tokens = pipe.tokenizer(captions, padding="max_length", max_length=MAX_TOKENS, return_tensors="pt").to(pipe.device)
    return (
        pipe.text_encoder(tokens.input_ids, tokens.attention_mask).last_hidden_state * tokens.attention_mask[..., None]
    )


# The function, the component that it trains, and its length. The seconds leave out start-up and compilation.
STAGES = {
    "text": (train_text, "text_encoder", Length(steps=1000, seconds=120)),
    "vae": (train_vae, "vae", Length(steps=5858, seconds=300)),
    "transformer": (train_transformer, "transformer", Length(seconds=360)),
}


def run_stage(stage: str, folder: Path, device: str, length: Length | None = None) -> None:
    train, component, usual_length = STAGES[stage]
    length = length or usual_length
    random.seed(seed := list(STAGES).index(stage))
    torch.manual_seed(seed)
    if stage == "text":
        folder.mkdir(parents=True)
        pipe = new_pipeline()
        train(pipe, length)
        pipe.vae.half()
        pipe.transformer.half()
        pipe.save_pretrained(folder)
        (folder / "generation_defaults.json").write_text(json.dumps({"format": 1, **DEFAULTS, "fps": 24}, indent=2))
    else:
        pipe = WanPipeline.from_pretrained(folder, dtype=torch.float32).to(device)
        train(pipe, length)
        getattr(pipe, component).half().save_pretrained(folder / component)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("stages", nargs="+", choices=STAGES)
    parser.add_argument("--folder", type=Path, default=Path("build/shapes"), help="default: %(default)s")
    parser.add_argument("--device", default="cuda", help="for every stage but text, which runs on the CPU")
    parser.add_argument("--steps", type=int, help="the most steps of each stage, in place of its own length")
    parser.add_argument("--seconds", type=float, help="the most time for each stage, in place of its own length")
    args = parser.parse_args()
    limits = {name: limit for name in Length._fields if (limit := getattr(args, name)) is not None}
    if not all(limit > 0 for limit in limits.values()):
        parser.error("--steps and --seconds must be above 0")
    if args.stages[0] == "text" and args.folder.exists():
        parser.error(f"{args.folder} exists, and the text stage starts a new folder: remove it, or pass --folder")
    if args.stages[0] != "text" and not args.folder.is_dir():
        parser.error(f"there is no folder {args.folder}: run the text stage first")
    if set(args.stages) != {"text"} and args.device.startswith("cuda") and not torch.cuda.is_available():
        parser.error("torch sees no CUDA device: pass --device cpu and a small --steps")
    logging.basicConfig(level=logging.INFO, format="%(asctime)s %(message)s")
    torch.backends.cudnn.benchmark, torch.backends.cudnn.benchmark_limit = True, 4
    for stage in args.stages:
        run_stage(stage, args.folder, args.device, Length(**limits) if limits else None)


if __name__ == "__main__":
    main()
