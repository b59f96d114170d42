"""The one way in which a module is patched. README.md says why it is not diffusers' `HookRegistry`.

A hook's `around` runs beneath the hooks of diffusers and accelerate, whether those came first or come later, so
offloaded weights have arrived by then. Hooks follow a module into a copy or a pickle, and come off without a trace.
"""

from collections.abc import Callable
from functools import cache, partial
from types import MethodType
from typing import Any, ClassVar

from torch import nn
from torch.utils.hooks import RemovableHandle

from lightx2v_xpu.integration import private

HOOKS = "xpu_hooks"


class Hook:
    """Override `before`, `around` or both. A module holds at most one hook of each class."""

    method: ClassVar[str] = "forward"
    """The method that `around` stands in for."""
    depth: ClassVar[int] = 0
    """Among the hooks on one method, a deeper one runs nearer to the module's own code."""

    def before(self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """See a call of the module before any other library does. It may return new `(args, kwargs)`."""

    def around(self, module: nn.Module, inner: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """Answer a call of `method`. `inner` is what would have."""
        return inner(*args, **kwargs)


def find[H: Hook](module: nn.Module, kind: type[H]) -> H | None:
    return vars(module).get(HOOKS, {}).get(kind, (None,))[0]


def attach[H: Hook](module: nn.Module, hook: H) -> H:
    """Put `hook` on `module`, in place of any other of its class."""
    kind = type(hook)
    detach(module, kind)
    hooks, handle, chain = vars(module).setdefault(HOOKS, {}), None, None
    if kind.before is not Hook.before:
        handle = module.register_forward_pre_hook(hook.before, with_kwargs=True)
    if kind.around is not Hook.around:
        chains = (chain for other, _, chain in hooks.values() if chain and other.method == kind.method)
        chain = next(chains, None) or _Chain(module, kind.method)
        chain.hooks = sorted([*chain.hooks, hook], key=lambda each: -each.depth)
    hooks[kind] = hook, handle, chain
    return hook


def detach(module: nn.Module, kind: type[Hook]) -> None:
    """Take the hook of this class off `module` itself. Harmless if it has none."""
    if find(module, kind) is None:
        return
    handle: RemovableHandle | None
    hook, handle, chain = vars(module)[HOOKS].pop(kind)
    if handle:
        handle.remove()
    if chain:
        chain.hooks = [each for each in chain.hooks if each is not hook]
        if not chain.hooks:
            chain.remove(kind.method)
    if not vars(module)[HOOKS]:
        del vars(module)[HOOKS]


def detach_all(root: nn.Module, kind: type[Hook]) -> None:
    for module in root.modules():
        detach(module, kind)


def names(module: nn.Module) -> list[str]:
    return sorted(kind.__name__ for kind in vars(module).get(HOOKS, ()))


def watched_by_others(module: nn.Module) -> bool:
    """Whether torch calls a forward hook for `module` that is not one of these."""
    return any(not isinstance(getattr(hook, "__self__", None), Hook) for hook in private.forward_hooks(module))


def wrapped_by_others(module: nn.Module) -> bool:
    forward = vars(module).get("forward")
    ours = isinstance(getattr(forward, "__self__", None), _Chain)
    return not (forward is None or ours or forward == _own(module, "forward"))


class _Chain:
    """Takes the place of a module's own method, wherever other libraries' wrappers keep that."""

    def __init__(self, module: nn.Module, method: str) -> None:
        self.module = module
        self.hooks: list[Hook] = []
        own = _own(module, method)
        places = _holding(module, method, own)
        self.inner = own if places else getattr(module, method)  # which unknown code may have wrapped
        # Dynamo would tie its code to one instance of any other callable, and a closure would not follow a copy.
        self.entry = MethodType(_with_signature_of(getattr(type(module), method)), self)
        for holder, key in places or [(vars(module), method)]:
            holder[key] = self.entry

    def remove(self, method: str) -> None:
        for holder, key in _holding(self.module, method, self.entry):
            holder[key] = self.inner
        if vars(self.module).get(method) == _own(self.module, method):
            del vars(self.module)[method]

    def call(self, /, *args: Any, **kwargs: Any) -> Any:
        call = self.inner
        for hook in self.hooks:
            call = partial(hook.around, self.module, call)
        return call(*args, **kwargs)


@cache
def _with_signature_of(function: Callable[..., Any]) -> Callable[..., Any]:
    def call(chain: _Chain, /, *args: Any, **kwargs: Any) -> Any:  # A pickle looks this name up on the chain.
        return chain.call(*args, **kwargs)

    vars(call)["__wrapped__"] = function
    return call


def _own(module: nn.Module, method: str) -> Callable[..., Any]:
    return getattr(type(module), method).__get__(module)


def _holding(module: nn.Module, method: str, call: Callable[..., Any]) -> list[tuple[dict[str, Any], str]]:
    places = [(vars(module), method), *private.wrapped_forwards(module)]
    return [(holder, key) for holder, key in places if holder.get(key) == call]
