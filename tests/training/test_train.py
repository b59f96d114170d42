import json
import random

import pytest
import torch
from diffusers import AutoencoderKLWan
from safetensors.torch import load_file

from lightx2v_xpu import assets
from lightx2v_xpu.generation import load_pipeline
from tests import tiny
from training import captions, scenes, train, whole_clip
from training.optimise import Length

CPU = torch.device("cpu")


def test_the_stages_train_a_pipeline_like_the_bundled_one(tmp_path, monkeypatch):
    small = {"VAE_BATCHES": ((1, 5, 16),), "CLIPS_PER_BATCH": {5: 1}, "FRAME_COUNTS": (5,), "POOL_BATCHES": 1}
    for name, value in (small | {"HEIGHT": 64, "WIDTH": 64, "TEXT_TOKENS": captions.MAX_TOKENS}).items():
        monkeypatch.setattr(train, name, value)
    monkeypatch.setattr(scenes, "HEIGHT", 64)
    monkeypatch.setattr(scenes, "WIDTH", 64)
    monkeypatch.setattr(scenes, "_sprite", lambda *_: torch.ones(4, 8, 8))
    folder = tmp_path / "shapes"

    def weights(root, component):
        return load_file(next((root / component).glob("*.safetensors")))

    train.run_stage("text", folder, "cpu", Length(steps=1))
    for stage in ("vae", "transformer"):
        before = weights(folder, stage)
        train.run_stage(stage, folder, "cpu", Length(steps=1))
        changed = [not torch.equal(before[name], after) for name, after in weights(folder, stage).items()]
        assert sum(changed) > len(changed) / 4

    for component in ("text_encoder", "vae", "transformer"):
        ours, bundled = ({k: v.shape for k, v in weights(root, component).items()} for root in (folder, assets.MODEL))
        assert ours == bundled
    ours, bundled = (json.loads((root / "generation_defaults.json").read_text()) for root in (folder, assets.MODEL))
    assert ours == bundled
    video = tiny.run(load_pipeline(folder, "cpu"), assets.PROMPT, frames=5, height=32, width=32, steps=1)
    assert video.frames.shape == (5, 32, 32, 3)


@pytest.mark.parametrize(
    ("stages", "folder", "message"),
    [(["text"], ".", "exists"), (["vae"], "new", "text stage first"), (["text", "vae"], "new", "--device cpu")],
)
def test_a_mistake_stops_it_before_the_first_stage(tmp_path, monkeypatch, capsys, stages, folder, message):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr("sys.argv", ["train", *stages, "--folder", str(tmp_path / folder)])
    with pytest.raises(SystemExit):
        train.main()
    assert message in capsys.readouterr().err
    assert not list(tmp_path.iterdir())


@torch.no_grad()
def test_the_whole_clip_vae_computes_what_diffusers_does():
    vae = AutoencoderKLWan.from_pretrained(assets.MODEL / "vae", dtype=torch.float32)
    video = scenes.Renderer(CPU)(scenes.random_scenes(1, CPU), 9, crop=32).video
    latents = vae.encode(video.movedim(-1, 1)).latent_dist.mean
    decoded = vae.decode(latents).sample.movedim(1, -1)
    torch.testing.assert_close(whole_clip.encode(vae, video), latents.movedim(1, -1), atol=1e-3, rtol=0)
    torch.testing.assert_close(whole_clip.decode(vae, latents.movedim(1, -1)).clamp(-1, 1), decoded, atol=1e-3, rtol=0)
    assert (decoded - video).abs().mean() < 0.05


def test_every_caption_is_a_prompt_that_users_may_type():
    random.seed(0)
    drawn = scenes.random_scenes(100, CPU)
    for text, count, shapes in zip(captions.describe(drawn)[0], drawn.number, drawn.shape, strict=True):
        assets.check_prompt(text)
        assert [word for word in text.split() if word in assets.SHAPES] == [assets.SHAPES[n] for n in shapes[:count]]
