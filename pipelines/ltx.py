"""Text or image to video with LTX-Video."""

import argparse

import lightx2v_xpu
from lightx2v_xpu.generation import Settings, generate, read_image, save_video

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--image")
parser.add_argument("prompt")
parser.add_argument("--model", default="Lightricks/LTX-Video")
args = parser.parse_args()

image = read_image(args.image) if args.image else None
settings = Settings(args.prompt, image=image, negative_prompt="jittery, blurred, distorted", seed=42)
pipe = lightx2v_xpu.load_pipeline(args.model, settings=settings)
pipe.enable_xpu_acceleration()  # With "fast" or "fastest" it is faster still, and no longer exact.

video = generate(pipe, settings)
print(lightx2v_xpu.report(pipe))
print("Saved", save_video(video, "ltx.mp4"))
