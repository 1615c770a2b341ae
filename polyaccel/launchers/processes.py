"""Starting the processes of a job, passing their output on, and ending them."""

from __future__ import annotations

import ctypes
import os
import selectors
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import partial
from typing import NamedTuple

from polyaccel.launchers.output import Output, Pipe

RESTART_VARIABLE = "POLYACCEL_RESTART_COUNT"
SETTLE_SECONDS = 1.0  # After a failure, the other ranks may still be printing their own errors.
_SET_PARENT_DEATH_SIGNAL = 1  # Linux's PR_SET_PDEATHSIG.


class Ending(NamedTuple):
    """How a job ended: its exit code, and for a failure the reason and the first rank to fail."""

    code: int = 0
    reason: str = ""
    rank: int | None = None

    @classmethod
    def of_failure(cls, who: str, returncode: int, rank: int) -> Ending:
        """From Popen's `returncode`, which is -n if signal n killed the process."""
        if returncode > 0:
            return cls(returncode, f"{who} exited with code {returncode}", rank)
        name = {each.value: each.name for each in signal.Signals}.get(-returncode)
        return cls(128 - returncode, f"{who} was killed by {name or f'signal {-returncode}'}", rank)


def die_with_parent() -> Callable[[], object] | None:
    """What a child runs so that even a SIGKILL of this process leaves no rank."""
    if sys.platform != "linux":
        return None
    return partial(ctypes.CDLL(None).prctl, _SET_PARENT_DEATH_SIGNAL, int(signal.SIGKILL))


class Child(NamedTuple):
    """A process that leads a process group of its own, and its stdout and stderr."""

    process: subprocess.Popen[bytes]
    pipes: list[Pipe]

    def signal_group(self, number: int) -> None:
        """Signal the process, and all that it has started."""
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(self.process.pid, number)


class Children:
    """Starts processes, and passes their output on to `out` and `err` whenever `pump` is called."""

    def __init__(self) -> None:
        self.out, self.err = Output(1), Output(2)
        self._pipes: list[Pipe] = []
        self._selector = selectors.DefaultSelector()

    def start(
        self,
        tag: int,
        command: Sequence[str],
        environment: Mapping[str, str],
        *,
        reads_stdin: bool = False,
        pass_fds: Sequence[int] = (),
    ) -> Child:
        """Start a process, each of whose lines will start with `tag`."""
        process = subprocess.Popen(
            command,
            env=environment,
            stdin=None if reads_stdin else subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            pass_fds=pass_fds,
            start_new_session=True,  # So that its own children can be found, and ended.
            preexec_fn=die_with_parent(),
        )
        assert process.stdout and process.stderr
        pipes = [Pipe(tag, process.stdout, self.out), Pipe(tag, process.stderr, self.err)]
        for pipe in pipes:
            self._selector.register(pipe.source, selectors.EVENT_READ, pipe.pump)
        self._pipes += pipes
        return Child(process, pipes)

    def serve(self, connection: socket.socket, answer: Callable[[], bool]) -> None:
        """Have `pump` call `answer` whenever the connection has data, until that returns False."""
        self._selector.register(connection, selectors.EVENT_READ, answer)

    def pump(self, timeout: float) -> set[object]:
        """Pass on what has arrived, waiting up to `timeout`. Returns the files that had some."""
        ready = [key for key, _ in self._selector.select(timeout)]
        for key in ready:
            if not key.data():
                self._selector.unregister(key.fileobj)
        for pipe in self._pipes:
            pipe.flush(force=False)
        return {key.fileobj for key in ready}

    def drain(self, *ended: Child) -> None:
        """Pass on the rest of these children's output, and close their pipes."""
        pipes = [pipe for child in ended for pipe in child.pipes]
        sources = {pipe.source for pipe in pipes}
        # A daemon that a child left behind may write to its pipe for ever.
        deadline = time.monotonic() + SETTLE_SECONDS
        while self.pump(0) & sources and time.monotonic() < deadline:
            pass
        for pipe in pipes:
            pipe.flush(force=True)
            with suppress(KeyError):  # It has reached its end.
                self._selector.unregister(pipe.source)
            pipe.source.close()
            self._pipes.remove(pipe)

    def close(self) -> None:
        self._selector.close()
