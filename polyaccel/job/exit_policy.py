"""What happens when the process exits. Every exit hook of polyaccel's is installed here.

In order: a background save is waited for, and its failure makes the exit code 1. A rank whose
script failed tells the others, which ends them. A rank that is done leaves the group, and may have
to wait for the others. If the job has failed, the process ends with the job's exit code. A
forked child of a rank skips the engines' handlers. As a guest, polyaccel has only the save's hook.
"""

from __future__ import annotations

import atexit
import functools
import logging
import opcode
import os
import sys
import threading
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from types import FrameType, TracebackType
from typing import Any, NoReturn

# The children that these fork never reach the exit handlers, so they are spared the tracing.
_OWN_EXITS = ("multiprocessing", "multiprocess", "billiard", "subprocess")


@dataclass
class _Hooks:
    wait_for_save: Callable[[], BaseException | None] | None = None
    report_failure: Callable[[BaseException, int], None] | None = None
    leave_group: Callable[[], int] | None = None
    finalizer_pid: int | None = None
    child_exit_code: Callable[[], int] | None = None  # Set in a forked child.


_hooks = _Hooks()


def watch_saves(wait: Callable[[], BaseException | None]) -> None:
    """At exit, call `wait`, which waits for a background save and returns its error, if any."""
    if _hooks.wait_for_save is None:
        # Thread pools stop taking work before threads are joined, and a save needs them.
        with suppress(AttributeError, RuntimeError):
            threading._register_atexit(wait)  # type: ignore[attr-defined]
    _hooks.wait_for_save = wait
    run_first()


def watch_group(report: Callable[[BaseException, int], None], leave: Callable[[], int]) -> None:
    """Call `report` if the script fails, and `leave` at exit, which returns the job's exit code."""
    if _hooks.report_failure is None:
        _watch_exceptions()
        _watch_sys_exit()
        if hasattr(os, "register_at_fork"):
            os.register_at_fork(after_in_child=_watch_forked_child)
    _hooks.report_failure, _hooks.leave_group = report, leave
    run_first()


def run_first() -> None:
    """Exit handlers run last in, first out, and an engine's own would wait for the other ranks."""
    import multiprocessing.util

    atexit.unregister(_at_exit)
    atexit.register(_at_exit)
    if multiprocessing.parent_process() and _hooks.finalizer_pid != os.getpid():
        # A process that multiprocessing started gets no excepthook and, if forked, no atexit.
        _hooks.finalizer_pid = os.getpid()
        multiprocessing.util.Finalize(None, _at_child_exit, exitpriority=0)


def exit_now(code: int) -> NoReturn:
    """Exit without the engines' own exit handlers, which would wait for the other ranks."""
    logging.shutdown()
    for stream in (sys.stdout, sys.stderr):
        with suppress(Exception):
            stream.flush()
    os._exit(code)


def _at_exit() -> None:
    if _hooks.wait_for_save and (error := _hooks.wait_for_save()):
        logging.getLogger("polyaccel").error("A background save failed.", exc_info=error)
        exit_now(1)  # An exception here would leave the exit code at 0.
    if _hooks.leave_group:
        _report(_uncaught())  # The script may have replaced the excepthook.
        if code := _hooks.leave_group():
            exit_now(code)
    if _hooks.child_exit_code:
        # The engines would hang on threads that were not forked, or leave in the parent's name.
        exit_now(_hooks.child_exit_code())


def _watch_forked_child() -> None:
    """Follow the outermost frame of a child, to learn the code that it is to exit with."""
    frame = sys._getframe()
    forker = frame.f_back.f_globals.get("__name__", "") if frame.f_back else "subprocess"
    if forker.partition(".")[0] in _OWN_EXITS:
        _hooks.child_exit_code = None
        return
    while frame.f_back:
        frame = frame.f_back
    codes = [0]

    def trace(_: FrameType, event: str, details: Any) -> Any:
        if event == "exception":
            codes[0] = _code_of(details[1])
        return trace

    def exit_code() -> int:
        has_returned = opcode.opname[frame.f_code.co_code[frame.f_lasti]].startswith("RETURN")
        return 0 if has_returned else codes[0]

    frame.f_trace, frame.f_trace_lines = trace, False
    if sys.gettrace() is None:
        sys.settrace(lambda *_: None)  # No frame is traced without a global function.
    _hooks.child_exit_code = exit_code


def _at_child_exit() -> None:
    if not _report(sys.exception()):
        _at_exit()


def _report(error: BaseException | None) -> bool:
    """End the job if the script has ended with `error`. False means that it is no failure."""
    code = 0 if error is None else _code_of(error)
    if error is not None and code and _hooks.report_failure:
        _hooks.report_failure(error, code)
    return bool(code)


def _watch_exceptions() -> None:
    show = sys.excepthook

    def excepthook(
        kind: type[BaseException], error: BaseException, trace: TracebackType | None
    ) -> None:
        try:
            show(kind, error, trace)
        finally:
            if not _is_interactive():
                _report(error)

    sys.excepthook = excepthook


def _uncaught() -> BaseException | None:
    """In an exit handler: the exception that ended the script, whichever hook showed it."""
    error: BaseException | None = getattr(sys, "last_value", None)
    trace = error and error.__traceback__
    # pytest and debuggers also set `last_value`, to errors that never reached the outermost frame.
    return error if trace and trace.tb_frame.f_back is None and not _is_interactive() else None


def _code_of(error: BaseException) -> int:
    """The exit code of a script that ends with `error`."""
    if not isinstance(error, SystemExit):
        return 1
    return error.code % 256 if isinstance(error.code, int) else int(error.code is not None)


def _is_interactive() -> bool:
    return hasattr(sys, "ps1") or bool(sys.flags.interactive)


def _watch_sys_exit() -> None:
    """No hook sees a SystemExit, but the interpreter reads the `code` of the one that ends it.

    That read is the only one with no Python frame beneath it, so a caught exit is never mistaken
    for the end. A plain `raise SystemExit` is not seen, and counts as finishing.
    """

    class Exit(SystemExit):
        def __getattribute__(self, name: str) -> Any:
            is_last = name == "code" and sys._getframe().f_back is None
            if is_last and threading.current_thread() is threading.main_thread():
                _report(self)
            return super().__getattribute__(name)

    @functools.wraps(sys.exit)
    def watched_exit(status: str | int | None = None, /) -> NoReturn:
        # A thread ends quietly only on SystemExit itself.
        is_main = threading.current_thread() is threading.main_thread()
        raise (Exit if is_main else SystemExit)(status)

    sys.exit = watched_exit
