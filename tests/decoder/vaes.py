"""Small Wan VAEs with random weights, of both generations."""

import torch
from diffusers import AutoencoderKLWan

from lightx2v_xpu.bench.wan import fill

CONFIGS = {
    "2.1": {"base_dim": 8, "z_dim": 4},
    "2.2": {"base_dim": 4, "decoder_base_dim": 8, "z_dim": 4, "is_residual": True, "in_channels": 12}
    | {"out_channels": 12, "patch_size": 2, "scale_factor_spatial": 16},
}


def wan_vae(version="2.1", device="cpu"):
    with torch.device("meta"):
        vae = AutoencoderKLWan(**CONFIGS[version], num_res_blocks=1)
    vae = fill(vae, torch.float32, torch.device(device))
    for name, weight in vae.named_parameters():
        if "gamma" in name:
            weight.uniform_(0.5, 1.5)
    return vae


def psnr(frames, exact):
    return float(10 * (4 / (frames.float() - exact).square().mean()).log10())
