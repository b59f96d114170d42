"""Changing one object of a pipeline for the length of one video."""

import functools
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any


@contextmanager
def replaced(owner: Any, name: str, value: Any) -> Iterator[None]:
    """Shadow an attribute or a method. A pipeline's own `__setattr__` would rewrite its configuration."""
    own = vars(owner)
    before = {name: own[name]} if name in own else {}
    own[name] = value
    try:
        yield
    finally:
        del own[name]
        own |= before


@contextmanager
def overridden(owner: Any, name: str, around: Callable[..., Any]) -> Iterator[None]:
    """Run a method as `around(method, ...)`, through a subclass.

    Unlike `replaced`, this reaches `__call__`, and a copy of `owner` still runs the method on itself.
    """
    base = type(owner)

    @functools.wraps(plain := getattr(base, name))
    def method(self: Any, *arguments: Any, **options: Any) -> Any:
        return around(plain.__get__(self), *arguments, **options)

    owner.__class__ = type(base.__name__, (base,), {name: method, "__module__": base.__module__})
    try:
        yield
    finally:
        owner.__class__ = base
