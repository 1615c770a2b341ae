"""What a collective knows of the call that it is part of: its name, and who else makes it."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

from polyaccel.base.call_names import Call as Call
from polyaccel.base.call_names import current_call as current_call
from polyaccel.base.call_names import named as named
from polyaccel.base.call_names import public_call as public_call

_by_every_rank = ContextVar("polyaccel_by_every_rank", default=False)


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
