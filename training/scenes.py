"""Synthetic clips: one or two striped shapes gliding over a layered landscape.

Rendering is tensor operations alone, with no transfer from the host, so a CUDA graph can hold it.
"""

import math
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image, ImageColor, ImageDraw, ImageFilter
from torch import Tensor

from lightx2v_xpu.assets import COLOURS, DIRECTIONS, MAX_SHAPES, PLACES, SHAPES

HEIGHT, WIDTH, FRAMES = 256, 384, 65
SPEED = 2  # pixels a frame
SPRITE = 128  # pixels across a shape with its shadow and margin

PAINTS = {
    "red": "#f01e28",
    "orange": "#ff8208",
    "yellow": "#ffdc0a",
    "green": "#14c83c",
    "blue": "#1464ff",
    "pink": "#ff3cc8",
}
HEADINGS = {"left": (-1, 0), "right": (1, 0), "up": (0, -1), "down": (0, 1)}
# The sky's top and bottom, then three ridges from far to near.
PALETTES = {
    "hills": ("#8fc1e3", "#eef5e6", "#a9c9a4", "#7aab7f", "#4f8463"),
    "dunes": ("#b7a3c9", "#fbe0bd", "#e6bd98", "#c9977a", "#9c6b5c"),
    "sea": ("#a5d3e0", "#fdf1dc", "#86bfc6", "#5798ab", "#356c88"),
    "mountains": ("#1f2350", "#c98c9c", "#7d6493", "#4f4775", "#2b2b4f"),
}
# A ridge's wavelength and height in pixels, and how pointed it is.
RELIEFS = {"hills": (260, 15, 0), "dunes": (330, 17, 0.6), "sea": (84, 6, 0), "mountains": (150, 22, 1)}


class Clips(NamedTuple):
    video: Tensor
    """[B, T, H, W, 3], in [-1, 1]."""
    paths: Tensor
    """[B, MAX_SHAPES, T, xy]: the centres of the shapes in pixels, far outside the frame for absent ones."""


class Scenes(NamedTuple):
    """What a caption can say about each clip of a batch, as indices into the vocabulary."""

    number: Tensor
    """[B]: how many of the shapes appear."""
    place: Tensor
    """[B]"""
    colour: Tensor
    """[B, MAX_SHAPES], as are `shape` and `direction`."""
    shape: Tensor
    direction: Tensor


def random_scenes(batch: int, device: torch.device) -> Scenes:
    def pick(names: tuple[str, ...], *each: int) -> Tensor:
        return torch.randint(len(names), (batch, *each), device=device)

    number = 1 + (torch.rand(batch, device=device) < 0.75)
    return Scenes(number, pick(PLACES), *(pick(names, MAX_SHAPES) for names in (COLOURS, SHAPES, DIRECTIONS)))


class Renderer:
    def __init__(self, device: torch.device) -> None:
        def table(rows: list) -> Tensor:
            return torch.tensor(rows, dtype=torch.float32, device=device)

        self.device = device
        self.size = table([WIDTH, HEIGHT])
        self.headings = table([HEADINGS[name] for name in DIRECTIONS])
        self.reliefs = table([RELIEFS[name] for name in PLACES])
        self.palettes = table([[ImageColor.getrgb(colour) for colour in PALETTES[name]] for name in PLACES]) / 255
        self.sprites = torch.stack([torch.stack([_sprite(s, c) for c in COLOURS]) for s in SHAPES]).to(device)

    def __call__(self, scenes: Scenes, frames: int, crop: int | None = None) -> Clips:
        """The first `frames` of each clip: whole, or cropped near a shape, whose size then varies a little."""
        batch = len(scenes.number)
        times = torch.arange(frames, device=self.device)[:, None] - FRAMES // 2
        paths = self._midpoints(scenes)[:, :, None] + SPEED * times * self.headings[scenes.direction][:, :, None]
        corner = torch.zeros(batch, 2, device=self.device)
        if crop:
            corner = paths[:, 0, frames // 2] - crop / 2 + self._jitter(batch, 2) * crop * 0.7
            corner = corner.clamp(min=0).minimum(self.size - crop)
        x = corner[:, 0, None, None] + torch.arange(crop or WIDTH, device=self.device)
        y = corner[:, 1, None, None] + torch.arange(crop or HEIGHT, device=self.device)[:, None]
        pixels = torch.stack(torch.broadcast_tensors(x, y), -1)

        video = self._landscape(scenes.place, x, y)[:, None]
        for i in range(MAX_SHAPES):
            radius = SPRITE / 2 * (1 + 0.08 * self._jitter(batch, 1, 1, 1, 1) if crop else 1)
            grid = (pixels[:, None] - paths[:, i, :, None, None]) / radius
            sprite = self.sprites[scenes.shape[:, i], scenes.colour[:, i]]
            layer = F.grid_sample(sprite, grid.flatten(1, 2), align_corners=False)
            layer = layer.unflatten(2, (frames, -1)).movedim(1, -1)
            video = torch.addcmul(layer[..., :3], video, 1 - layer[..., 3:])
        return Clips(2 * video - 1, paths)

    def _jitter(self, *shape: int) -> Tensor:
        return 2 * torch.rand(shape, device=self.device) - 1

    def _midpoints(self, scenes: Scenes) -> Tensor:
        """[B, MAX_SHAPES, xy]. A lone shape crosses the middle; two keep to lanes on either side of it."""
        slot, number = torch.arange(MAX_SHAPES, device=self.device)[:, None], scenes.number[:, None, None]
        side, absent = (2 * slot - 1) * (number - 1), slot >= number
        across = 1 - self.headings[scenes.direction].abs()
        return self.size * (0.5 + 0.24 * side * across + 0.06 * self._jitter(*across.shape) + 10 * absent)

    def _landscape(self, place: Tensor, x: Tensor, y: Tensor) -> Tensor:
        """[B, H, W, 3]: a graded sky behind three ridges, each banded along its crest."""
        top, bottom, *ridges = self.palettes[place][:, :, None, None].unbind(1)
        wavelength, height, pointed = self.reliefs[place][:, :, None, None].unbind(1)
        image = torch.lerp(top, bottom, (y / (0.55 * HEIGHT)).clamp(max=1)[..., None])
        for i, colour in enumerate(ridges):
            crest: Tensor | float = HEIGHT * (0.5 + 0.16 * i)
            for octave, weight in ((1.0, 1.0), (0.43, 0.5)):
                wave = torch.sin(2 * math.pi * (octave * x / wavelength + self._jitter(len(place), 1, 1)))
                crest = crest + weight * height * torch.lerp(wave, wave.asin() * 2 / math.pi, pointed)
            depth = (y - crest)[..., None]
            shade = 1.04 - depth / 500 + 0.025 * torch.cos(depth * 2 * math.pi / 18)
            image = torch.lerp(image, colour * shade, (depth / 1.5 + 0.5).clamp(0, 1))
        return image


def _outline(shape: str) -> np.ndarray:
    """The corners of `shape`, as complex numbers of about unit size."""
    turn = np.linspace(0, 2 * np.pi, 120, endpoint=False)
    if shape == "heart":
        dip = 13 * np.cos(turn) - 5 * np.cos(2 * turn) - 2 * np.cos(3 * turn) - np.cos(4 * turn)
        return (16 * np.sin(turn) ** 3 - 1j * (dip + 2)) / 16
    if shape == "star":
        return -1j * np.exp(1j * turn[::12]) * np.tile([1.12, 0.56], 5) + 0.08j
    if shape == "triangle":
        return -1.15j * np.exp(1j * turn[::40]) + 0.22j
    return 1.12 * np.exp(1j * turn[15::30]) if shape == "square" else 0.92 * np.exp(1j * turn)


def _sprite(shape: str, colour: str, zoom: int = 4) -> Tensor:
    """[4, SPRITE, SPRITE], premultiplied RGBA: striped paint, a white rim and a soft shadow."""
    side, unit = SPRITE * zoom, 40 * zoom
    mask = Image.new("L", (side, side))
    draw = ImageDraw.Draw(mask)
    draw.polygon([(side / 2 + unit * z.real, side / 2 + unit * z.imag) for z in _outline(shape)], fill=255)
    if shape == "ring":
        draw.circle((side / 2, side / 2), 0.42 * unit, fill=0)
    rim = mask.filter(ImageFilter.GaussianBlur(3 * zoom)).point(lambda level: 255 * (level > 24))
    shadow = rim.filter(ImageFilter.GaussianBlur(4 * zoom))
    inside, solid, shade = (torch.tensor(np.array(image)) / 255 for image in (mask, rim, shadow))

    diagonal = (torch.arange(side)[:, None] + torch.arange(side) - side) / unit
    stripes = (4 * torch.cos(diagonal * 8)).sigmoid()
    paint = torch.tensor(ImageColor.getrgb(PAINTS[colour]))[:, None, None] / 255
    paint = torch.lerp(paint, torch.ones(()), 0.2 * stripes) * (0.94 - 0.05 * diagonal).clamp(max=1)
    alpha = solid + (1 - solid) * 0.35 * shade.roll((5 * zoom, 3 * zoom), (0, 1))
    return F.avg_pool2d(torch.cat([torch.lerp(solid, paint, inside), alpha[None]]), zoom)
