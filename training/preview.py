"""Train the bundled model's preview: a few layers that take each latent, with its neighbours, to its mean colour.

    python -m training.preview

The linear map that serves other models fails here, since this small VAE mixes colour with shape.
"""

import torch
import torch.nn.functional as F
from diffusers import AutoencoderKLWan
from safetensors.torch import save_file
from torch import Tensor

from lightx2v_xpu import assets
from lightx2v_xpu.generation.preview import colours_of, encode
from training.scenes import Renderer, random_scenes

CLIPS, FRAMES, CROP = 320, 9, 128
WIDTH = 48
STEPS, BATCH, RATE = 4000, 8, 0.01
NOISE = 0.2
"""At most this much is added to the latents, since the first steps' are rough."""


def main() -> None:
    torch.manual_seed(0)
    vae, cpu = AutoencoderKLWan.from_pretrained(assets.MODEL, subfolder="vae"), torch.device("cpu")
    render = Renderer(cpu)
    pairs = [encode(vae, render(random_scenes(1, cpu), FRAMES, CROP).video.movedim(-1, 1), 4) for _ in range(CLIPS)]
    latents, colours = (torch.cat(each) for each in zip(*pairs, strict=True))

    shapes = [(latents.shape[1], WIDTH, 3), (WIDTH, WIDTH, 1), (WIDTH, 3, 1)]
    layers = [torch.nn.Conv2d(*shape) for shape in shapes]
    weights: list[Tensor] = [each for layer in layers for each in layer.parameters()]
    optimiser = torch.optim.Adam(weights)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimiser, RATE, STEPS)
    for _ in range(STEPS):
        chosen = torch.randint(len(latents), (BATCH,))
        noisy = latents[chosen] + NOISE * torch.rand(BATCH, 1, 1, 1) * torch.randn_like(latents[chosen])
        optimiser.zero_grad()
        F.mse_loss(colours_of(noisy, weights), colours[chosen]).backward()
        optimiser.step()
        schedule.step()
    error = F.mse_loss(colours_of(latents, weights), colours)
    print(f"PSNR on the training clips: {10 * torch.log10(4 / error):.1f} dB")
    save_file({str(place): each.detach().half() for place, each in enumerate(weights)}, assets.PREVIEW)


if __name__ == "__main__":
    main()
