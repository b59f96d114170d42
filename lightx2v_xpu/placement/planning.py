"""Estimate the memory that a video needs, and choose the fastest plan that fits."""

import math
import statistics
from collections.abc import Iterator
from itertools import chain
from typing import Any, NamedTuple

from torch import Tensor, nn

from lightx2v_xpu import families
from lightx2v_xpu.families import block_lists
from lightx2v_xpu.linear import Linear
from lightx2v_xpu.placement.devices import GB

PLANS = {
    "resident": "all on the device",
    "encoder-offload": "text encoder freed after use",
    "model-offload": "one model on the device at a time",
    "block-offload": "transformer blocks streamed with prefetch",
}
"""Fastest first. Each one offloads what the one before it does, and more."""

USABLE = 0.9
"""The share of device memory that a plan may fill. The rest goes to fragmentation and workspaces."""
HOST_RESERVE = 4 * GB
PINNED_OVERHEAD = 2
"""torch rounds each pinned allocation up to a power of two."""

HIDDEN_COPIES = 8
"""Tensors of the hidden width alive at a block's peak, an fp32 one counting twice."""
DECODER_COPIES = 16
"""The same for a VAE's full-resolution activations, its caches included."""
ENCODER_SHARE = 0.75
"""What encoding needs, against decoding."""
TILE_PIXELS = 256 * 256
BATCHED_GUIDANCE = ("Allegro", "CogVideoX", "EasyAnimate", "Latte", "LTX", "Mochi", "Sana")


class Needs(NamedTuple):
    """Bytes. The first five are weights."""

    encoders: int
    denoisers: int
    largest_denoiser: int
    streamed_denoiser: int
    """What stays of the largest one when its blocks are streamed: two blocks, and all that is outside them."""
    rest: int
    step: int
    decode: int
    tiled_decode: int
    step_tensor: int = 0
    """The largest single tensor of a step, and then of a whole decode."""
    decode_tensor: int = 0

    @property
    def weights(self) -> int:
        return self.encoders + self.denoisers + self.rest

    def denoising(self, plan: str) -> int:
        """Device memory during a step."""
        leaner = {"model-offload": self.largest_denoiser, "block-offload": self.streamed_denoiser + self.rest}
        return leaner.get(plan, self.weights - self.offloaded(plan)) + self.step

    def decoding(self, plan: str, tiled: bool) -> int:
        return self.beside_vae(plan) + (self.tiled_decode if tiled else self.decode)

    def beside_vae(self, plan: str) -> int:
        """The weights on the device while the VAE runs."""
        return max(self.weights - self.offloaded(plan), self.rest)

    def peak(self, plan: str, tiled: bool) -> int:
        return max(self.denoising(plan), self.decoding(plan, tiled))

    def offloaded(self, plan: str) -> int:
        """The weights that `plan` keeps on the host."""
        return {"resident": 0, "encoder-offload": self.encoders}.get(plan, self.weights)


class Memory(NamedTuple):
    """Bytes open to the pipeline, counting those that its weights fill now."""

    device: int
    host: int
    shared: bool = False
    """The two are the same memory, as on an integrated GPU."""
    largest_allocation: int | None = None


class Plan(NamedTuple):
    name: str
    tiled: bool = False
    pinned: bool = False
    """Streamed blocks wait in pinned memory, which saves a copy on the host for each."""
    spilled: bool = False
    """The encoders' weights are backed by a file, so the host can drop them too."""

    def __str__(self) -> str:
        details = ["encoder weights on disk"] * self.spilled + ["VAE tiled"] * self.tiled
        return f"{self.name} ({', '.join([PLANS[self.name], *details])})"


def choose(needs: Needs, memory: Memory, allowed: list[str], tiled: bool | None = None) -> Plan:
    """The first allowed plan that fits, or else the last.

    Tiles change the pixels and nearly double a decode's time, so whole models make way for it first. Streaming blocks
    would slow every step, so the decode is tiled before that.
    """
    room = memory.device * USABLE
    may_tile = tiled is not False

    def decodes_whole(plan: str) -> bool:
        return needs.decoding(plan, False) <= room and needs.decode_tensor <= (memory.largest_allocation or math.inf)

    # A decode that no plan has room for is no reason to stream the blocks.
    decode_room = max(room, needs.decoding(allowed[-1], may_tile))
    fitting = [
        each for each in allowed if needs.denoising(each) <= room and needs.decoding(each, may_tile) <= decode_room
    ]
    name = (fitting or allowed[-1:])[0]
    if tiled is None:
        if not memory.shared:  # where nothing is gained by making way
            name = next((each for each in fitting if each != "block-offload" and decodes_whole(each)), name)
        tiled = needs.tiled_decode < needs.decode and not decodes_whole(name)
    spare = memory.host - HOST_RESERVE - needs.offloaded(name) - (needs.peak(name, tiled) if memory.shared else 0)
    pinned = name == "block-offload" and not memory.shared and spare > needs.denoisers * PINNED_OVERHEAD
    return Plan(name, tiled, pinned, spilled=name != "resident" and spare < 0)


def estimate(pipe: Any, frames: int, height: int, width: int) -> Needs:
    from lightx2v_xpu.integration.decoder import footprint

    denoisers = families.denoisers(pipe).values()
    largest = max(denoisers, key=size)
    blocks = [size(block) for each in block_lists(largest).values() for block in each]
    encoders, every_denoiser = sum(map(size, families.encoders(pipe).values())), sum(map(size, denoisers))

    token = families.geometry(pipe)
    tokens = ((frames - 1) // token.frames + 1) * (height // token.side) * (width // token.side)
    tokens *= 2 if type(pipe).__name__.startswith(BATCHED_GUIDANCE) else 1
    layers = [layer for layer in largest.modules() if isinstance(layer, nn.Linear)]
    widths = [layer.in_features for layer in layers]
    # The peak is in the feed-forward layer, whose wide activation exists before and after its non-linearity.
    step = tokens * (2 * max(widths) + HIDDEN_COPIES * statistics.mode(widths)) * largest.dtype.itemsize
    # A weight that is stored in 8 bits, or has LoRAs, is made whole for each call.
    remade = (each for each in layers if isinstance(each, Linear) and (each.form or each.updates))
    step += 2 * max((each.in_features * each.out_features for each in remade), default=0) * largest.dtype.itemsize

    per_pixel, output = _stock_decode(pipe.vae, frames), _frames(pipe.vae, frames, height, width)
    tile = TILE_PIXELS if hasattr(pipe.vae, "use_tiling") else height * width
    decode = footprint(pipe.vae, frames, height, width)
    if decode:  # The fast decoder is on, and what it needs for each pixel is less.
        per_pixel = (footprint(pipe.vae, 0, height, width) or 0) // (height * width)
    return Needs(
        encoders=encoders,
        denoisers=every_denoiser,
        largest_denoiser=size(largest),
        streamed_denoiser=size(largest) - sum(blocks) + 2 * max(blocks, default=0),
        rest=sum(map(size, families.modules(pipe).values())) - encoders - every_denoiser,
        step=step,
        decode=decode or per_pixel * height * width + output,
        tiled_decode=per_pixel * min(height * width, tile) + output,
        step_tensor=tokens * max(widths) * largest.dtype.itemsize,
        decode_tensor=2 * per_pixel // DECODER_COPIES * height * width,  # Upsampled, before its channels are halved.
    )


def _stock_decode(vae: Any, frames: int) -> int:
    """Bytes for each pixel of a frame."""
    config = vae.config
    # Wan's decoder takes one latent frame at a time; the others take about ten frames, or their equivalent.
    channels = config.get("decoder_base_dim") or config.get("base_dim") or min(config.get("block_out_channels", [128]))
    at_once = min(frames, 4 if "base_dim" in config else 10)
    return int(at_once * channels * DECODER_COPIES * vae.dtype.itemsize // (config.get("patch_size") or 1) ** 2)


def _frames(vae: Any, frames: int, height: int, width: int) -> int:
    """Three copies of the RGB frames."""
    return int(3 * frames * height * width * 3 * vae.dtype.itemsize)


def left_for_vae(needs: Needs, memory: Memory, plan: Plan) -> Memory:
    """The device's memory beside the weights that are on it while the VAE runs."""
    return memory._replace(device=int(memory.device * USABLE) - needs.beside_vae(plan.name))


def encodes_whole(vae: Any, left: Memory, frames: int, height: int, width: int) -> bool:
    """Encoding stays in fp32, so it can need tiles where the fast decoder does not."""
    working = ENCODER_SHARE * _stock_decode(vae, frames) * height * width
    tensor = 2 * working / DECODER_COPIES
    fits = working + _frames(vae, frames, height, width) <= left.device
    return fits and tensor <= (left.largest_allocation or math.inf)


def size(module: nn.Module) -> int:
    """Bytes of weights, as stored."""
    return sum(tensor.nbytes for tensor in _weights(module))


def size_in_ram(module: nn.Module) -> int:
    """Bytes that the host would get back if the weights left. It counts mapped files as available already."""
    return sum(tensor.nbytes for tensor in _weights(module) if tensor.is_cpu and not is_mapped(tensor))


def is_mapped(tensor: Tensor) -> bool:
    """torch can resize only the memory that it allocated itself. Weights that have other memory are in a file."""
    return not tensor.untyped_storage().resizable()


def _weights(module: nn.Module) -> Iterator[Tensor]:
    return (inner for tensor in chain(module.parameters(), module.buffers()) for inner in stored(tensor))


def stored(tensor: Any) -> Iterator[Tensor]:
    """A quantised tensor poses as a 16-bit one; its bytes are in the tensors that it wraps."""
    if hasattr(tensor, "__tensor_flatten__"):
        for name in tensor.__tensor_flatten__()[0]:
            yield from stored(getattr(tensor, name))
    else:
        yield tensor
