"""Decorators that tell the frameworks' compilers how to treat polyaccel's own Python.

Each sets the attribute that the framework's own decorator sets, so no framework is imported and
an eager call pays nothing.
"""

from collections.abc import Callable
from typing import Any, TypeVar

_F = TypeVar("_F", bound=Callable[..., object])


def untraced(function: _F) -> _F:
    """Keep TensorFlow's autograph from rewriting `function` and what it calls.

    The function still runs while `tf.function` traces, and its ops join the graph.
    """
    # Not through __dict__, which torch 2.11 cannot trace.
    function.autograph_info__ = None  # type: ignore[attr-defined]
    return function


def constant(function: _F) -> _F:
    """Have `torch.compile` run `function` while it traces, and keep the result.

    For look-ups that import modules or fill caches, which it cannot follow. The arguments must
    be constants, such as classes and strings, and the result plain data: see `store`.
    """
    function.__dict__["_dynamo_marked_constant"] = True
    return function


class _Store:
    """`torch.compile` reads an attribute when it gets there, but a dict only once per trace."""


_store = _Store()


def store(value: object) -> str:
    """Keep `value` for good, under a name that a `constant` function can return in its place."""
    name = f"at_{id(value)}"
    setattr(_store, name, value)
    return name


def fetch(name: str) -> Any:
    """What `store` kept."""
    return getattr(_store, name)
