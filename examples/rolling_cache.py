"""Generate chunk by chunk over a rolling key-value cache, as autoregressive video models do.

The model is one attention layer with random weights: the point is the cache. Each chunk sees itself, the two
chunks before it and the very first one. No key is ever moved; only the block table changes.

    python examples/rolling_cache.py
"""

from collections.abc import Iterator

import torch
from torch import Tensor

from lightx2v_xpu import paged_sdp

HEADS, HEAD_DIM, PAGE_SIZE = 4, 64, 128
PAGES_PER_CHUNK, WINDOW, STEPS = 3, 4, 4


@torch.no_grad()
def generate(to_qkv: torch.nn.Linear, chunks: int) -> Iterator[Tensor]:
    k_pages, v_pages = to_qkv.weight.new_empty(2, WINDOW * PAGES_PER_CHUNK, PAGE_SIZE, HEADS, HEAD_DIM)
    free = list(torch.arange(len(k_pages)).split(PAGES_PER_CHUNK))
    held: list[Tensor] = []
    for _ in range(chunks):
        pages = free.pop() if free else held.pop(1)  # The oldest chunk, except the first, gives up its pages.
        held.append(pages)
        block_table = torch.cat(held)[None]
        kv_lens = torch.tensor([block_table.numel() * PAGE_SIZE])

        x = to_qkv.weight.new_empty(1, PAGES_PER_CHUNK * PAGE_SIZE, HEADS * HEAD_DIM).normal_()
        for _ in range(STEPS):
            q, k, v = to_qkv(x).unflatten(2, (3, HEADS, HEAD_DIM)).unbind(2)
            k_pages[pages], v_pages[pages] = (y[0].unflatten(0, (PAGES_PER_CHUNK, PAGE_SIZE)) for y in (k, v))
            out = paged_sdp(q, k_pages, v_pages, block_table, kv_lens)
            x = x - out.flatten(2) / STEPS
        yield x


def main() -> None:
    device = torch.accelerator.current_accelerator(check_available=True)
    to_qkv = torch.nn.Linear(HEADS * HEAD_DIM, 3 * HEADS * HEAD_DIM, device=device, dtype=torch.bfloat16)
    for number, chunk in enumerate(generate(to_qkv, chunks=8)):
        print(f"chunk {number}: {tuple(chunk.shape)}, standard deviation {chunk.std():.3f}")


if __name__ == "__main__":
    main()
