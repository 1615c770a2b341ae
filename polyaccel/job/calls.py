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
        elif module != "contextlib":
            break
        frame = frame.f_back
    return _public_part(name)


@cache
def _public_part(name: str) -> str:
    """`Mean.compute` as it is, `Loader` for `Loader.__iter__`, and nothing for `_helper`."""
    return ".".join(takewhile(lambda part: part[:1].isalpha(), name.split(".")))
