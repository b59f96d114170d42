"""The bundled demonstration model: where it is, and the prompts that it understands."""

import re
from pathlib import Path

from lightx2v_xpu.errors import UserError

MODEL = Path(__file__).parent / "shapes"
"""A stock `WanPipeline` folder, made by training/train.py."""
PREVIEW = MODEL.with_name("preview.safetensors")
"""The layers that take its latents to colours, made by training/preview.py."""

COLOURS = ("red", "orange", "yellow", "green", "blue", "pink")
SHAPES = ("ball", "square", "triangle", "star", "heart", "ring")
DIRECTIONS = ("left", "right", "up", "down")
PLACES = ("hills", "dunes", "sea", "mountains")
LINKS = ("a", "an", "the", "and", "moving", "moves", "to", "over", "above")
WORDS = (*COLOURS, *SHAPES, *DIRECTIONS, *PLACES, *LINKS)
MAX_SHAPES = 2

EXAMPLES = (
    "a red heart moving right and a yellow star moving left over the mountains",
    "an orange ring moving up and a pink square moving down over the sea",
    "a blue ball moving left and a green triangle moving up over the dunes",
    "a yellow star moving down and a red ball moving right over the hills",
    "a pink heart moving up over the dunes",
    "a green ring moving right and an orange triangle moving right over the mountains",
    "a red square moving left over the sea",
    "a blue star moving up and a pink ring moving left over the hills",
    "a yellow triangle moving right and a green heart moving down over the sea",
    "an orange ball moving down and a blue square moving up over the mountains",
)
PROMPT = EXAMPLES[0]


def check_prompt(prompt: str) -> None:
    """Raise `UserError`, listing what the model knows, unless it can draw `prompt`."""
    words = re.findall(r"[^\W_]+", prompt.lower())
    if unknown := [word for word in dict.fromkeys(words) if word not in WORDS]:
        problem = f"does not know {', '.join(map(repr, unknown))}"
    elif not 1 <= (count := sum(word in SHAPES for word in words)) <= MAX_SHAPES:
        problem = f"draws one or two shapes, and this prompt names {count}"
    else:
        return
    known = {"colours": COLOURS, "shapes": SHAPES, "directions": DIRECTIONS, "places": PLACES, "other words": LINKS}
    listing = "".join(f"\n  {kind}: {', '.join(names)}" for kind, names in known.items())
    raise UserError(f'The demonstration model {problem}. It knows{listing}\nFor example: "{PROMPT}"')
