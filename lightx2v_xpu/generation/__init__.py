"""From a model's name to a saved video: load, place in memory, generate, compare, save.

diffusers is imported when first needed, so that `devices` and `ipex` answer even where it is broken.
"""

from lightx2v_xpu.generation.comparison import Comparison, compare, psnr
from lightx2v_xpu.generation.decoding import decode_latents
from lightx2v_xpu.generation.files import SavedElsewhere, check_output, free_name, record_path
from lightx2v_xpu.generation.inputs import read_image, read_prompts
from lightx2v_xpu.generation.origin import origin_of
from lightx2v_xpu.generation.pipeline import load_pipeline
from lightx2v_xpu.generation.preview import can_preview
from lightx2v_xpu.generation.progress import Cancelled
from lightx2v_xpu.generation.prompts import forget_prompts
from lightx2v_xpu.generation.recipes import RECIPES, Recipe, recipes_for
from lightx2v_xpu.generation.records import read_record
from lightx2v_xpu.generation.remake import settings_from
from lightx2v_xpu.generation.run import generate
from lightx2v_xpu.generation.schedulers import SCHEDULERS
from lightx2v_xpu.generation.settings import Settings, random_seed, resolve
from lightx2v_xpu.generation.video import Sound, Video, save_video
from lightx2v_xpu.loading.loras import Lora, set_lora_weights
from lightx2v_xpu.placement.place import place

__all__ = [
    "RECIPES",
    "SCHEDULERS",
    "Cancelled",
    "Comparison",
    "Lora",
    "Recipe",
    "SavedElsewhere",
    "Settings",
    "Sound",
    "Video",
    "can_preview",
    "check_output",
    "compare",
    "decode_latents",
    "forget_prompts",
    "free_name",
    "generate",
    "load_pipeline",
    "origin_of",
    "place",
    "psnr",
    "random_seed",
    "read_image",
    "read_prompts",
    "read_record",
    "recipes_for",
    "record_path",
    "resolve",
    "save_video",
    "set_lora_weights",
    "settings_from",
]
