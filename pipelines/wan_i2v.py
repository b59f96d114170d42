"""Image to video with Wan 2.1 or 2.2."""

import argparse

import lightx2v_xpu
from lightx2v_xpu.generation import Settings, generate, read_image, save_video

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("image")
parser.add_argument("prompt")
parser.add_argument("--model", default="Wan-AI/Wan2.1-I2V-14B-480P-Diffusers")
args = parser.parse_args()

settings = Settings(args.prompt, image=read_image(args.image), seed=42)  # The video takes the image's shape.
pipe = lightx2v_xpu.load_pipeline(args.model, settings=settings)
pipe.enable_xpu_acceleration()  # With "fast" or "fastest" it is faster still, and no longer exact.

video = generate(pipe, settings)
print(lightx2v_xpu.report(pipe))
print("Saved", save_video(video, "wan_i2v.mp4"))
