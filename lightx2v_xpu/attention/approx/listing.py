"""The lists of the blocks that a plan keeps."""

import torch
from torch import Tensor

from lightx2v_xpu.attention.approx.fused import fuses
from lightx2v_xpu.attention.masks import BlockMap, block_list
from lightx2v_xpu.backends.contract import BlockList, Call

FUSED_BLOCKS = 512


def kept_blocks(blocks: BlockMap, skip: Tensor, call: Call) -> BlockList:
    """The visited `blocks` of one sample, less those to `skip`, [H, query blocks, key blocks]."""
    if not fuses(skip):
        return block_list(blocks._replace(visited=blocks.visited > skip), call)
    from lightx2v_xpu.attention.approx.fused.blocks import list_blocks

    heads, rows, count = skip.shape
    index, counts = (skip.new_empty(1, heads, rows, n, dtype=torch.int32) for n in (count, 2))
    visited, whole = (x.contiguous().view(torch.uint8).expand_as(skip) for x in blocks)
    with torch.accelerator.device_index(skip.device.index):
        list_blocks[rows, heads](
            skip.view(torch.uint8), visited, whole, index, counts, visited.stride(), whole.stride(), count,
            BLOCKS=FUSED_BLOCKS, num_warps=2,
        )  # fmt: skip
    return BlockList(index, counts)
