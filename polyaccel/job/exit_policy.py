"""What happens when the process exits. Every exit handler of polyaccel's core is installed here.

In order: a background save is waited for, and then a rank leaves its group. If either went wrong,
the exit code is not 0. Python's own exit always runs, so that open files are flushed; only a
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

from polyaccel.job.exit_code import find_exit_code

EXIT_SECONDS = 10  # How long Python's exit may take once the job has failed.


@dataclass
class _Handlers:
    wait_for_save: Callable[[], BaseException | None] | None = None
    needs_code: Callable[[], bool] | None = None
    leave_group: Callable[[BaseException | None], int] | None = None
    failed_exit: SystemExit | None = None  # If the script is known to have called `sys.exit(n)`.
    finalizer_pid: int | None = None
    left_pid: int | None = None


_handlers = _Handlers()


def watch_saves(wait: Callable[[], BaseException | None]) -> None:
    """At exit, call `wait`, which waits for a background save and returns its error, if any."""
    _handlers.wait_for_save = wait
    run_first()


def watch_group(
    needs_code: Callable[[], bool], leave: Callable[[BaseException | None], int]
) -> None:
    """Have a rank leave its group at exit.

    Args:
        needs_code: Says whether the job must know the code of a script that raised no error.
        leave: Takes the script's error, and returns the job's exit code.
    """
    _handlers.needs_code, _handlers.leave_group = needs_code, leave
    run_first()


def run_first() -> None:
    """Exit handlers run last in, first out, and an engine's own would wait for the other ranks."""
    import multiprocessing.util

    # Thread pools stop taking work before threads are joined, and a save needs them.
    with suppress(AttributeError, RuntimeError):
        threading._register_atexit(_before_threads_end)  # type: ignore[attr-defined]
    atexit.unregister(_at_exit)
    atexit.register(_at_exit)
    if multiprocessing.parent_process() and _handlers.finalizer_pid != os.getpid():
        # multiprocessing catches its process's error and, after a fork, skips atexit.
        _handlers.finalizer_pid = os.getpid()
        multiprocessing.util.Finalize(None, _at_worker_exit, exitpriority=0)


def uncaught_error() -> BaseException | None:
    """The exception that has ended the script, if one has."""
    if _handlers.failed_exit:
        return _handlers.failed_exit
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


def exit_by_force(code: int) -> NoReturn:
    """The last resort: exit, and flush only the logs and the standard streams."""

    def flush() -> None:
        logging.shutdown()
        for stream in (sys.stdout, sys.stderr):
            with suppress(Exception):
                stream.flush()

    with suppress(RuntimeError):  # From Python 3.12, no thread starts during the exit.
        flusher = threading.Thread(target=flush, daemon=True)  # A stuck thread may hold a lock.
        flusher.start()
        flusher.join(1)
    os._exit(code)


def _before_threads_end() -> None:
    """Wait for a save, and find out whether the script has called `sys.exit(n)`."""
    import multiprocessing

    if _handlers.wait_for_save:
        _handlers.wait_for_save()
    needs_code, _handlers.needs_code = _handlers.needs_code, None
    if needs_code is None or uncaught_error() or multiprocessing.parent_process():
        return
    if needs_code() and (code := find_exit_code()):
        _handlers.failed_exit = SystemExit(code)


def _finish(error: BaseException | None) -> int:
    """Wait for a save and leave the group. Returns the code to exit with; 0 keeps Python's."""
    failed_save = _handlers.wait_for_save and _handlers.wait_for_save()
    if failed_save:
        logging.getLogger("polyaccel").error("A background save failed.", exc_info=failed_save)
    code = _handlers.leave_group(error or failed_save) if _handlers.leave_group else 0
    if error is None:
        return code or int(bool(failed_save))
    return code if code > 1 and not isinstance(error, SystemExit) else 0


def _at_exit() -> None:
    if _handlers.left_pid == os.getpid() or not (code := _finish(uncaught_error())):
        return
    # An exit handler cannot change Python's exit code. C's handlers, which come later, can.
    try:
        libc = ctypes.CDLL(None)
        libc["__cxa_atexit"](libc["_exit"], ctypes.c_void_p(code), None)
    except (OSError, TypeError, AttributeError):  # Windows has no such call.
        exit_by_force(code)


def _at_worker_exit() -> None:
    error = sys.exception()
    _handlers.left_pid = os.getpid()
    error = None if isinstance(error, SystemExit) and not error.code else error
    if (code := _finish(error)) and error is None:
        exit_by_force(code)  # As multiprocessing itself is about to, but with the code 0.
