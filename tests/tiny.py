"""Whole pipelines with tiny random weights, saved as folders that `load_pipeline` reads."""

import atexit
import functools
import json
import shutil
import tempfile
from pathlib import Path

import diffusers
import torch
import transformers
from tokenizers import Tokenizer, models, pre_tokenizers

from lightx2v_xpu.generation import Settings, generate, load_pipeline

WORDS = ["<pad>", "<unk>", "a", "cat", "dog", "red", "runs", "sleeps"]
TEXT_DIM = 16
SIZE = {"height": 32, "width": 64, "num_frames": 9}


def tokenizer():
    words = Tokenizer(models.WordLevel({word: number for number, word in enumerate(WORDS)}, unk_token="<unk>"))
    words.pre_tokenizer = pre_tokenizers.Whitespace()
    return transformers.PreTrainedTokenizerFast(tokenizer_object=words, pad_token="<pad>", unk_token="<unk>")


def t5(kind="UMT5"):
    config = getattr(transformers, f"{kind}Config")(
        vocab_size=len(WORDS), d_model=TEXT_DIM, d_kv=8, d_ff=16, num_layers=1, num_heads=2
    )
    return {"tokenizer": tokenizer(), "text_encoder": getattr(transformers, f"{kind}EncoderModel")(config)}


def wan_transformer(**changes):
    config = {"num_attention_heads": 1, "attention_head_dim": 64, "in_channels": 4, "out_channels": 4}
    config |= {"text_dim": TEXT_DIM, "freq_dim": 16, "ffn_dim": 64, "num_layers": 3}
    return diffusers.WanTransformer3DModel(**config | changes)


def wan_parts(**changes):
    vae = diffusers.AutoencoderKLWan(
        base_dim=2, z_dim=4, dim_mult=[1] * 4, num_res_blocks=1, latents_mean=[0.0] * 4, latents_std=[1.0] * 4
    )
    scheduler = diffusers.UniPCMultistepScheduler(prediction_type="flow_prediction", use_flow_sigmas=True, flow_shift=3)
    return {**t5(), "vae": vae, "scheduler": scheduler, "transformer": wan_transformer(**changes)}


def wan():
    return diffusers.WanPipeline(**wan_parts())


def wan_experts():
    return diffusers.WanPipeline(**wan_parts(), transformer_2=wan_transformer(), boundary_ratio=0.875)


def wan_image():
    vision = transformers.CLIPVisionConfig(
        hidden_size=8, intermediate_size=8, num_hidden_layers=2, num_attention_heads=1, image_size=16, patch_size=8
    )
    return diffusers.WanImageToVideoPipeline(
        **wan_parts(in_channels=12, image_dim=8, added_kv_proj_dim=64),
        image_encoder=transformers.CLIPVisionModel(vision),
        image_processor=transformers.CLIPImageProcessor(size={"shortest_edge": 16}, crop_size=16),
    )


def hunyuan():
    text = {"vocab_size": len(WORDS), "hidden_size": TEXT_DIM, "intermediate_size": 16, "num_attention_heads": 2}
    return diffusers.HunyuanVideoPipeline(
        tokenizer=tokenizer(),
        tokenizer_2=tokenizer(),
        text_encoder=transformers.LlamaModel(transformers.LlamaConfig(**text, num_hidden_layers=2)),
        text_encoder_2=transformers.CLIPTextModel(
            transformers.CLIPTextConfig(**text, num_hidden_layers=1, bos_token_id=0, eos_token_id=2)
        ),
        vae=diffusers.AutoencoderKLHunyuanVideo(
            latent_channels=4, block_out_channels=(4,) * 4, layers_per_block=1, norm_num_groups=2
        ),
        scheduler=diffusers.FlowMatchEulerDiscreteScheduler(shift=7.0),
        transformer=diffusers.HunyuanVideoTransformer3DModel(
            in_channels=4,
            out_channels=4,
            num_attention_heads=1,
            num_layers=1,
            num_single_layers=1,
            num_refiner_layers=1,
            text_embed_dim=TEXT_DIM,
            pooled_projection_dim=TEXT_DIM,
        ),
    )


def cogvideox():
    return diffusers.CogVideoXPipeline(
        **t5("T5"),
        vae=diffusers.AutoencoderKLCogVideoX(
            latent_channels=4, block_out_channels=(4,) * 4, layers_per_block=1, norm_num_groups=2
        ),
        scheduler=diffusers.CogVideoXDPMScheduler(),
        transformer=diffusers.CogVideoXTransformer3DModel(
            num_attention_heads=1,
            in_channels=4,
            out_channels=4,
            time_embed_dim=8,
            text_embed_dim=TEXT_DIM,
            num_layers=2,
            sample_width=8,
            sample_height=4,
            sample_frames=9,
            use_rotary_positional_embeddings=True,
        ),
    )


def ltx():
    widths, layers = (8,) * 4, (1,) * 5
    return diffusers.LTXPipeline(
        **t5("T5"),
        vae=diffusers.AutoencoderKLLTXVideo(
            latent_channels=8,
            block_out_channels=widths,
            decoder_block_out_channels=widths,
            layers_per_block=layers,
            decoder_layers_per_block=layers,
            timestep_conditioning=True,
        ),
        scheduler=diffusers.FlowMatchEulerDiscreteScheduler(),
        transformer=diffusers.LTXVideoTransformer3DModel(
            in_channels=8,
            out_channels=8,
            num_attention_heads=1,
            cross_attention_dim=64,
            num_layers=2,
            caption_channels=TEXT_DIM,
        ),
    )


def wan_image_experts():
    experts = {**wan_parts(in_channels=12), "transformer_2": wan_transformer(in_channels=12)}
    return diffusers.WanImageToVideoPipeline(**experts, boundary_ratio=0.9)


def skyreels():
    config = {"num_attention_heads": 1, "attention_head_dim": 64, "in_channels": 4, "out_channels": 4}
    transformer = diffusers.SkyReelsV2Transformer3DModel(**config, text_dim=TEXT_DIM, ffn_dim=16, num_layers=1)
    return diffusers.SkyReelsV2Pipeline(**wan_parts() | {"transformer": transformer})


def mochi():
    widths = (32,) * 4
    return diffusers.MochiPipeline(
        **t5("T5"),
        vae=diffusers.AutoencoderKLMochi(
            encoder_block_out_channels=widths, decoder_block_out_channels=widths, layers_per_block=(1,) * 5
        ),
        scheduler=diffusers.FlowMatchEulerDiscreteScheduler(invert_sigmas=True),
        transformer=diffusers.MochiTransformer3DModel(
            num_attention_heads=1,
            attention_head_dim=16,
            num_layers=2,
            pooled_projection_dim=16,
            text_embed_dim=TEXT_DIM,
        ),
    )


def latte():
    blocks = {"down_block_types": ("DownEncoderBlock2D",) * 4, "up_block_types": ("UpDecoderBlock2D",) * 4}
    return diffusers.LattePipeline(
        **t5("T5"),
        vae=diffusers.AutoencoderKL(**blocks, block_out_channels=(4,) * 4, norm_num_groups=2),
        scheduler=diffusers.DDIMScheduler(),
        transformer=diffusers.LatteTransformer3DModel(
            num_attention_heads=1,
            attention_head_dim=16,
            in_channels=4,
            out_channels=8,
            cross_attention_dim=16,
            sample_size=8,
            patch_size=2,
            norm_type="ada_norm_single",
            caption_channels=TEXT_DIM,
            video_length=9,
        ),
    )


def ltx2():
    from diffusers.models.condition_embedders import LTX2TextConnectors

    layer = {"hidden_size": TEXT_DIM, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 1}
    gemma = transformers.Gemma3Config(
        text_config={**layer, "vocab_size": len(WORDS), "num_key_value_heads": 1, "head_dim": 16},
        vision_config={**layer, "image_size": 16, "patch_size": 8},
        mm_tokens_per_image=4,
    )
    connector = {"num_attention_heads": 1, "attention_head_dim": 16, "num_layers": 1, "num_learnable_registers": None}
    connectors = {f"{track}_connector_{key}": each for track in ("video", "audio") for key, each in connector.items()}
    track = {"num_attention_heads": 1, "attention_head_dim": 16, "cross_attention_dim": 16}
    tracks = {prefix + key: each for prefix in ("", "audio_") for key, each in track.items()}
    channels = {"in_channels": 8, "out_channels": 8, "audio_in_channels": 4, "audio_out_channels": 4}
    return diffusers.LTX2Pipeline(
        tokenizer=tokenizer(),
        text_encoder=transformers.Gemma3ForConditionalGeneration(gemma),
        connectors=LTX2TextConnectors(caption_channels=TEXT_DIM, text_proj_in_factor=2, **connectors),
        scheduler=diffusers.FlowMatchEulerDiscreteScheduler(use_dynamic_shifting=True, shift_terminal=0.1),
        transformer=diffusers.LTX2VideoTransformer3DModel(
            **tracks, **channels, num_layers=1, caption_channels=TEXT_DIM
        ),
        vae=diffusers.AutoencoderKLLTX2Video(
            latent_channels=8,
            block_out_channels=(8, 16, 32, 64),
            decoder_block_out_channels=(16, 32, 64),
            layers_per_block=(1,) * 5,
            decoder_layers_per_block=(1,) * 4,
            decoder_spatial_padding_mode="zeros",
            spatial_compression_ratio=32,
            temporal_compression_ratio=8,
        ),
        audio_vae=diffusers.AutoencoderKLLTX2Audio(
            base_channels=4, ch_mult=(1,), num_res_blocks=1, latent_channels=2, mel_bins=8
        ),
        vocoder=diffusers.LTX2Vocoder(in_channels=16, hidden_channels=64),
    )


BUILDERS = {build.__name__: build for build in (wan, wan_experts, wan_image, hunyuan, cogvideox, ltx)}
ALL_BUILDERS = BUILDERS | {build.__name__: build for build in (wan_image_experts, skyreels, mochi, latte, ltx2)}
OWN_SIZES = {"mochi": {"num_frames": 7}, "latte": {"num_frames": None}, "ltx2": {"max_sequence_length": 16}}


def build(family):
    with torch.random.fork_rng():
        torch.manual_seed(0)
        pipe = ALL_BUILDERS[family]()
    for part in pipe.components.values():
        if isinstance(part, torch.nn.Module):
            part.eval()
    return pipe


@functools.cache
def folder(family="wan"):
    """A saved pipeline whose own defaults are 9 frames of 64x32 in 2 steps. Do not change it."""
    path = Path(tempfile.mkdtemp(), f"tiny-{family}")
    atexit.register(shutil.rmtree, path.parent)
    build(family).save_pretrained(path)
    defaults = {"format": 1, "num_inference_steps": 2, **SIZE, **OWN_SIZES.get(family, {})}
    (path / "generation_defaults.json").write_text(json.dumps({key: each for key, each in defaults.items() if each}))
    return path


def read_mp4(path):
    """The frames, the frame rate and the metadata of a saved video."""
    import av
    import numpy as np

    with av.open(str(path)) as container:
        frames = np.stack([frame.to_ndarray(format="rgb24") for frame in container.decode(video=0)])
        return frames, container.streams.video[0].average_rate, json.loads(container.metadata["comment"])


def load(family="wan", **options):
    """On the CPU in bf16, whatever the machine would choose."""
    return load_pipeline(folder(family), "cpu", **{"dtype": torch.bfloat16} | options)


def run(pipe, prompt="a cat runs", **settings):
    return generate(pipe, Settings(prompt, **settings), lambda done, total: None)
