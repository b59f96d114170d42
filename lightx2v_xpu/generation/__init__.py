"""From a model's name to a saved video: load, place in memory, generate, compare, save.

diffusers is imported when first needed, so that `devices` and `ipex` answer even where it is broken.
"""

from lightx2v_xpu.generation.comparison import Comparison, compare, psnr
from lightx2v_xpu.generation.decoding import decode_latents
from lightx2v_xpu.generation.files import check_output, free_name
from lightx2v_xpu.generation.inputs import read_image, read_prompts
from lightx2v_xpu.generation.pipeline import load_pipeline
from lightx2v_xpu.generation.run import generate
from lightx2v_xpu.generation.settings import Settings
from lightx2v_xpu.generation.video import Video, save_video
from lightx2v_xpu.loading.loras import Lora
from lightx2v_xpu.placement.place import place

__all__ = [
    "Comparison",
    "Lora",
    "Settings",
    "Video",
    "check_output",
    "compare",
    "decode_latents",
    "free_name",
    "generate",
    "load_pipeline",
    "place",
    "psnr",
    "read_image",
    "read_prompts",
    "save_video",
]
