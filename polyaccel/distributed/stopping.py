"""A clean stop: a signal to any rank makes every rank stop at the same step."""

from __future__ import annotations

import os
import signal
import threading
from types import FrameType
from typing import Any

from polyaccel.base.log import warn_once
from polyaccel.distributed.collectives import all_reduce
from polyaccel.errors import UnsupportedError
from polyaccel.job.group import is_guest

_SIGNALS = [getattr(signal, name) for name in ("SIGTERM", "SIGUSR1") if hasattr(signal, name)]

_earlier: dict[int, Any] = {}  # The handlers that ours has replaced.
_signalled = False
_forking = threading.local()


def stop_requested() -> bool:
    """Whether any rank has received SIGTERM or SIGUSR1. Every rank gets the same answer.

    It is a collective: call it on every rank, once per step or every few steps, then save and
    exit. The first call takes over the two signals, which until then end the process as usual.
    A handler that the script had installed still runs. Child processes are not affected.
    """
    if not _earlier:
        _listen()
    return all_reduce(_signalled, "max")


def _listen() -> None:
    if threading.current_thread() is threading.main_thread():
        for number in _SIGNALS:
            _earlier[number] = signal.getsignal(number)
            signal.signal(number, _note)
    elif is_guest():
        warn_once(
            "stop_requested() cannot see signals here: they go to the main thread, which belongs "
            "to whatever started this group. Save checkpoints at intervals."
        )
    else:
        raise UnsupportedError(
            "The first call of stop_requested must be on the main thread: "
            "Python lets no other thread handle signals."
        )


def _note(number: int, frame: FrameType | None) -> None:
    global _signalled
    _signalled = True
    if callable(handler := _earlier.get(number)):
        handler(number, frame)


def _hold_signals() -> None:
    # Otherwise one that reaches the child before its handlers are restored would be lost.
    _forking.mask = signal.pthread_sigmask(signal.SIG_BLOCK, _SIGNALS) if _earlier else None


def _release_signals() -> None:
    if (mask := getattr(_forking, "mask", None)) is not None:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)


def _restore_in_child() -> None:
    """A child must end on SIGTERM: that is how `multiprocessing` stops it."""
    global _signalled
    for number, handler in _earlier.items():
        if signal.getsignal(number) is _note:
            signal.signal(number, signal.SIG_DFL if handler is None else handler)
    _earlier.clear()
    _signalled = False
    _release_signals()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_hold_signals, after_in_parent=_release_signals, after_in_child=_restore_in_child
    )
