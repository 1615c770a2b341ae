"""Runs one rank as plain Python would: with its own streams, and no launcher's variables."""

from __future__ import annotations

import os
import signal
import subprocess
import sys
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import NoReturn

from polyaccel.launchers.processes import RESTART_VARIABLE, die_with_parent


def become(command: Sequence[str], environment: Mapping[str, str]) -> NoReturn:
    """Replace this process with `command`."""
    sys.stdout.flush()
    os.execve(command[0], list(command), environment)


def run(command: Sequence[str], environment: Mapping[str, str], restarts: int) -> int:
    """Run `command`, again after a failure up to `restarts` times. Returns Popen's `returncode`."""
    received: list[int] = []
    child: subprocess.Popen[bytes] | None = None

    def pass_on(number: int, _: object) -> None:
        received.append(number)
        is_from_keyboard = number in (signal.SIGINT, signal.SIGQUIT) and _has_keyboard()
        if child and not is_from_keyboard:  # The terminal signals the child itself.
            child.send_signal(number)

    numbers = (signal.SIGINT, signal.SIGQUIT, signal.SIGTERM, signal.SIGHUP, signal.SIGUSR1)
    earlier = {
        number: signal.signal(number, pass_on)
        for number in (*numbers, signal.SIGUSR2)
        if signal.getsignal(number) != signal.SIG_IGN  # As under nohup. The child inherits that.
    }
    try:
        for count in range(restarts + 1):
            if count:
                message = f"starting the script again (restart {count} of {restarts})."
                print(f"polyaccel: {message}", file=sys.stderr)
            own = {RESTART_VARIABLE: str(count)} if restarts else {}
            child = subprocess.Popen(
                command, env={**environment, **own}, close_fds=False, preexec_fn=die_with_parent()
            )
            code = child.wait()
            if code == 0 or set(received) - {signal.SIGUSR2}:
                break
    finally:
        for number, handler in earlier.items():
            signal.signal(number, handler)
    return code


def exit_code_or_signal(returncode: int) -> int:
    """A child's exit code. If a signal ended the child, it ends this process too."""
    if returncode >= 0:
        return returncode
    import resource

    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))  # Ours would replace the child's core file.
    with suppress(OSError):  # SIGKILL has no handler to reset.
        signal.signal(-returncode, signal.SIG_DFL)
    signal.raise_signal(-returncode)
    return 128 - returncode


def _has_keyboard() -> bool:
    """Whether this process is in the foreground of a terminal."""
    try:
        with open(os.ctermid(), "rb", buffering=0) as terminal:  # noqa: PTH123
            return os.tcgetpgrp(terminal.fileno()) == os.getpgrp()
    except OSError:
        return False
