"""Starts the ranks of `polyaccel run`, tags their output, and leaves none of them behind."""

from __future__ import annotations

import ctypes
import itertools
import os
import re
import secrets
import selectors
import signal
import subprocess
import sys
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack, suppress
from functools import partial
from typing import NamedTuple

from polyaccel.errors import UnsupportedError
from polyaccel.launchers.output import Output, Pipe
from polyaccel.launchers.pmi import PmiServer
from polyaccel.launchers.record import LOOPBACK, allow_open_files, free_port

MAX_RANKS = 256
SETTLE_SECONDS = 1.0  # After a failure, the other ranks may still be printing their own errors.
TERMINATE_SECONDS = 5.0
RESTART_VARIABLE = "POLYACCEL_RESTART_COUNT"
_SET_PARENT_DEATH_SIGNAL = 1  # Linux's PR_SET_PDEATHSIG.

_THREAD_VARIABLES = (
    *("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS"),
    *("TF_NUM_INTRAOP_THREADS", "PJRT_NPROC"),
)
# An outer launcher's variables would contradict ours.
_INHERITED = re.compile(
    r"TORCHELASTIC_.*|OMPI_COMM_WORLD_.*|PMIX?_.*|MPI_LOCAL.*|RANK_(ID|SIZE|TABLE_FILE)"
    r"|TF_CONFIG|MS_ROLE|JAX_(PROCESS_ID|NUM_PROCESSES)|POLYACCEL_JOINED"
)


class Ending(NamedTuple):
    """How a job ended: its exit code, and for a failure the reason and the first rank to fail."""

    code: int = 0
    reason: str = ""
    rank: int | None = None


def supervise(command: Sequence[str], size: int, base: Mapping[str, str], restarts: int) -> Ending:
    """Run `command` on `size` ranks. If one fails, start them all again, up to `restarts` times."""
    if limit := allow_open_files(4 * size):  # Two pipes and a socket pair each.
        raise UnsupportedError(
            f"{size} ranks need more than {limit} open files. Raise the hard limit (ulimit -Hn)."
        )
    with _Signals() as signals:
        for count in itertools.count():
            environments = rank_environments(size, {**base, RESTART_VARIABLE: str(count)})
            ending = _Attempt(signals).run(command, environments)
            if ending.rank is None or signals.asked_to_stop or count == restarts:
                break
            Output(2).say(f"starting the ranks again (restart {count + 1} of {restarts}).")
    return ending


class _Signals:
    """Notes the signals that the ranks are to get."""

    def __init__(self) -> None:
        self.pending: list[int] = []
        self.asked_to_stop = False

    def __enter__(self) -> _Signals:
        # SIGHUP is ignored under nohup, and SIGTSTP by a shell that has no job control.
        optional = [
            n for n in (signal.SIGHUP, signal.SIGTSTP) if signal.getsignal(n) != signal.SIG_IGN
        ]
        numbers = (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1, signal.SIGUSR2, *optional)
        self._earlier = {number: signal.signal(number, self._note) for number in numbers}
        return self

    def __exit__(self, *_: object) -> None:
        for number, handler in self._earlier.items():
            signal.signal(number, handler)

    def _note(self, number: int, _: object) -> None:
        self.pending.append(number)
        self.asked_to_stop |= number not in (signal.SIGUSR2, signal.SIGTSTP)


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


def die_with_parent() -> Callable[[], object] | None:
    """What a child runs so that even a SIGKILL of this process leaves no rank."""
    if sys.platform != "linux":
        return None
    return partial(ctypes.CDLL(None).prctl, _SET_PARENT_DEATH_SIGNAL, int(signal.SIGKILL))


class _Attempt:
    """One run of the ranks, from their start until the last has ended."""

    def __init__(self, signals: _Signals) -> None:
        self._ranks: list[subprocess.Popen[bytes]] = []
        self._running: set[int] = set()
        self._pipes: list[Pipe] = []
        self._selector = selectors.DefaultSelector()
        self._out, self._err = Output(1), Output(2)
        self._signals = signals.pending
        self._files = ExitStack()
        self._interrupted = False
        self._ending = Ending()
        self._escalation: list[tuple[float, int]] = []

    def run(self, command: Sequence[str], environments: Sequence[dict[str, str]]) -> Ending:
        """Run a rank for each environment."""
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
            self._selector.close()
            self._files.close()
        return self._ending

    def _start(self, command: Sequence[str], environments: Sequence[dict[str, str]]) -> None:
        pmi = PmiServer(environments[0]["POLYACCEL_RUN_ID"], len(environments))
        for connection in (*pmi.ours, *pmi.theirs):
            self._files.enter_context(connection)
        for rank, environment in enumerate(environments):
            child = subprocess.Popen(
                command,
                env=environment | pmi.variables(rank),
                stdin=None if rank == 0 else subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=subprocess.PIPE,
                pass_fds=[pmi.theirs[rank].fileno()],
                start_new_session=True,  # So that its own children can be found, and ended.
                preexec_fn=die_with_parent(),
            )
            self._ranks.append(child)
            self._running.add(rank)
            pmi.theirs[rank].close()
            self._selector.register(pmi.ours[rank], selectors.EVENT_READ, partial(pmi.serve, rank))
            for source, output in ((child.stdout, self._out), (child.stderr, self._err)):
                assert source is not None
                self._pipes.append(pipe := Pipe(rank, self._files.enter_context(source), output))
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
            if number == signal.SIGTSTP:
                self._suspend()
                continue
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

    def _suspend(self) -> None:
        """Ctrl-Z. The ranks have sessions of their own, in which SIGTSTP would do nothing."""
        for rank in self._running:
            self._signal_group(rank, signal.SIGSTOP)
        handler, start = signal.signal(signal.SIGTSTP, signal.SIG_DFL), time.monotonic()
        signal.raise_signal(signal.SIGTSTP)  # Returns after `fg` or `bg`.
        signal.signal(signal.SIGTSTP, handler)
        lost = time.monotonic() - start
        self._escalation = [(when + lost, number) for when, number in self._escalation]
        for rank in self._running:
            self._signal_group(rank, signal.SIGCONT)

    def _reap(self) -> None:
        ended = {}
        for rank in sorted(self._running):
            if (code := self._ranks[rank].poll()) is not None:
                self._running.remove(rank)
                self._signal_group(rank, signal.SIGKILL)  # Whatever it left behind.
                ended[rank] = code
        # A rank that gave 1 has likely only followed, even if it ended a little sooner.
        for rank, code in ended.items():
            if code > 1 and self._ending.code == 1 and self._escalation:
                self._ending = Ending(code, f"rank {rank} exited with code {code}", rank)
        for rank, code in sorted(ended.items(), key=lambda item: item[1] == 1):
            if code:
                self._pump(0)
                how = f"exited with code {code}" if code > 0 else f"was killed by {_name(-code)}"
                self._fail(code if code > 0 else 128 - code, f"rank {rank} {how}", rank)

    def _fail(
        self, code: int, reason: str, rank: int | None = None, wait: float = SETTLE_SECONDS
    ) -> None:
        if not self._ending.code:
            self._ending = Ending(code, reason, rank)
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
