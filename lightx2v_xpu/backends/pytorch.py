"""The `torch` back end: PyTorch's own SDPA, the baseline and the way out for what no kernel serves."""

import torch
import torch.nn.functional as F

from lightx2v_xpu.backends import reference
from lightx2v_xpu.backends.contract import Backend, Call, Result, readable, unexpanded

# cuDNN misreads rows that are aligned less well, and overflows on bf16's lowest value.
GPU_ALIGNMENT = 16
LOWEST_MASK = -(2.0**100)


class TorchBackend(Backend):
    name = "torch"

    def missing(self, device: torch.device) -> str | None:
        return None

    def run(self, call: Call) -> Result:
        device = call.q.device.type
        if torch.amp.is_autocast_available(device) and torch.is_autocast_enabled(device):
            with torch.autocast(device, enabled=False):
                return self.run(call)
        if fits_sdpa(call):
            return Result(sdpa(call), None)
        out, lse = reference.attend(call, torch.promote_types(call.v.dtype, torch.float32))
        assert lse is not None
        return Result(out.to(call.v.dtype), lse.float())


def fits_sdpa(call: Call) -> bool:
    """Whether SDPA can express `call` on every device, without building a mask of its own."""
    if call.need_lse or call.blocks is not None or call.scales is not None or call.scale <= 0:
        return False
    mask = call.mask
    return mask is None or (not call.causal and mask.stride(-1) == 1 and mask.dtype in (torch.bool, call.q.dtype))


def sdpa(call: Call) -> torch.Tensor:
    q, k, v = call[:3]
    mask = None if call.mask is None else unexpanded(call.mask)
    if not q.is_cpu:
        q, k, v = readable(q, GPU_ALIGNMENT), readable(k, GPU_ALIGNMENT), readable(v, GPU_ALIGNMENT)
        mask = None if mask is None else _safe_on_gpu(mask, q)
    q, k, v = q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2)
    out = F.scaled_dot_product_attention(
        q, k, v, mask, is_causal=call.causal, scale=call.scale, enable_gqa=q.shape[1] != k.shape[1]
    )
    if mask is not None and out.is_mps:  # It gives NaN for a row with no allowed key.
        out.masked_fill_(mask.amax(-1, keepdim=True).isneginf(), 0)
    return out.transpose(1, 2)


def _safe_on_gpu(mask: torch.Tensor, q: torch.Tensor) -> torch.Tensor:
    """An additive mask with -inf for every forbidden key, and no other entry that could overflow."""
    if mask.dtype == torch.bool:  # PyTorch would give cuDNN a finite penalty, and so an empty row no zeros.
        return torch.log(mask, out=q.new_empty(mask.shape))
    if mask.dtype == torch.float16:
        return mask
    floor = torch.add(LOWEST_MASK, mask, alpha=2.0**-40)  # It is -inf where the mask is.
    return torch.maximum(floor, mask, out=floor)
