import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

from lightx2v_xpu.attention.dispatch.kinds import classify
from lightx2v_xpu.backends.contract import Call


def kind(queries, keys, batch=1, heads=12, kv_heads=12, dim=128, dtype=torch.bfloat16, mask=None, **options):
    q = torch.empty(batch, queries, heads, dim, dtype=dtype, device="meta")
    k = q.new_empty(batch, keys, kv_heads, dim)
    mask = None if mask is None else mask.expand(batch, heads, queries, keys)
    return classify(Call(q, k, k, 0.1, mask, **{"need_lse": False} | options))


def test_calls_with_different_winners_have_different_classes_and_labels():
    masks = [torch.empty(rows, 512, dtype=dtype) for rows in (1, 512) for dtype in (torch.bool, torch.bfloat16)]
    kinds = [
        *(kind(32760, keys) for keys in (77, 257, 512, 32760)),
        *(kind(tokens, tokens, batch=256) for tokens in (16, 49, 144, 1024)),
        *(kind(512, 512, mask=mask) for mask in (None, *masks)),
        kind(512, 512, batch=16),
        kind(512, 512, kv_heads=3),
        kind(512, 512, dim=96),
        kind(512, 512, dtype=torch.float16),
        kind(512, 512, causal=True),
        kind(512, 512, need_lse=True),
    ]
    with sdpa_kernel(SDPBackend.MATH):
        kinds.append(kind(512, 512))
    assert len(set(kinds)) == len(set(map(str, kinds))) == len(kinds)


def test_resolutions_and_prompt_lengths_share_a_few_classes():
    assert len({kind(tokens, tokens) for tokens in range(9000, 330_000, 997)}) <= 6
    assert len({kind(32760 + prompt, 32760 + prompt) for prompt in range(512)}) == 1
