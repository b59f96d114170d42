"""Wan's block with fewer passes over memory, in plain PyTorch, so that it needs no compiler.

Stock widens the tokens to fp32 around each norm, gate and rotation, and writes every intermediate out. Here the sums
are still in fp32, but only 16-bit tensors reach memory. Every submodule is still called, and so is the model's own
attention processor.
"""

from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from diffusers.models.normalization import FP32LayerNorm
from diffusers.models.transformers.transformer_wan import WanAttnProcessor, WanTransformerBlock
from torch import Tensor, nn

from lightx2v_xpu import choice
from lightx2v_xpu.choice.contest import times
from lightx2v_xpu.choice.timing import Rival
from lightx2v_xpu.integration.hooks import Hook, attach, detach_all, find
from lightx2v_xpu.integration.processor import unwrap

LEAN = "lean"
DTYPES = (torch.float16, torch.bfloat16)
type Rotary = tuple[Tensor, Tensor]


def enable(block: nn.Module, chosen: choice.Choice | None = None) -> None:
    """Does nothing to another model's block. `chosen` takes the place of the check and the timing."""
    if type(block).forward is WanTransformerBlock.forward:
        attach(block, _Block(chosen))
        attach(block.get_submodule("attn1"), _Attention(chosen))
        for norm in block.children():
            if isinstance(norm, FP32LayerNorm):
                attach(norm, _Norm())


def disable(model: nn.Module) -> None:
    for kind in (_Block, _Attention, _Norm):
        detach_all(model, kind)


def form(block: nn.Module, x: Tensor) -> choice.Choice:
    """How `block` runs on tokens like `x` when it is not compiled."""
    hook = find(block, _Block)
    return hook.form(x) if hook else choice.Choice(choice.TORCH)


class _Lean(Hook):
    depth = 100

    def __init__(self, chosen: choice.Choice | None) -> None:
        self.chosen = chosen

    def form(self, x: Tensor) -> choice.Choice:
        if x.dtype not in DTYPES or torch.is_grad_enabled():
            return choice.Choice(choice.TORCH)
        trial = partial(_trial, x.dtype, x.device)
        return self.chosen or choice.choose(WAN_BLOCK, x.device, x.dtype, (x.dtype,), trial)


class _Block(_Lean):
    def around(self, module: Any, inner: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        # The compiler makes as much of the stock code.
        if torch.compiler.is_compiling() or len(args) != 4 or self.form(args[0]).name != LEAN:
            return inner(*args, **kwargs)
        x, text, embedding, rotary = args
        table = module.scale_shift_table + embedding.float()  # for each sample or, in Wan 2.2 5B, for each token
        shift, scale, gate, ffn_shift, ffn_scale, ffn_gate = (table if table.ndim == 4 else table[:, None]).unbind(2)
        x = _add_product(x, module.attn1(_add_product(shift, module.norm1(x), 1 + scale), None, None, rotary), gate)
        x = x + module.attn2(module.norm2(x), text, None, None)
        return _add_product(x, module.ffn(_add_product(ffn_shift, module.norm3(x), 1 + ffn_scale)), ffn_gate)


def _add_product(addend: Tensor, x: Tensor, factor: Tensor) -> Tensor:
    """In one pass, rounded once to the dtype of `x`."""
    return torch.addcmul(addend, x, factor, out=torch.empty_like(x))


class _Norm(Hook):
    """PyTorch's norm sums in fp32 by itself. The stock block passes fp32, and so is served as ever."""

    depth = 100

    def around(self, module: Any, inner: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if not args or (x := args[0]).dtype not in DTYPES:
            return inner(*args, **kwargs)
        weight, bias = (None if each is None else each.to(x.dtype) for each in (module.weight, module.bias))
        return F.layer_norm(x, module.normalized_shape, weight, bias, module.eps)


class _Attention(_Lean):
    """The processor rotates Q and K through strided halves, which is slow even when compiled."""

    def around(self, module: Any, inner: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        plain = len(args) == 4 and args[3] is not None and type(unwrap(module.processor)) is WanAttnProcessor
        if not plain or torch.is_grad_enabled():
            return inner(*args, **kwargs)
        if torch.compiler.is_compiling():
            rotate = partial(_rotate_fusibly, args[3])
        elif self.form(args[0]).name == LEAN:
            cos, sin = args[3]
            rotate = partial(_rotate, torch.complex(cos[..., 0::2].float(), sin[..., 1::2].float()))
        else:
            return inner(*args, **kwargs)
        return module.processor(_Rotating(module, rotate), *args[:3], None, **kwargs)


class _Rotating:
    """An attention module as its processor sees it, but for norms that also rotate."""

    def __init__(self, module: Any, rotate: Callable[[Tensor], Tensor]) -> None:
        self.module, self.rotate = module, rotate

    def __getattr__(self, name: str) -> Any:
        return getattr(self.module, name)

    def norm_q(self, x: Tensor) -> Tensor:
        return self.rotate(self.module.norm_q(x))

    def norm_k(self, x: Tensor) -> Tensor:
        return self.rotate(self.module.norm_k(x))


def _rotate(turns: Tensor, x: Tensor) -> Tensor:
    pairs = x.to(torch.float32, copy=True).view(*x.shape[:2], -1, turns.shape[-1], 2)
    return torch.view_as_real(torch.view_as_complex(pairs).mul_(turns)).flatten(2).to(x.dtype)


def _rotate_fusibly(rotary: Rotary, x: Tensor) -> Tensor:
    """The compiler writes no code for complex numbers. This joins the norm's kernel, and its stores are contiguous."""
    cos, sin = (torch.unflatten(each.float(), -1, (-1, 2)) for each in rotary)  # each angle comes twice
    pairs, signs = x.float().view(*x.shape[:2], -1, *cos.shape[-2:]), 2 * torch.arange(2, device=x.device) - 1
    return (pairs * cos + pairs.flip(-1) * sin * signs).flatten(2).to(x.dtype)


class _Kernel:
    def missing(self, device: torch.device) -> str | None:
        return None

    def describe(self, device: torch.device) -> str:
        return "PyTorch's own operations"


class _WanBlock(choice.Operation[_Kernel, torch.dtype]):
    name = "wan-block"

    def kernels(self, device: torch.device) -> dict[str, _Kernel]:
        return {LEAN: _Kernel()}

    def fault(self, kernel: _Kernel, variant: torch.dtype, device: torch.device, under_load: bool) -> str | None:
        cpu = torch.device("cpu")
        precise = _example(choice.TORCH, torch.float32, cpu, 3)()
        stock, lean = (_example(name, variant, device, 3)().cpu() - precise for name in (choice.TORCH, LEAN))
        return None if lean.norm() <= 2 * stock.norm() else "it gave wrong values"

    def examples(self, device: torch.device, full: bool) -> Iterable[tuple[torch.dtype, choice.Trial]]:
        return [(dtype, partial(_trial, dtype, device)) for dtype in DTYPES]


WAN_BLOCK = _WanBlock()


def _trial(dtype: torch.dtype, device: torch.device, names: list[str]) -> choice.Standings:
    rivals = {name: Rival(_example(name, dtype, device, 16 if device.type == "cpu" else 1024)) for name in names}
    for rival in rivals.values():
        rival.call()
    return choice.Standings(times(rivals, device), {}, True)


def _example(name: str, dtype: torch.dtype, device: torch.device, batch: int) -> Callable[[], Tensor]:
    """A call of a narrow block on many short sequences, whose time goes mostly to the work that differs."""
    width, tokens = 128, 64
    with torch.random.fork_rng(devices=[]), torch.device("cpu"):
        torch.default_generator.manual_seed(0)
        block = WanTransformerBlock(width, width, 1, cross_attn_norm=True).eval()
        nn.init.normal_(block.norm2.bias)
        x, text, embedding = (torch.randn(1, length, width) for length in (tokens, 8, 6))
        angles = (6 * torch.rand(1, tokens, 1, width // 2)).repeat_interleave(2, -1).to(device)
    block.to(device)
    for part in (block.attn1, block.attn2, block.ffn):
        part.to(dtype)
    if name == LEAN:
        enable(block, choice.Choice(LEAN))
    inputs = [each.to(device, dtype).repeat(batch, 1, 1) for each in (x, text, embedding)]
    return torch.no_grad()(partial(block, *inputs, (angles.cos(), angles.sin())))
