"""Every use of a private name of diffusers or torch. tests/integration/test_private.py fails if one changes."""

from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from diffusers import ContextParallelConfig, ParallelConfig
from diffusers.hooks._helpers import AttentionProcessorRegistry
from diffusers.models import attention_dispatch
from torch import Tensor, nn
from torch._dynamo.eval_frame import set_code_exec_strategy
from torch._dynamo.types import FrameAction, FrameExecStrategy
from torch._dynamo.utils import _disable_side_effect_safety_checks_for_current_subtracer
from torch._inductor.runtime.cache_dir_utils import default_cache_dir
from torch.overrides import TorchFunctionMode
from torch.utils import _pytree

# Modes are handed this function even where another library has replaced the public name.
SDPA = torch._C._nn.scaled_dot_product_attention

# Within a checkpoint Dynamo refuses all side effects, and takes entering a mode for one even if it is left again.
allowing_modes_in_checkpoints = _disable_side_effect_safety_checks_for_current_subtracer

leaves, tree_map = _pytree.tree_leaves, _pytree.tree_map
default_compiler_folder = default_cache_dir

# LTX-2's plan leaves the RoPE of its audio-video attention whole, so its first forward fails on any back end.
BROKEN_PLANS = ("LTX2VideoTransformer3DModel",)


def inherit_layer_skip(subclass: type, base: type) -> None:
    """Let layer-skip guidance, which looks processors up by exact class, treat `subclass` as it does `base`."""
    try:
        metadata = AttentionProcessorRegistry.get(base)
    except ValueError:
        return
    AttentionProcessorRegistry.register(subclass, metadata)


def wrapped_forwards(module: nn.Module) -> list[tuple[dict[str, Any], str]]:
    """Where the hooks of accelerate and diffusers keep the `forward` that they wrap, each as a dict and its key."""
    references = getattr(vars(module).get("_diffusers_hook"), "_fn_refs", ())
    kept = [(vars(reference), key) for reference in references for key in ("forward", "original_forward")]
    return [(vars(module), "_old_forward"), *kept]


def forward_hooks(module: nn.Module) -> list[Callable[..., Any]]:
    shared = nn.modules.module._global_forward_pre_hooks, nn.modules.module._global_forward_hooks
    return [hook for hooks in (*shared, module._forward_pre_hooks, module._forward_hooks) for hook in hooks.values()]


def guarding_hooks() -> Any:
    """A context for compiled calls. Without it, code compiled for a module with no hooks also serves one with some."""
    return torch._dynamo.config.patch(skip_nnmodule_hook_guards=False)


def cloned[T](tree: T) -> T:
    return _pytree.tree_map_only(Tensor, torch._prims_common.clone_preserve_strides, tree)


def can_split(model: nn.Module) -> bool:
    return getattr(model, "_cp_plan", None) is not None and type(model).__name__ not in BROKEN_PLANS


def split(model: Any, config: ContextParallelConfig, device: torch.device) -> None:
    """`model.enable_parallelism` on a device of our choosing. That method assumes an accelerator."""
    mesh = dist.init_device_mesh(device.type, config.mesh_shape, mesh_dim_names=config.mesh_dim_names)
    model._parallel_config = ParallelConfig(context_parallel_config=config)
    model._parallel_config.setup(dist.get_rank(), dist.get_world_size(), device, mesh=mesh)
    model._apply_context_parallel(model._parallel_config)


def context_config(model: nn.Module) -> ContextParallelConfig | None:
    return getattr(vars(model).get("_parallel_config"), "context_parallel_config", None)


def context_group(model: nn.Module) -> "dist.ProcessGroup | None":
    """The ranks that `model` is split across, if it is."""
    config = context_config(model)
    return None if config is None else config._flattened_mesh.get_group()


def serve_ring_parts(part: Callable[..., Any], part_gradients: Callable[..., Any]) -> None:
    """Have the default attention back end call these for each part of a ring, where it would raise."""
    stock, arrived = attention_dispatch._native_attention_forward_op, attention_dispatch._wait_tensor

    def forward_op(
        ctx: Any,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        attn_mask: Tensor | None = None,
        dropout_p: float = 0.0,
        is_causal: bool = False,  # diffusers refuses this and `enable_gqa` before it gets here
        scale: float | None = None,
        enable_gqa: bool = False,
        return_lse: bool = False,
        _save_ctx: bool = True,
        _parallel_config: Any = None,
    ) -> Any:
        if not return_lse:  # Ulysses alone
            attn_mask = _for_own_heads(attn_mask, query.shape[2], _parallel_config.context_parallel_config)
            options = attn_mask, dropout_p, is_causal, scale, enable_gqa, return_lse, _save_ctx, _parallel_config
            return stock(ctx, query, key, value, *options)
        if _save_ctx:
            ctx.save_for_backward(query, key, value)
            ctx.scale, ctx.backward_op = scale, backward_op
        return part(query, arrived(key), arrived(value), attn_mask, dropout_p, scale)

    def backward_op(ctx: Any, d_out: Tensor, *, query: Any, key: Any, value: Any, out: Any, lse: Any) -> Any:
        return part_gradients(query, arrived(key), arrived(value), out, lse, d_out, ctx.scale)

    attention_dispatch._native_attention_forward_op = forward_op


def _for_own_heads(mask: Tensor | None, heads: int, config: ContextParallelConfig) -> Tensor | None:
    """Ulysses gives each rank some of the heads, but leaves it the mask for all of them, which LTX has."""
    if mask is None or mask.ndim < 4 or mask.shape[1] != heads * config.ulysses_degree:
        return mask
    return mask.narrow(1, heads * config._ulysses_local_rank, heads)


def never_compiled_alone[F: Callable[..., Any]](handler: F) -> F:
    """Let Dynamo trace a mode's `handler` within a graph, but not compile it as a frame of its own.

    It would do that wherever a graph break leaves code to run eagerly, and then, having no guard on the function,
    answer `x.flatten()` with what it compiled for `x.clone()`.
    """
    set_code_exec_strategy(handler.__code__, FrameExecStrategy(FrameAction.SKIP, FrameAction.SKIP))
    return handler


def active_modes() -> int:
    """How many torch function modes are active in this thread."""
    return torch._C._len_torch_function_stack()


def beneath_other_modes(mode: TorchFunctionMode, func: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    """Call `func` so that `mode` sees it only after every active mode has passed it on."""
    others = _swap_modes([])
    _swap_modes([mode, *others])
    try:
        return func(*args, **kwargs)
    finally:
        _swap_modes(others)


def _swap_modes(modes: list[TorchFunctionMode]) -> list[TorchFunctionMode]:
    before = [torch._C._pop_torch_function_stack() for _ in range(active_modes())]
    for mode in modes:
        torch._C._push_on_torch_function_stack(mode)
    return before[::-1]
