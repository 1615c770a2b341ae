"""Names a wait for the call that the user made, such as `save_checkpoint`.

The name is shown when the wait is long, and ranks that are in calls of different names never pair.
"""

from __future__ import annotations

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache
from itertools import takewhile
from types import FrameType
from typing import NamedTuple

# These packages call polyaccel as a script does.
_CALLERS = ("polyaccel.testing", "polyaccel.cli")


class Call(NamedTuple):
    """A call's name, and a sentence for when the other ranks do not make it."""

    name: str
    advice: str = ""


_named: ContextVar[Call | None] = ContextVar("polyaccel_call", default=None)
_by_every_rank = ContextVar("polyaccel_by_every_rank", default=False)


@contextmanager
def named(name: str, advice: str = "") -> Iterator[None]:
    """Give this name to the waits in a block, whichever public call leads to it."""
    token = _named.set(Call(name, advice))
    try:
        yield
    finally:
        _named.reset(token)


@contextmanager
def made_by_every_rank(is_true: bool) -> Iterator[None]:
    """Tell the calls in a block that all ranks are making them, so that they may communicate."""
    token = _by_every_rank.set(is_true)
    try:
        yield
    finally:
        _by_every_rank.reset(token)


def is_made_by_every_rank() -> bool:
    return _by_every_rank.get()


def current_call(what: str = "") -> Call:
    """The public call that is running. `what` describes the wait, and serves if it names it."""
    name, advice = _named.get() or (_outermost_function(), "")
    return Call(what if name in what else name, advice)


def _outermost_function() -> str:
    """Of the core's and the backends' frames that lead here. A backend's methods name nothing."""
    frame: FrameType | None = sys._getframe()
    name = ""
    while frame is not None:
        module = frame.f_globals.get("__name__") or ""
        if module.startswith("polyaccel.") and not module.startswith(_CALLERS):
            name = frame.f_code.co_qualname
        elif module.startswith("polyaccel_") and "." in module:
            if (function := frame.f_code.co_qualname).isidentifier() and function[0] != "_":
                name = function
        elif module != "contextlib" and not _has_backend(module):
            break
        frame = frame.f_back
    return _public_part(name)


def _has_backend(module: str) -> bool:
    """A framework may call back into its backend, as Keras's step does within `fit`."""
    return f"polyaccel_{module.partition('.')[0]}" in sys.modules


@cache
def _public_part(name: str) -> str:
    """`Mean.compute` as it is, `Loader` for `Loader.__iter__`, and nothing for `_helper`."""
    return ".".join(takewhile(lambda part: part[:1].isalpha(), name.split(".")))
