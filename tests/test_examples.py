from unittest import mock

import torch

from examples import rolling_cache
from lightx2v_xpu import paged_sdp, sdp


def test_each_chunk_of_the_rolling_cache_sees_the_first_and_the_latest(capsys):
    finished, calls = [], []

    def checked(q, k_pages, v_pages, block_table, kv_lens):
        own = [pages[block_table[0, -rolling_cache.PAGES_PER_CHUNK :]].flatten(0, 1) for pages in (k_pages, v_pages)]
        k, v = (torch.cat(x)[None] for x in zip(*finished[:1], *finished[1:][-2:], own, strict=True))
        out = paged_sdp(q, k_pages, v_pages, block_table, kv_lens)
        calls.append(((out - sdp(q, k, v, backend="torch")).norm() / out.norm()).item())
        if len(calls) % rolling_cache.STEPS == 0:
            finished.append(own)
        return out

    with mock.patch.object(rolling_cache, "paged_sdp", checked):
        rolling_cache.main()
    assert len(finished) == capsys.readouterr().out.count("chunk") == 8
    assert max(calls) < torch.finfo(torch.bfloat16).eps
