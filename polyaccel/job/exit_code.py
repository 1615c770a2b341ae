"""The code that this process is exiting with, which Python tells to no exit handler.

A forked copy finishes the exit first, and its code is ours. The copy flushes, deletes and sends
nothing: it has no files, runs no exit handlers and destroys no objects.
"""

from __future__ import annotations

import atexit
import ctypes
import gc
import os
import signal
import sys
import time
import warnings
from contextlib import suppress

_SECONDS = 10.0  # The copy has no threads, and may wait for a lock that one of them held.


def find_exit_code() -> int:
    """Call it as Python's exit begins. It gives 0 if it cannot tell, as without glibc.

    Raises:
        SystemExit: In the copy alone, to skip the rest of the handler that called.
    """
    libc = ctypes.CDLL(None) if sys.platform == "linux" else None
    if libc is None or not hasattr(libc, "on_exit"):
        return 0
    # There may be no memory for a copy, and Python 3.12.0 to 3.12.2 refuse to fork this late.
    with suppress(OSError, RuntimeError):
        with warnings.catch_warnings(action="ignore"):  # They are of a fork that goes on working.
            pid = os.fork()
        if pid == 0:
            _disarm(libc)
            raise SystemExit
        return _wait_for(pid)
    return 0


def _disarm(libc: ctypes.CDLL) -> None:
    """Take every effect out of the rest of this process's exit."""
    import resource

    try:
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        os.closerange(0, os.sysconf("SC_OPEN_MAX"))
        kept = dict(sys.modules), dict(vars(sys))
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(kept))
        gc.freeze()  # Garbage stays too, which also saves most of the exit's time.
        sys.stdout = sys.stderr = None
        atexit._clear()
        libc.on_exit(libc["_exit"], None)  # It is given the code, ahead of C's other handlers.
        sys.modules.clear()
    except BaseException:
        os._exit(0)


def _wait_for(pid: int) -> int:
    deadline = time.monotonic() + _SECONDS
    while not (ended := os.waitpid(pid, os.WNOHANG))[0]:
        if time.monotonic() > deadline:
            os.kill(pid, signal.SIGKILL)
        time.sleep(0.005)
    return max(os.waitstatus_to_exitcode(ended[1]), 0)
