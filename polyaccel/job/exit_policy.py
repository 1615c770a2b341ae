"""What happens when the process exits. Every exit handler of polyaccel's core is installed here.

In order: a background save is waited for, and then a rank leaves its group. If either went wrong,
the exit code becomes 1. Python's own exit always runs, so that open files are flushed; only a
process that outlasts a timer is ended by force.
"""

from __future__ import annotations

import atexit
import ctypes
import logging
import os
import signal
import sys
import threading
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import NoReturn

EXIT_SECONDS = 10  # How long Python's exit may take once the job has failed.


@dataclass
class _Handlers:
    wait_for_save: Callable[[], BaseException | None] | None = None
    leave_group: Callable[[BaseException | None], bool] | None = None
    finalizer_pid: int | None = None
    left_pid: int | None = None


_handlers = _Handlers()


def watch_saves(wait: Callable[[], BaseException | None]) -> None:
    """At exit, call `wait`, which waits for a background save and returns its error, if any."""
    if _handlers.wait_for_save is None:
        # Thread pools stop taking work before threads are joined, and a save needs them.
        with suppress(AttributeError, RuntimeError):
            threading._register_atexit(wait)  # type: ignore[attr-defined]
    _handlers.wait_for_save = wait
    run_first()


def watch_group(leave: Callable[[BaseException | None], bool]) -> None:
    """At exit, call `leave` with the script's error. It returns whether the exit code must be 1."""
    _handlers.leave_group = leave
    run_first()


def run_first() -> None:
    """Exit handlers run last in, first out, and an engine's own would wait for the other ranks."""
    import multiprocessing.util

    atexit.unregister(_at_exit)
    atexit.register(_at_exit)
    if multiprocessing.parent_process() and _handlers.finalizer_pid != os.getpid():
        # multiprocessing catches its process's error and, after a fork, skips atexit.
        _handlers.finalizer_pid = os.getpid()
        multiprocessing.util.Finalize(None, _at_worker_exit, exitpriority=0)


def uncaught_error() -> BaseException | None:
    """The exception that has ended the script, if one has. Python keeps none for `sys.exit`."""
    error: BaseException | None = getattr(sys, "last_value", None)
    trace = error and error.__traceback__
    is_interactive = hasattr(sys, "ps1") or sys.flags.interactive
    # pytest and debuggers also set `last_value`, to errors that never reached the top.
    return error if trace and trace.tb_frame.f_back is None and not is_interactive else None


def limit_exit() -> None:
    """Have the kernel end this process if its exit hangs. Python's threads are gone by then."""
    if hasattr(signal, "alarm") and threading.current_thread() is threading.main_thread():
        signal.signal(signal.SIGALRM, signal.SIG_DFL)
        signal.alarm(EXIT_SECONDS + 2)


def exit_by_force() -> NoReturn:
    """The last resort: exit with code 1, and flush only the logs and the standard streams."""

    def flush() -> None:
        logging.shutdown()
        for stream in (sys.stdout, sys.stderr):
            with suppress(Exception):
                stream.flush()

    with suppress(RuntimeError):  # From Python 3.12, no thread starts during the exit.
        flusher = threading.Thread(target=flush, daemon=True)  # A stuck thread may hold a lock.
        flusher.start()
        flusher.join(1)
    os._exit(1)


def _finish(error: BaseException | None) -> bool:
    """Wait for a save and leave the group. Returns whether the exit code must be made 1."""
    failed_save = _handlers.wait_for_save and _handlers.wait_for_save()
    if failed_save:
        logging.getLogger("polyaccel").error("A background save failed.", exc_info=failed_save)
    must_fail = bool(_handlers.leave_group and _handlers.leave_group(error or failed_save))
    return error is None and (must_fail or bool(failed_save))


def _at_exit() -> None:
    if _handlers.left_pid == os.getpid() or not _finish(uncaught_error()):
        return
    # An exit handler cannot change Python's exit code. C's handlers, which come later, can.
    try:
        libc = ctypes.CDLL(None)
        libc["__cxa_atexit"](libc["_exit"], ctypes.c_void_p(1), None)
    except (OSError, TypeError, AttributeError):  # Windows has no such call.
        exit_by_force()


def _at_worker_exit() -> None:
    error = sys.exception()
    _handlers.left_pid = os.getpid()
    if _finish(None if isinstance(error, SystemExit) and not error.code else error):
        exit_by_force()  # As multiprocessing itself is about to, but with the code 0.
