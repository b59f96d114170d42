"""The videos of `bench video`. This imports no torch, so that `--help` can list them."""

from dataclasses import dataclass

from lightx2v_xpu.presets import PRESETS

STOCK = "stock"
VARIANTS = tuple(name + ending for name in (STOCK, *PRESETS) for ending in ("", "+compile"))


@dataclass(frozen=True)
class VideoCase:
    model: str
    size: tuple[int, int, int]
    """Frames, height and width."""
    blocks: int
    encoder_layers: int
    """This and `blocks` may be fewer than the model's. Their times are then scaled up."""

    @property
    def name(self) -> str:
        return f"wan-{self.model} {self.size[2]}x{self.size[1]}x{self.size[0]}"

    @property
    def grid(self) -> tuple[int, int, int]:
        return (self.size[0] - 1) // 4 + 1, self.size[1] // 16, self.size[2] // 16


CASES = {
    "full": (VideoCase("1.3b", (81, 480, 832), 30, 24), VideoCase("14b", (81, 720, 1280), 4, 24)),
    "medium": (VideoCase("1.3b", (81, 480, 832), 3, 2), VideoCase("14b", (33, 720, 1280), 1, 2)),
    "small": (VideoCase("1.3b", (5, 128, 224), 1, 1),),
}
