"""Text to video with CogVideoX."""

import argparse

import lightx2v_xpu
from lightx2v_xpu.generation import Settings, generate, save_video

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("prompt")
parser.add_argument("--model", default="zai-org/CogVideoX-5b")
args = parser.parse_args()

settings = Settings(args.prompt, seed=42)
pipe = lightx2v_xpu.load_pipeline(args.model, settings=settings)
pipe.enable_xpu_acceleration()  # With "fast" or "fastest" it is faster still, and no longer exact.

video = generate(pipe, settings)
print(lightx2v_xpu.report(pipe))
print("Saved", save_video(video, "cogvideox.mp4"))
