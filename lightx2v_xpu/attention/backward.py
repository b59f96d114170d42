"""Gradients from the saved log-sum-exp, a tile at a time, for every device and back end."""

import torch
from torch import Tensor

from lightx2v_xpu.backends import reference
from lightx2v_xpu.backends.contract import Call


def gradients(
    call: Call, out: Tensor, lse: Tensor, d_out: Tensor, d_lse: Tensor, mask_shape: torch.Size | None
) -> list[Tensor]:
    """Gradients of Q, K and V, then of the additive mask if its shape before broadcasting is given."""
    dtype = torch.promote_types(call.q.dtype, torch.float32)
    dq = call.q.new_zeros(call.q.shape)
    dk, dv = (x.new_zeros(x.shape, dtype=dtype) for x in (call.k, call.v))
    d_mask = None if mask_shape is None else dk.new_zeros(mask_shape)
    additive = call.mask is not None and call.mask.is_floating_point()
    group = call.q.shape[2] // call.k.shape[2]

    def per_kv_head(x: Tensor) -> Tensor:
        return (x if group == 1 else x.unflatten(1, (-1, group)).sum(2)).transpose(1, 2)

    with torch.autocast(call.q.device.type, enabled=False):
        for tile in reference.tiles(call) if call.q.numel() and call.k.numel() else ():
            p = reference.scores(call, tile, dtype)
            if additive or dtype == torch.float64:
                # An fp32 log-sum-exp is too coarse for float64, or beside a mask value such as -1e30.
                p = p.softmax(-1).nan_to_num_(0)
            else:
                p.sub_(tile.of_queries(lse, dtype).clamp(min=torch.finfo(dtype).min)[..., None]).exp_()
            do = tile.of_queries(d_out, dtype)
            mean = (do * tile.of_queries(out, dtype)).sum(-1) - tile.of_queries(d_lse, dtype)
            ds = (do @ tile.of_keys(call.v, dtype).mT).sub_(mean[..., None]).mul_(p)
            dv[:, :, tile.kv_heads] += per_kv_head(p.mT @ do)
            dk[:, :, tile.kv_heads] += per_kv_head(ds.mT @ (tile.of_queries(call.q, dtype) * call.scale))
            dq[:, tile.rows, tile.heads] = (ds @ tile.of_keys(call.k, dtype) * call.scale).transpose(1, 2)
            if d_mask is not None:
                part = d_mask[(None,) * (4 - d_mask.ndim)]
                _, heads, rows, _ = part.shape
                part = part[:, tile.heads if heads > 1 else slice(None), tile.rows if rows > 1 else slice(None)]
                part += ds.sum_to_size(part.shape)
    found = [dq, dk.to(call.k.dtype), dv.to(call.v.dtype)]
    if d_mask is not None and call.mask is not None:
        found.append(d_mask.to(call.mask.dtype))
    return found
