"""Tiny random-weight video transformers, one for each family, with their real head dims.

`build(name)` gives the model and the keyword arguments of one forward. `wan_pipeline()` gives a whole pipeline.
"""

from typing import NamedTuple

import diffusers
import torch
from diffusers.models.embeddings import get_3d_rotary_pos_embed

GRID = FRAMES, HEIGHT, WIDTH = 3, 5, 6  # in tokens
TOKENS = FRAMES * HEIGHT * WIDTH
BATCH, CHANNELS, TEXT, TEXT_DIM = 2, 4, 7, 16


def latents(channels=CHANNELS, frames=FRAMES, patch=2):
    return torch.randn(BATCH, channels, frames, HEIGHT * patch, WIDTH * patch)


def text(tokens=TEXT, dim=TEXT_DIM):
    return torch.randn(BATCH, tokens, dim)


def padding(tokens=TEXT):
    """The second prompt is three tokens shorter than the first."""
    return (torch.arange(tokens) < torch.tensor([[tokens], [tokens - 3]])).long()


def inputs(**changes):
    usual = {"hidden_states": latents(), "timestep": torch.tensor([500] * BATCH), "encoder_hidden_states": text()}
    return usual | changes


def size(head_dim, **changes):
    usual = {"in_channels": CHANNELS, "out_channels": CHANNELS, "num_layers": 2}
    return {"num_attention_heads": 2, "attention_head_dim": head_dim} | usual | changes


def wan_size(**changes):
    return size(128, text_dim=TEXT_DIM, freq_dim=16, ffn_dim=32) | changes


def wan(**changes):
    return diffusers.WanTransformer3DModel(**wan_size(**changes)), inputs()


def wan_image():
    model = diffusers.WanTransformer3DModel(**wan_size(image_dim=8, added_kv_proj_dim=256))
    return model, inputs(encoder_hidden_states=text(512), encoder_hidden_states_image=text(5, 8))


def wan_per_token_timesteps():
    return wan()[0], inputs(timestep=torch.randint(1000, (BATCH, TOKENS)))


def wan_vace():
    model = diffusers.WanVACETransformer3DModel(**wan_size(vace_layers=[0], vace_in_channels=6))
    return model, inputs(control_hidden_states=latents(6))


def wan_animate():
    model = diffusers.WanAnimateTransformer3DModel(
        **wan_size(in_channels=2 * CHANNELS + 4, latent_channels=CHANNELS, image_dim=8),
        motion_encoder_channel_sizes={"4": 8, "8": 8},
        motion_encoder_size=8,
        motion_style_dim=8,
        motion_dim=4,
        motion_encoder_dim=8,
        face_encoder_hidden_dim=16,
        face_encoder_num_heads=2,
        inject_face_latents_blocks=2,
    )
    return model, inputs(
        hidden_states=latents(2 * CHANNELS + 4),
        encoder_hidden_states_image=text(5, 8),
        pose_hidden_states=latents(frames=FRAMES - 1),
        face_pixel_values=torch.randn(BATCH, 3, 4 * FRAMES - 7, 8, 8),
    )


def chronoedit():
    return diffusers.ChronoEditTransformer3DModel(**wan_size()), inputs()


def helios(**changes):
    return diffusers.HeliosTransformer3DModel(**wan_size(**changes)), inputs()


def skyreels():
    model = diffusers.SkyReelsV2Transformer3DModel(**wan_size(num_frame_per_block=3))
    return model, inputs(hidden_states=latents(frames=6))


def anyflow():
    return diffusers.AnyFlowTransformer3DModel(**wan_size()), inputs(
        hidden_states=latents().transpose(1, 2),
        timestep=torch.full((BATCH, FRAMES), 500),
        r_timestep=torch.full((BATCH, FRAMES), 250),
    )


def hunyuan_size(**changes):
    return size(128, text_embed_dim=TEXT_DIM, mlp_ratio=0.25) | changes


def hunyuan(model_class=diffusers.HunyuanVideoTransformer3DModel, **changes):
    model = model_class(
        **hunyuan_size(num_layers=1, num_single_layers=1, num_refiner_layers=1, pooled_projection_dim=8, **changes)
    )
    return model, inputs(
        encoder_attention_mask=padding(), pooled_projections=torch.randn(BATCH, 8), guidance=torch.ones(BATCH)
    )


def hunyuan_15():
    model = diffusers.HunyuanVideo15Transformer3DModel(
        **hunyuan_size(num_refiner_layers=1, text_embed_2_dim=8, image_embed_dim=8)
    )
    return model, inputs(
        hidden_states=latents(patch=1),
        timestep=torch.full((BATCH,), 500.0),
        encoder_attention_mask=padding(),
        encoder_hidden_states_2=text(5, 8),
        encoder_attention_mask_2=padding(5),
        image_embeds=text(4, 8),
    )


def motif():
    model = diffusers.MotifVideoTransformer3DModel(**hunyuan_size(num_layers=1, num_single_layers=1))
    return model, inputs(encoder_attention_mask=padding())


def pan2():
    model = diffusers.PAN2Transformer3DModel(
        **hunyuan_size(num_refiner_layers=1, context_mlp_ratio=0.25, refiner_mlp_ratio=0.25)
    )
    return model, inputs()


def cogvideox(**changes):
    model = diffusers.CogVideoXTransformer3DModel(
        **size(64, time_embed_dim=8, text_embed_dim=TEXT_DIM, max_text_seq_length=TEXT, **changes),
        use_rotary_positional_embeddings=True,
    )
    rope = get_3d_rotary_pos_embed(64, ((0, 0), (HEIGHT, WIDTH)), (HEIGHT, WIDTH), FRAMES)
    return model, inputs(hidden_states=latents().transpose(1, 2), image_rotary_emb=rope)


def packed(**changes):
    return inputs(
        hidden_states=torch.randn(BATCH, TOKENS, CHANNELS), num_frames=FRAMES, height=HEIGHT, width=WIDTH, **changes
    )


def ltx():
    model = diffusers.LTXVideoTransformer3DModel(**size(64, cross_attention_dim=128, caption_channels=TEXT_DIM))
    return model, packed(encoder_attention_mask=padding())


def ltx_2():
    model = diffusers.LTX2VideoTransformer3DModel(
        **size(128, num_layers=1, cross_attention_dim=256, caption_channels=TEXT_DIM),
        audio_in_channels=CHANNELS,
        audio_out_channels=CHANNELS,
        audio_num_attention_heads=2,
        audio_cross_attention_dim=128,
    )
    return model, packed(
        audio_hidden_states=text(9, CHANNELS),
        audio_encoder_hidden_states=text(),
        audio_num_frames=9,
        encoder_attention_mask=padding(),
        audio_encoder_attention_mask=padding(),
    )


def mochi():
    model = diffusers.MochiTransformer3DModel(
        **size(128, pooled_projection_dim=16, text_embed_dim=TEXT_DIM, time_embed_dim=8)
    )
    return model, inputs(encoder_attention_mask=padding().bool())


def cosmos():
    model = diffusers.CosmosTransformer3DModel(
        **size(128, mlp_ratio=0.25, text_embed_dim=TEXT_DIM, adaln_lora_dim=8, max_size=(8, 32, 32)),
        concat_padding_mask=False,  # which would need torchvision
    )
    return model, inputs(attention_mask=padding().bool())


def sana_video():
    model = diffusers.SanaVideoTransformer3DModel(
        **size(112, num_cross_attention_heads=2, cross_attention_dim=224, caption_channels=TEXT_DIM, mlp_ratio=0.25)
    )
    return model, inputs(encoder_attention_mask=padding())


def kandinsky_size(**changes):
    widths = {"in_text_dim": TEXT_DIM, "in_text_dim2": 8, "time_dim": 16, "ff_dim": 32}
    return widths | {"num_text_blocks": 1, "num_visual_blocks": 2} | changes


def kandinsky_5():
    model = diffusers.Kandinsky5Transformer3DModel(**kandinsky_size(model_dim=128))
    return model, inputs(
        hidden_states=latents().permute(0, 2, 3, 4, 1),
        pooled_projections=torch.randn(BATCH, 8),
        visual_rope_pos=[torch.arange(side) for side in GRID],
        text_rope_pos=torch.arange(TEXT),
    )


def allegro():
    model = diffusers.AllegroTransformer3DModel(**size(96, cross_attention_dim=192, caption_channels=TEXT_DIM))
    return model, inputs(encoder_attention_mask=padding())


def latte():
    model = diffusers.LatteTransformer3DModel(
        **size(72, num_layers=1, cross_attention_dim=144, caption_channels=TEXT_DIM),
        sample_size=2 * WIDTH,
        patch_size=2,
        norm_type="ada_norm_single",
        num_embeds_ada_norm=1000,
        video_length=FRAMES,
    )
    return model, inputs(hidden_states=torch.randn(BATCH, CHANNELS, FRAMES, 2 * WIDTH, 2 * WIDTH))


def easyanimate():
    model = diffusers.EasyAnimateTransformer3DModel(
        **size(64, patch_size=2, mmdit_layers=1, time_embed_dim=8, text_embed_dim=TEXT_DIM)
    )
    return model, inputs()


def consisid():
    model, arguments = cogvideox()
    return diffusers.ConsisIDTransformer3DModel.from_config(model.config), arguments


def framepack():
    model, arguments = hunyuan(
        diffusers.HunyuanVideoFramepackTransformer3DModel,
        has_clean_x_embedder=True,
        has_image_proj=True,
        image_proj_dim=8,
    )
    for name, frames in (("clean", 1), ("history_2x", 2), ("history_4x", 4)):
        arguments |= {f"latents_{name}": latents(frames=frames), f"indices_latents_{name}": torch.arange(frames)}
    return model, arguments | {"image_embeds": text(4, 8), "indices_latents": torch.arange(FRAMES)}


def kandinsky_6():
    model = diffusers.Kandinsky6Transformer3DModel(
        **kandinsky_size(model_dim=256, in_visual_dim=CHANNELS, out_visual_dim=CHANNELS, visual_cond=False)
    )
    return model, inputs(
        hidden_states=latents().permute(0, 2, 3, 4, 1),
        pooled_projections=torch.randn(BATCH, 8),
        audio_hidden_states=text(9, 20),
        encoder_attention_mask=padding().bool(),
    )


def minimax_h3():
    model = diffusers.MiniMaxH3Transformer3DModel(
        num_attention_heads=2,
        hidden_size=64,
        num_layers=2,
        num_refiner_layers=1,
        ffn_dim=32,
        in_channels=CHANNELS,
        text_dim=TEXT_DIM,
        time_embed_hidden_dim=16,
        time_embed_dim=16,
    )
    tags = torch.tensor([1] * TEXT + [2] * 9 + [0] * TOKENS)
    rows = {f"{name}_indices": (tags == tag).nonzero()[:, 0] for tag, name in enumerate(("video", "text", "audio"))}
    return model, inputs(
        hidden_states=text(TOKENS, 4 * CHANNELS),
        audio_hidden_states=text(9, 32),
        timestep=torch.tensor([0.5]),
        timestep_indices=torch.zeros_like(tags),
        token_tags=tags,
        position_ids=torch.randint(9, (len(tags), 3)),
        **rows,
    )


def cosmos_3():
    """Causal attention over the text, and grouped-query attention from the video to both."""
    model = diffusers.Cosmos3OmniTransformer(
        hidden_size=64,
        intermediate_size=32,
        latent_channel=CHANNELS,
        patch_latent_dim=4 * CHANNELS,
        num_attention_heads=4,
        num_key_value_heads=2,
        num_hidden_layers=2,
        vocab_size=32,
    )
    rows = torch.arange(TEXT + TOKENS)
    return model, {
        "input_ids": torch.randint(32, (TEXT,)),
        "text_indexes": rows[:TEXT],
        "position_ids": rows.expand(3, -1),
        "und_len": TEXT,
        "sequence_length": len(rows),
        "vision_tokens": latents()[:1, None],
        "vision_token_shapes": [GRID],
        "vision_sequence_indexes": rows[TEXT:],
        "vision_mse_loss_indexes": rows[TEXT:],
        "vision_timesteps": torch.full((TOKENS,), 500),
        "vision_noisy_frame_indexes": [torch.arange(FRAMES)],
    }


def sana_wm():
    model = diffusers.SanaWMTransformer3DModel(
        in_channels=CHANNELS,
        num_layers=2,
        hidden_size=224,
        num_attention_heads=2,
        softmax_every_n=2,
        caption_channels=TEXT_DIM,
        mlp_ratio=0.25,
        use_chunk_plucker_post_attn=False,
    )
    return model, inputs(
        hidden_states=latents(patch=1),
        timestep=torch.full((BATCH, 1, FRAMES), 500),
        encoder_hidden_states=text()[:, None],
        encoder_attention_mask=padding(),
    )


def anyflow_far():
    model = diffusers.AnyFlowFARTransformer3DModel(**wan_size(num_layers=1, compressed_patch_size=(1, 2, 2)))
    return model, anyflow()[1] | {"chunk_partition": [1, 2]}


FAMILIES = {
    family.__name__: family
    for family in (
        *(wan, wan_image, wan_per_token_timesteps, wan_vace, wan_animate, chronoedit, helios, skyreels, anyflow),
        *(hunyuan, hunyuan_15, motif, pan2, cogvideox, ltx, ltx_2, mochi, cosmos, sana_video, kandinsky_5),
        *(allegro, latte, easyanimate, consisid, framepack, kandinsky_6, minimax_h3, cosmos_3, sana_wm),
    )
}
FLEX_FAMILIES = {"anyflow_far": anyflow_far}


class Tiny(NamedTuple):
    model: torch.nn.Module
    inputs: dict

    def run(self, model=None, **changes):
        """The video output of one forward of `model`, which defaults to this one."""
        out = (self.model if model is None else model)(**self.inputs | changes, return_dict=False)
        while not torch.is_tensor(out):
            out = out[0]
        return out


def build(name, dtype=torch.bfloat16, **config):
    """The same weights and inputs on every call. Weights that start at zero, and would hide attention, do not."""
    torch.manual_seed(0)
    model, arguments = (FAMILIES | FLEX_FAMILIES)[name](**config)
    for parameter in model.parameters():
        if not parameter.any():
            torch.nn.init.normal_(parameter, std=0.05)
    cast = {key: x.to(dtype) for key, x in arguments.items() if torch.is_tensor(x) and x.is_floating_point()}
    return Tiny(to_dtype(model, dtype).eval().requires_grad_(False), arguments | cast)


def to_dtype(model, dtype):
    """Cast as `from_pretrained` does, which spares RoPE tables and the modules that the model keeps in fp32."""
    spared = {"rope", *(model._keep_in_fp32_modules or ())}
    for name, tensor in model.state_dict(keep_vars=True).items():
        if tensor.is_floating_point() and spared.isdisjoint(name.split(".")):
            tensor.data = tensor.data.to(dtype)
    return model


def wan_pipeline(dtype=torch.bfloat16, two_transformers=False, **config):
    """A WanPipeline with no text encoder. Call it with `**wan_call()`."""
    transformer = build("wan", dtype, **config).model
    pipe = diffusers.WanPipeline(
        tokenizer=None,
        text_encoder=None,
        vae=diffusers.AutoencoderKLWan(
            base_dim=4,
            z_dim=CHANNELS,
            dim_mult=[1, 1, 1, 1],
            num_res_blocks=1,
            latents_mean=[0.0] * CHANNELS,
            latents_std=[1.0] * CHANNELS,
        ),
        scheduler=diffusers.FlowMatchEulerDiscreteScheduler(shift=3.0),
        transformer=transformer,
        transformer_2=build("wan", dtype, **config).model if two_transformers else None,
        boundary_ratio=0.875 if two_transformers else None,
    )
    pipe.set_progress_bar_config(disable=True)
    return pipe


def wan_call(grid=GRID, **changes):
    """Arguments that make `wan_pipeline()` return the same latents each time, with guidance."""
    generator = torch.Generator().manual_seed(0)
    prompt, negative = torch.randn(2, 1, TEXT, TEXT_DIM, generator=generator)
    return {
        "prompt_embeds": prompt,
        "negative_prompt_embeds": negative,
        "num_frames": 4 * grid[0] - 3,
        "height": 16 * grid[1],
        "width": 16 * grid[2],
        "num_inference_steps": 2,
        "output_type": "latent",
        "generator": generator,
    } | changes
