"""Names a wait for the call that the user made, such as `save_checkpoint`.

The name is shown when the wait is long, and ranks that are in calls of different names never pair.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import NamedTuple, ParamSpec, TypeVar

_P = ParamSpec("_P")
_R = TypeVar("_R")


class Call(NamedTuple):
    """A call's name, and a sentence for when the other ranks do not make it."""

    name: str
    advice: str = ""


_named: ContextVar[Call | None] = ContextVar("polyaccel_call", default=None)


def public_call(function: Callable[_P, _R]) -> Callable[_P, _R]:
    """Give a function's name to the waits inside it, unless an outer call has named them."""
    call = Call(function.__qualname__)

    @functools.wraps(function)
    def with_name(*args: _P.args, **kwargs: _P.kwargs) -> _R:
        token = _named.set(_named.get() or call)
        try:
            return function(*args, **kwargs)
        finally:
            _named.reset(token)

    return with_name


@contextmanager
def named(name: str, advice: str = "") -> Iterator[None]:
    """Give this name to the waits in a block, whichever public call leads to it."""
    token = _named.set(Call(name, advice))
    try:
        yield
    finally:
        _named.reset(token)


def current_call(what: str = "") -> Call:
    """The public call that is running. `what` describes the wait, and serves if it names it."""
    name, advice = _named.get() or ("", "")
    return Call(what if name in what else name, advice)
