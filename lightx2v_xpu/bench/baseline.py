"""PyTorch at its best: every way in which its SDPA can serve a call, less those that are plainly slower."""

import warnings
from functools import partial
from importlib.util import find_spec

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from lightx2v_xpu.choice.timing import Rival, seconds

FUSED = {
    "cuda": {
        "cudnn": SDPBackend.CUDNN_ATTENTION,
        "flash": SDPBackend.FLASH_ATTENTION,
        "efficient": SDPBackend.EFFICIENT_ATTENTION,
    },
    "xpu": {"onednn": SDPBackend.OVERRIDEABLE, "flash": SDPBackend.FLASH_ATTENTION},
    "cpu": {"flash": SDPBackend.FLASH_ATTENTION},
}
MOST_UNFUSED_SCORES = 2**26
PLAINLY_SLOWER = 1.25
# One timing of a short call is noisy, and a first call includes set-up; beside a long call neither matters.
SHORT_CALL = 1e-3
LONG_CALL = 0.1


def contenders(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None) -> dict[str, Rival]:
    """Warm rivals, each of which returns [B, H, L, D]."""
    rivals, times = variants(q, k, v, mask), dict[str, float]()
    refusal: Exception | None = None
    for name, rival in rivals.items():
        best = min(times.values(), default=0.0)
        try:
            with warnings.catch_warnings(action="ignore"):  # A refusal comes with a warning from each kernel.
                first = seconds(rival, q.device)
            settled = best > LONG_CALL and first > PLAINLY_SLOWER * best
            times[name] = first if settled else min(first, seconds(rival, q.device))
        except RuntimeError as error:
            refusal = error.with_traceback(None)
    if not times:
        raise RuntimeError(f"none of PyTorch's SDPA kernels serves this call: {refusal}")
    limit = PLAINLY_SLOWER * min(times.values()) + SHORT_CALL
    return {name: rivals[name] for name, taken in times.items() if taken <= limit}


def quantised_peers(q: Tensor, k: Tensor, v: Tensor) -> dict[str, Rival]:
    """SageAttention, where it is installed, to set beside a tolerance."""
    if not (q.is_cuda and q.shape[3] in (64, 96, 128) and find_spec("sageattention")):
        return {}
    from sageattention import sageattn

    rival = Rival(partial(sageattn, q, k.clone(), v, tensor_layout="NHD"))  # It centres K in place.
    rival.call()
    return {"sage": rival}


def variants(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None) -> dict[str, Rival]:
    q, k, v = (x.transpose(1, 2) for x in (q, k, v))
    sdpa = partial(F.scaled_dot_product_attention, enable_gqa=q.shape[1] != k.shape[1])
    kernels = dict(FUSED.get(q.device.type, {}))
    if q.shape[:3].numel() * k.shape[2] <= MOST_UNFUSED_SCORES:
        kernels["math"] = SDPBackend.MATH
    rivals = {
        name: Rival(partial(sdpa, q, k, v, mask), partial(sdpa_kernel, kernel)) for name, kernel in kernels.items()
    }

    def upcast() -> Tensor:
        wide = mask.float() if mask is not None and mask.is_floating_point() else mask
        return sdpa(q.float(), k.float(), v.float(), wide).to(q.dtype)

    if q.device.type == "cpu" and q.dtype == torch.float16:
        rivals = {"fp32": Rival(upcast), **rivals}
    return rivals
