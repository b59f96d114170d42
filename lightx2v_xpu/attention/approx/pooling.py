"""Attention from small groups of queries to small groups of keys.

Squared errors add up, so a block counts as the root of its groups' squared shares.
"""

import torch
from torch import Tensor

from lightx2v_xpu.attention.approx.fused import fuses
from lightx2v_xpu.attention.approx.mixing import tile_width
from lightx2v_xpu.attention.approx.order import SMALLEST_BOX
from lightx2v_xpu.attention.approx.packing import Packing
from lightx2v_xpu.attention.approx.parts import head_chunks
from lightx2v_xpu.backends.contract import KEY_BLOCK, QUERY_BLOCK, count_blocks

POOLED_QUERIES = 32
QUERY_GROUPS, KEY_GROUPS = QUERY_BLOCK // POOLED_QUERIES, KEY_BLOCK // SMALLEST_BOX
FUSED_ROWS, FUSED_BLOCKS = 64, 16


def pooled_attention(packing: Packing) -> Tensor:
    """[H, query blocks, key blocks]"""
    heads, length, _ = packing.q.rows.shape
    total = packing.centre.new_empty(heads, length // QUERY_BLOCK, count_blocks(packing.keys, KEY_BLOCK))
    (fill_fused if fuses(total) and packing.plain else fill)(total, packing)
    return total


def fill(total: Tensor, packing: Packing) -> None:
    _, query_blocks, count = total.shape
    # With a block's groups far apart, the sum below runs along rows, which is much the faster way.
    k = packing.k.means.unflatten(1, (-1, KEY_GROUPS))[:, :count].transpose(1, 2).flatten(1, 2)
    q = (packing.q.block_means(POOLED_QUERIES) * packing.scale).to(k.dtype)
    for heads in head_chunks(q, q.shape[1] * k.shape[1]):
        s = q[heads] @ k[heads].mT
        by_block = (len(s), query_blocks, -1, count)
        if packing.masked:
            s.view(by_block).masked_fill_(
                ~packing.blocks.visited.expand_as(total)[heads, :, None], torch.finfo(s.dtype).min
            )
        torch.sum(s.softmax(-1).square_().view(by_block), 2, dtype=torch.float32, out=total[heads])
    total.sqrt_()


def fill_fused(total: Tensor, packing: Packing) -> None:
    from lightx2v_xpu.attention.approx.fused.blocks import pool_blocks

    (heads, query_blocks, count), (_, key_boxes, dim) = total.shape, packing.k.means.shape
    with torch.accelerator.device_index(total.device.index):
        pool_blocks[count_blocks(query_blocks * QUERY_GROUPS, FUSED_ROWS), heads](
            packing.q.means, packing.k.means, total, query_blocks, count, key_boxes, packing.scale,
            D=dim, BLOCK_D=tile_width(dim), ROWS=FUSED_ROWS, BLOCKS=FUSED_BLOCKS,
            BOXES=POOLED_QUERIES // SMALLEST_BOX, QUERY_GROUPS=QUERY_GROUPS, KEY_GROUPS=KEY_GROUPS, num_stages=3,
        )  # fmt: skip
