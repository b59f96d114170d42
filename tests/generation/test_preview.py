from types import SimpleNamespace

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from PIL import Image

from lightx2v_xpu import assets, families
from lightx2v_xpu.errors import UserError
from lightx2v_xpu.generation import Settings, can_preview, generate, load_pipeline, psnr
from tests import tiny


def previewed(pipe, settings):
    previews = []
    return generate(pipe, settings, lambda *_: None, on_preview=previews.append), previews


def test_it_shows_the_video_long_before_the_noise_is_gone():
    pipe = load_pipeline(assets.MODEL, "cpu", dtype=torch.float32)
    video, previews = previewed(pipe, Settings(assets.PROMPT, frames=9))  # the fewest that it was trained on
    small = np.asarray(Image.fromarray(video.frames[0]).reduce(8))[None]
    flat = psnr(small, np.broadcast_to(small.mean((1, 2)), small.shape))
    assert psnr(previews[-1][:1], small) > psnr(previews[2][:1], small) > flat + 6


@pytest.mark.parametrize("family", ["wan_experts", "hunyuan", "cogvideox", "mochi", "ltx", "ltx2"])
def test_each_step_has_one_and_the_video_is_unchanged(family):
    pipe = tiny.load(family, dtype=torch.float32)
    video, previews = previewed(pipe, Settings("a cat runs"))
    side, frames = families.vae_ratio(pipe)
    shape = ((len(video.frames) - 1) // frames + 1, 32 // side, 64 // side, 3)
    assert [(each.shape, each.dtype) for each in previews] == [(shape, np.uint8)] * 2
    assert np.array_equal(video.frames, tiny.run(pipe).frames)


def test_the_fitted_map_undoes_a_vae_whose_latents_are_mixed_colours(monkeypatch):
    pipe, mixing = tiny.load(dtype=torch.float32), torch.tensor([[2.0, 0, 0], [0, 2, 0], [0, 0, 2], [1, -1, 1]])
    pipe.vae.register_to_config(latents_mean=[1.0, -2, 0, 3], latents_std=[2.0, 1, 1.5, 4])

    def mixed(clip):
        pooled = F.avg_pool3d(F.pad(clip, (0, 0, 0, 0, 3, 0), mode="replicate"), (4, 8, 8))
        return SimpleNamespace(
            latent_dist=SimpleNamespace(mode=lambda: torch.einsum("cr,brthw->bcthw", mixing, pooled))
        )

    monkeypatch.setattr(pipe.vae, "encode", mixed)
    colour = torch.tensor([0.6, -0.4, 0.1])
    latent = (mixing @ colour - torch.tensor([1, -2, 0, 3])) / torch.tensor([2, 1, 1.5, 4])
    picture = latent.view(1, 4, 1, 1, 1)

    def perfect(_, __, inputs, ___):
        return ((inputs["hidden_states"] - picture) / (inputs["timestep"] / 1000),)

    pipe.transformer.register_forward_hook(perfect, with_kwargs=True)
    for frames in previewed(pipe, Settings("a", guidance=1))[1]:
        assert np.abs(frames - (colour.numpy() + 1) * 127.5).max() < 6


def test_a_model_with_no_preview_says_so():
    pipe = tiny.load("latte")
    assert not can_preview(pipe)
    with pytest.raises(UserError, match="no preview"):
        previewed(pipe, Settings("a"))
