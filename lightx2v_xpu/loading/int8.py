"""8-bit weights, through torchao."""

from importlib.util import find_spec
from typing import Any

from torch import nn

from lightx2v_xpu.errors import UserError
from lightx2v_xpu.families import block_lists


def int8_config(model: nn.Module) -> Any:
    """8-bit weights and activations for the blocks' projections. Embeddings and modulation stay as they are."""
    if not find_spec("torchao"):
        raise UserError('8-bit layers need torchao. In the clone, run: pip install -e ".[int8]"')
    from diffusers import TorchAoConfig
    from torchao.quantization import Int8DynamicActivationInt8WeightConfig

    linear = [name for name, layer in model.named_modules() if isinstance(layer, nn.Linear)]
    spared = [name for name in linear if name.split(".")[0] not in block_lists(model) or "norm" in name]
    # torchao would otherwise turn on TF32 and long autotuning for the whole process.
    scheme = Int8DynamicActivationInt8WeightConfig(set_inductor_config=False, version=2)
    return TorchAoConfig(scheme, modules_to_not_convert=spared)


def quantise(model: nn.Module, config: Any) -> None:
    from torchao.quantization import quantize_

    spared = config.modules_to_not_convert
    quantize_(model, config.quant_type, lambda layer, name: isinstance(layer, nn.Linear) and name not in spared)
