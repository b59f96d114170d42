"""A case's tensors, with masks in the forms that diffusers builds."""

import torch
from torch import Tensor

from lightx2v_xpu.bench.cases import Case
from lightx2v_xpu.bench.workload import video_qkv

DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16}
PROMPT_TOKENS = 60
FRAMES_PER_CAUSAL_BLOCK = 5
ADDITIVE_PENALTY = -10000.0


def qkv(case: Case, device: torch.device) -> tuple[Tensor, Tensor, Tensor]:
    rng = torch.Generator(device).manual_seed(0)
    dtype = DTYPES[case.dtype]

    def normal(*shape: int) -> Tensor:
        return torch.randn(case.batch, *shape, case.head_dim, generator=rng, dtype=dtype, device=device)

    kv_heads = case.heads // case.group
    sizes = ((case.queries, case.heads), (case.keys, kv_heads), (case.keys, kv_heads))
    if case.inputs == "video":
        assert case.grid
        video = video_qkv(case.grid, case.heads, case.head_dim, case.profile, dtype=dtype, device=str(device))
        q, k, v = (torch.cat([x, normal(case.text, case.heads)], dim=1) for x in video)
    elif case.layout == "fused":
        q, k, v = normal(case.keys, 3, case.heads).unbind(2)
    elif case.layout == "transposed":
        q, k, v = (normal(heads, tokens).transpose(1, 2) for tokens, heads in sizes)
    else:
        q, k, v = (normal(tokens, heads) for tokens, heads in sizes)
    return q, k, v


def mask(case: Case, device: torch.device) -> Tensor | None:
    if case.mask is None:
        return None
    position = torch.arange(case.keys, device=device)
    if case.mask == "block-causal":  # SkyReels V2
        assert case.grid
        block = position // (FRAMES_PER_CAUSAL_BLOCK * case.grid[1] * case.grid[2])
        return (block[None, :] <= block[:, None])[None, None]
    video = case.keys - case.text if case.grid else 0
    valid = (position < video + PROMPT_TOKENS).repeat(case.batch, 1, 1, 1)
    if case.mask == "dense-padding":  # HunyuanVideo 1.5: the padding's own rows are empty
        return valid & valid.transpose(2, 3)
    if case.mask == "additive":  # LTX, Sana-Video
        return (~valid * ADDITIVE_PENALTY).to(DTYPES[case.dtype]).repeat(1, case.heads, 1, 1)
    return valid  # HunyuanVideo
