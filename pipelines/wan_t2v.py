"""Text to video with Wan 2.1 or 2.2."""

import argparse

import lightx2v_xpu
from lightx2v_xpu.generation import Settings, generate, save_video

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("prompt")
parser.add_argument("--negative-prompt", help="such as: still, blurred, overexposed, subtitles, deformed")
parser.add_argument("--model", default="Wan-AI/Wan2.1-T2V-1.3B-Diffusers")
args = parser.parse_args()

settings = Settings(args.prompt, negative_prompt=args.negative_prompt, seed=42)
pipe = lightx2v_xpu.load_pipeline(args.model, settings=settings)
pipe.enable_xpu_acceleration()  # With "fast" or "fastest" it is faster still, and no longer exact.

video = generate(pipe, settings)
print(lightx2v_xpu.report(pipe))
print("Saved", save_video(video, "wan_t2v.mp4"))
