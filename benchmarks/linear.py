"""The int8 product: its speed at Wan's shapes, and its error on trained layers.

Usage: python benchmarks/linear.py speed [--device cuda] [--tokens 32760]
       python benchmarks/linear.py error
"""

import argparse
import copy
import itertools
from collections.abc import Callable, Iterator
from functools import partial
from pydoc_data.topics import topics
from statistics import geometric_mean, median
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from lightx2v_xpu.choice.timing import Rival, race
from lightx2v_xpu.linear import Stored, adopt, dispatch, products, quantise
from lightx2v_xpu.linear.int8 import ERROR_LIMIT, GAP, Int8State, Siblings

WAN = {"1.3B": (1536, 8960), "14B": (5120, 13824)}
FORMS = ("bf16", "int8", "fp8 with a LoRA")
ROUNDS = 3
TRAINED = {"dinov2": "facebook/dinov2-small", "gpt2": "openai-community/gpt2"}


class Case(NamedTuple):
    name: str
    inputs: int
    outputs: int
    sharing: int
    """How many layers take this one input."""
    layers: int
    """In a block, not counting the two that see only the prompt."""


def cases(width: int, hidden: int) -> list[Case]:
    return [
        Case("Q, K and V", width, width, 3, 3),
        Case("outputs, cross Q", width, width, 1, 3),
        Case("up", width, hidden, 1, 1),
        Case("down", hidden, width, 1, 1),
    ]


def in_form(layer: nn.Linear, form: str) -> nn.Linear:
    if form == "bf16":
        return layer
    weight, stored = layer.weight, adopt(copy.deepcopy(layer))
    if form == "int8":
        stored.store(quantise(weight))
        return stored
    scale = weight.abs().max().float() / 448
    stored.store(Stored((weight / scale).to(torch.float8_e4m3fn), scale))
    stored.add_update("low rank", (weight[:, :64], weight[:64]), torch.tensor(1.0))
    return stored


def calls(case: Case, x: Tensor, form: str, name: str, gelu: bool) -> dict[str, Callable[[], object]]:
    """Both of ours round the input, and prepare the weight. The layer also measures its error, now and then."""
    layers = [nn.Linear(case.inputs, case.outputs, device=x.device, dtype=x.dtype) for _ in range(case.sharing)]
    states, kernel = [Int8State(in_form(layer, form), kernel=name) for layer in layers], dispatch.kernel(name)
    if case.sharing > 1:
        Siblings(states)

    def product() -> list[Tensor]:
        rounded = kernel.round(x)
        return [products.in_int8(state.layer, kernel, rounded, gelu, x.dtype) for state in states]

    return {
        "bf16": lambda: [products.exact(layer, x, gelu) for layer in layers],
        "product": product,
        "layer": lambda: [state.forward(x, gelu) for state in states],
    }


def repeat(call: Callable[[], object], times: int) -> None:
    for _ in range(times):
        call()


def speed(device: torch.device, tokens: int, kernel: str, models: list[str], forms: list[str]) -> None:
    burst = 1 if device.type == "cpu" else GAP

    def gains(case: Case, form: str, gelu: bool = False) -> tuple[float, float]:
        rivals = calls(case, torch.randn(tokens, case.inputs, device=device).bfloat16(), form, kernel, gelu)
        for call in rivals.values():
            call()
        samples = race({name: Rival(partial(repeat, call, burst)) for name, call in rivals.items()}, device, 0, ROUNDS)
        stock, product, layer = (median(samples[name]) / burst * 1e3 for name in rivals)
        label = case.name + " with GELU" * gelu
        print(f"  {label:18s}{stock:9.3f} ms {stock / product:8.2f}x {stock / layer:6.2f}x", flush=True)
        return stock / product, stock / layer

    for form, model in itertools.product(forms, models):
        print(f"Wan {model}, {tokens} tokens, weights in {form}, {kernel} kernel\n{'bf16':>32s}   product   layer")
        block = cases(*WAN[model])
        product, layer = zip(*(each for case in block for each in [gains(case, form)] * case.layers), strict=True)
        print(f"  {'geometric mean':30s} {geometric_mean(product):8.2f}x {geometric_mean(layer):6.2f}x")
        gains(block[2], form, gelu=True)


class Measured(NamedTuple):
    in_int8: bool
    whole: float
    """The relative error of the whole output, against fp32."""
    by_token: float
    """The root mean square of each token's."""


def trained_layers(name: str, tokens: int) -> Iterator[tuple[nn.Linear, Tensor, Tensor]]:
    """Each layer with its input and output, in fp32. The photograph is NASA's; the prose is Python's manual."""
    from skimage.data import astronaut
    from transformers import AutoModel, AutoTokenizer
    from transformers.pytorch_utils import Conv1D

    model, seen = AutoModel.from_pretrained(TRAINED[name]), []
    for module in model.modules():
        if isinstance(module, nn.Linear | Conv1D):
            module.register_forward_hook(lambda module, args, out: seen.append((module, args[0][0], out[0])))
    if name == "dinov2":
        image = (torch.from_numpy(astronaut()).permute(2, 0, 1)[None] / 255 - 0.45) / 0.225
        model(F.interpolate(image, 14 * int(tokens**0.5), mode="bicubic"))
    else:
        tokenizer = AutoTokenizer.from_pretrained(TRAINED[name])
        model(tokenizer(topics["objects"], return_tensors="pt", truncation=True, max_length=tokens).input_ids)
    for module, x, out in seen:
        layer = nn.Linear(x.shape[1], out.shape[1], device="meta")
        weight = module.weight.T.contiguous() if isinstance(module, Conv1D) else module.weight
        layer.weight, layer.bias = nn.Parameter(weight), module.bias
        yield layer, x, out


@torch.no_grad()
def trained_errors(name: str, dtype: torch.dtype, tokens: int) -> Iterator[Measured]:
    for layer, x, exact in trained_layers(name, tokens):
        state = Int8State(layer.to(dtype), kernel="reference")
        miss = state.compute(x.to(dtype), False, None) - exact
        by_token = (miss.norm(dim=1) / exact.norm(dim=1)).square().mean().sqrt()
        yield Measured(state.reason is None, float(miss.norm() / exact.norm()), float(by_token))


def error() -> None:
    for name in TRAINED:
        used, whole, by_token = zip(*trained_errors(name, torch.bfloat16, 1024), strict=True)
        print(f"{TRAINED[name]}: {sum(used)} of {len(used)} layers in int8, under a limit of {ERROR_LIMIT}")
        for label, errors in (("whole output", whole), ("by token", by_token)):
            print(f"  {label:14s} median {median(errors):.4f}, worst {max(errors):.4f}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("what", choices=("speed", "error"))
    parser.add_argument("--device", default=torch.accelerator.current_accelerator(check_available=True) or "cpu")
    parser.add_argument("--tokens", type=int, default=32760)
    parser.add_argument("--kernel", choices=dispatch.CLASSES, help="by default, the first that runs on the device")
    parser.add_argument("--models", nargs="+", choices=WAN, default=list(WAN))
    parser.add_argument("--forms", nargs="+", choices=FORMS, default=list(FORMS))
    args = parser.parse_args()
    if args.what == "error":
        return error()
    device = torch.device(args.device)
    missing = {name: kernel.missing(device) for name, kernel in dispatch.INT8.kernels(device).items()}
    if all(missing.values()) and not args.kernel:
        parser.error(f"no int8 kernel runs on {device}: {missing}")
    with torch.no_grad():
        kernel = args.kernel or next(name for name, reason in missing.items() if not reason)
        return speed(device, args.tokens, kernel, args.models, args.forms)


if __name__ == "__main__":
    main()
