"""Real attention inputs: facebook/dinov2-small looking at a photograph (NASA's, from scikit-image)."""

import torch
import torch.nn.functional as F
from skimage.data import astronaut
from torch.overrides import TorchFunctionMode
from transformers import AutoModel

IMAGENET_MEAN, IMAGENET_STD = torch.tensor([0.485, 0.456, 0.406]), torch.tensor([0.229, 0.224, 0.225])


class Capture(TorchFunctionMode):
    """Keeps Q, K and V of every call to PyTorch's SDPA, as [B, L, H, D]."""

    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_function__(self, func, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if func is F.scaled_dot_product_attention:
            qkv = args[:3] or (kwargs["query"], kwargs["key"], kwargs["value"])
            self.calls.append([x.transpose(1, 2) for x in qkv])
        return func(*args, **kwargs)


def attention_inputs(pixels, device="cpu"):
    """Q, K and V of each layer as fp32 [1, 1 + (pixels / 14) ** 2, 6, 64]; the class token comes first."""
    image = ((torch.from_numpy(astronaut()) / 255 - IMAGENET_MEAN) / IMAGENET_STD).permute(2, 0, 1)[None]
    model = AutoModel.from_pretrained("facebook/dinov2-small", attn_implementation="sdpa").to(device)
    with torch.no_grad(), Capture() as capture:
        model(F.interpolate(image, (pixels, pixels), mode="bicubic").to(device))
    return capture.calls
