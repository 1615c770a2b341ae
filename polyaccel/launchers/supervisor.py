"""Starts the ranks of `polyaccel run`, tags their output, and leaves none of them behind."""

from __future__ import annotations

import ctypes
import os
import re
import secrets
import select
import selectors
import signal
import subprocess
import sys
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import partial
from typing import IO

from polyaccel.launchers.pmi import PmiServer
from polyaccel.launchers.record import LOOPBACK, free_port

SETTLE_SECONDS = 1.0  # After a failure, the other ranks may still be printing their own errors.
TERMINATE_SECONDS = 5.0
_HELD_SECONDS = 1.0  # An unfinished line, such as a prompt, is shown after this long.
_HELD_BYTES = 2**20
_SET_PARENT_DEATH_SIGNAL = 1  # Linux's PR_SET_PDEATHSIG.

_THREAD_VARIABLES = (
    *("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS"),
    *("TF_NUM_INTRAOP_THREADS", "PJRT_NPROC"),
)
# An outer launcher's variables would contradict ours.
_INHERITED = re.compile(
    r"TORCHELASTIC_.*|OMPI_COMM_WORLD_.*|PMIX?_.*|MPI_LOCAL.*|RANK_(ID|SIZE|TABLE_FILE)"
    r"|TF_CONFIG|MS_ROLE|POLYACCEL_JOINED"
)


def rank_environments(size: int, base: Mapping[str, str]) -> list[dict[str, str]]:
    """Each rank's environment: torchrun's variables, and a fair share of the cores."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    threads = base.get("OMP_NUM_THREADS") or str(max((cores or 1) // size, 1))
    common = {
        "PYTHONUNBUFFERED": "1",
        **dict.fromkeys(_THREAD_VARIABLES, threads),
        **{name: value for name, value in base.items() if not _INHERITED.fullmatch(name)},
        "POLYACCEL_RUN_ID": secrets.token_hex(8),
        "MASTER_ADDR": LOOPBACK,
        "MASTER_PORT": str(free_port()),
        "WORLD_SIZE": str(size),
        "LOCAL_WORLD_SIZE": str(size),
    }
    own = ["RANK", "LOCAL_RANK"]
    # Inherited as they are, these would put every rank on one device.
    own += [name for name in ("DEVICE_ID", "ASCEND_DEVICE_ID") if name in base and size > 1]
    return [common | dict.fromkeys(own, str(rank)) for rank in range(size)]


class _Output:
    """One of our own streams, shared by the ranks, with a tag at the start of each line."""

    def __init__(self, descriptor: int) -> None:
        self._descriptor = descriptor
        self._open_line: int | None = None  # The rank whose line is unfinished.
        self.is_broken = False

    def write(self, rank: int, data: bytes) -> None:
        tag = b"[%d] " % rank
        # A progress bar returns to the start of its line with \r.
        text = re.sub(rb"(\n|\r(?!\n))(?=[^\r])", lambda found: found[0] + tag, data)
        if self._open_line != rank:
            ending = b"" if self._open_line is None else b"\n"
            text = ending + (b"" if data.startswith(b"\r") else tag) + text
        self._open_line = None if data.endswith(b"\n") else rank
        self._put(text)

    def say(self, message: str) -> None:
        self._put(b"\n" * (self._open_line is not None) + f"polyaccel: {message}\n".encode())
        self._open_line = None

    def _put(self, text: bytes) -> None:
        while text:
            try:
                text = text[os.write(self._descriptor, text) :]
            except BlockingIOError:  # Another program that shares it has made it non-blocking.
                select.select([], [self._descriptor], [])
            except OSError:  # The reader has left. The ranks must not block on a full pipe.
                self.is_broken = True
                return


class _Pipe:
    """A rank's stream, passed on in whole lines so that two ranks' lines do not mix."""

    def __init__(self, rank: int, source: IO[bytes], output: _Output) -> None:
        self.source = source
        self._rank, self._output = rank, output
        self._held, self._since = b"", 0.0

    def pump(self) -> bool:
        data = os.read(self.source.fileno(), 65536)
        lines, newline, rest = (self._held + data).rpartition(b"\n")
        if newline or not self._held:
            self._since = time.monotonic()
        if newline:
            self._output.write(self._rank, lines + newline)
        self._held = rest
        self.flush(force=not data or rest.startswith(b"\r") or len(rest) > _HELD_BYTES)
        return bool(data)

    def flush(self, force: bool) -> None:
        if self._held and (force or time.monotonic() > self._since + _HELD_SECONDS):
            self._output.write(self._rank, self._held)
            self._held = b""


def _die_with_parent() -> Callable[[], object] | None:
    """What a child runs so that even a SIGKILL of this process leaves no rank."""
    if sys.platform != "linux":
        return None
    return partial(ctypes.CDLL(None).prctl, _SET_PARENT_DEATH_SIGNAL, int(signal.SIGKILL))


class Supervisor:
    """One job of local ranks."""

    def __init__(self) -> None:
        self._ranks: list[subprocess.Popen[bytes]] = []
        self._running: set[int] = set()
        self._pipes: list[_Pipe] = []
        self._selector = selectors.DefaultSelector()
        self._out, self._err = _Output(1), _Output(2)
        self._signals: list[int] = []
        self._interrupted = False
        self._code = 0
        self._escalation: list[tuple[float, int]] = []

    def run(self, command: Sequence[str], environments: Sequence[dict[str, str]]) -> int:
        """Run a rank for each environment. The result is the first failure's exit code, or 0."""
        passed_on = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2)
        earlier = {
            number: signal.signal(number, lambda number, _: self._signals.append(number))
            for number in passed_on
            if number != signal.SIGHUP or signal.getsignal(number) != signal.SIG_IGN  # nohup
        }
        try:
            self._start(command, environments)
            while self._running:
                self._pump(0.05)
                self._pass_signals_on()
                self._reap()
        finally:
            for rank in self._running:
                self._signal_group(rank, signal.SIGKILL)
                self._ranks[rank].wait()
            # A daemon that a rank left behind may hold a pipe open for ever.
            deadline = time.monotonic() + SETTLE_SECONDS
            while self._pump(0) and time.monotonic() < deadline:
                pass
            for pipe in self._pipes:
                pipe.flush(force=True)
            for number, handler in earlier.items():
                signal.signal(number, handler)
        return self._code

    def _start(self, command: Sequence[str], environments: Sequence[dict[str, str]]) -> None:
        pmi = PmiServer(environments[0]["POLYACCEL_RUN_ID"], len(environments))
        for rank, environment in enumerate(environments):
            child = subprocess.Popen(
                command,
                env=environment | pmi.variables(rank),
                stdin=None if rank == 0 else subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=subprocess.PIPE,
                pass_fds=[pmi.theirs[rank].fileno()],
                start_new_session=True,  # So that its own children can be found, and ended.
                preexec_fn=_die_with_parent(),
            )
            self._ranks.append(child)
            self._running.add(rank)
            pmi.theirs[rank].close()
            self._selector.register(pmi.ours[rank], selectors.EVENT_READ, partial(pmi.serve, rank))
            for source, output in ((child.stdout, self._out), (child.stderr, self._err)):
                assert source is not None
                self._pipes.append(pipe := _Pipe(rank, source, output))
                self._selector.register(source, selectors.EVENT_READ, pipe.pump)

    def _pump(self, timeout: float) -> bool:
        ready = self._selector.select(timeout)
        for key, _ in ready:
            if not key.data():
                self._selector.unregister(key.fileobj)
        for pipe in self._pipes:
            pipe.flush(force=False)
        if self._out.is_broken:
            self._fail(128 + signal.SIGPIPE, "the output was closed")
        return bool(ready)

    def _pass_signals_on(self) -> None:
        while self._signals:
            number = self._signals.pop(0)
            for rank in self._running:
                if number == signal.SIGINT:  # As a terminal does, to the whole group.
                    self._signal_group(rank, signal.SIGKILL if self._interrupted else number)
                else:  # Not to its data-loading workers, which it needs for a clean stop.
                    os.kill(self._ranks[rank].pid, number)
            if number == signal.SIGINT and not self._interrupted:
                self._interrupted = True
                self._fail(128 + number, "interrupted (Ctrl-C again kills the ranks)", wait=30)
        while self._escalation and time.monotonic() > self._escalation[0][0]:
            _, number = self._escalation.pop(0)
            for rank in self._running:
                self._signal_group(rank, number)

    def _reap(self) -> None:
        ended = {}
        for rank in sorted(self._running):
            if (code := self._ranks[rank].poll()) is not None:
                self._running.remove(rank)
                self._signal_group(rank, signal.SIGKILL)  # Whatever it left behind.
                ended[rank] = code
        # Of ranks that ended at once, those that gave 1 are the likelier to have only followed.
        for rank, code in sorted(ended.items(), key=lambda item: item[1] == 1):
            if code:
                self._pump(0)
                how = f"exited with code {code}" if code > 0 else f"was killed by {_name(-code)}"
                self._fail(code if code > 0 else 128 - code, f"rank {rank} {how}")

    def _fail(self, code: int, reason: str, wait: float = SETTLE_SECONDS) -> None:
        if not self._code:
            self._code = code
            self._err.say(f"{reason}.")
            start = time.monotonic() + wait
            self._escalation = [
                (start, signal.SIGTERM),
                (start + TERMINATE_SECONDS, signal.SIGKILL),
            ]

    def _signal_group(self, rank: int, number: int) -> None:
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(self._ranks[rank].pid, number)


def _name(number: int) -> str:
    try:
        return signal.Signals(number).name
    except ValueError:
        return f"signal {number}"
