"""Serve the web page for a pipeline that you set up yourself. `lightx2v-xpu ui` does the same from options."""

import argparse

import lightx2v_xpu
from lightx2v_xpu.ui import serve

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--model", default="Wan-AI/Wan2.1-T2V-1.3B-Diffusers")
args = parser.parse_args()

serve(lightx2v_xpu.load_pipeline(args.model))
