"""Starts the ranks of `polyaccel run`, tags their output, and leaves none of them behind."""

from __future__ import annotations

import itertools
import os
import re
import secrets
import signal
import time
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from functools import partial

from polyaccel.base.host import usable_cores
from polyaccel.errors import UnsupportedError
from polyaccel.launchers.network import LOOPBACK, allow_open_files, free_port
from polyaccel.launchers.output import Output
from polyaccel.launchers.pmi import PmiServer
from polyaccel.launchers.processes import RESTART_VARIABLE, SETTLE_SECONDS, Child, Children, Ending

MAX_RANKS = 256
TERMINATE_SECONDS = 5.0
_THREAD_VARIABLES = (
    *("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS"),
    *("TF_NUM_INTRAOP_THREADS", "PJRT_NPROC"),
)
# An outer launcher's variables would contradict ours.
_INHERITED = re.compile(
    r"TORCHELASTIC_.*|OMPI_COMM_WORLD_.*|PMIX?_.*|MPI_LOCAL.*|RANK_(ID|SIZE|TABLE_FILE)"
    r"|TF_CONFIG|MS_ROLE|JAX_(PROCESS_ID|NUM_PROCESSES)|POLYACCEL_JOINED"
)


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
    threads = base.get("OMP_NUM_THREADS") or str(max(usable_cores() // size, 1))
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


class _Attempt:
    """One run of the ranks, from their start until the last has ended."""

    def __init__(self, signals: _Signals) -> None:
        self._children = Children()
        self._ranks: list[Child] = []
        self._running: set[int] = set()
        self._signals = signals.pending
        self._connections = ExitStack()
        self._interrupted = False
        self._ending = Ending()
        self._escalation: list[tuple[float, int]] = []  # After a failure: which signal, and when.

    def run(self, command: Sequence[str], environments: Sequence[dict[str, str]]) -> Ending:
        """Run a rank for each environment."""
        try:
            self._start(command, environments)
            while self._running:
                self._children.pump(0.05)
                self._check_output()
                self._pass_signals_on()
                self._reap()
        finally:
            for rank in self._running:
                self._ranks[rank].signal_group(signal.SIGKILL)
                self._ranks[rank].process.wait()
            self._children.drain(*self._ranks)
            self._children.close()
            self._connections.close()
        self._check_output()
        return self._ending

    def _start(self, command: Sequence[str], environments: Sequence[dict[str, str]]) -> None:
        pmi = PmiServer(environments[0]["POLYACCEL_RUN_ID"], len(environments))
        for connection in (*pmi.ours, *pmi.theirs):
            self._connections.enter_context(connection)
        for rank, environment in enumerate(environments):
            child = self._children.start(
                rank,
                command,
                environment | pmi.variables(rank),
                reads_stdin=rank == 0,
                pass_fds=[pmi.theirs[rank].fileno()],
            )
            self._ranks.append(child)
            self._running.add(rank)
            pmi.theirs[rank].close()
            self._children.serve(pmi.ours[rank], partial(pmi.serve, rank))

    def _check_output(self) -> None:
        if self._children.out.is_broken:
            self._fail(Ending(128 + signal.SIGPIPE, "the output was closed"))

    def _pass_signals_on(self) -> None:
        while self._signals:
            number = self._signals.pop(0)
            if number == signal.SIGTSTP:
                self._suspend()
                continue
            if number != signal.SIGINT:
                for rank in self._running:  # Not to its workers, which it needs for a clean stop.
                    os.kill(self._ranks[rank].process.pid, number)
            elif self._interrupted:
                self._signal_groups(signal.SIGKILL)
            else:
                self._interrupted = True
                self._signal_groups(number)  # As a terminal does.
                reason = "interrupted (Ctrl-C again kills the ranks)"
                self._fail(Ending(128 + number, reason), wait=30)
        while self._escalation and time.monotonic() > self._escalation[0][0]:
            self._signal_groups(self._escalation.pop(0)[1])

    def _suspend(self) -> None:
        """Ctrl-Z. The ranks have sessions of their own, in which SIGTSTP would do nothing."""
        self._signal_groups(signal.SIGSTOP)
        handler, start = signal.signal(signal.SIGTSTP, signal.SIG_DFL), time.monotonic()
        signal.raise_signal(signal.SIGTSTP)  # Returns after `fg` or `bg`.
        signal.signal(signal.SIGTSTP, handler)
        lost = time.monotonic() - start
        self._escalation = [(when + lost, number) for when, number in self._escalation]
        self._signal_groups(signal.SIGCONT)

    def _reap(self) -> None:
        failures = []
        for rank in sorted(self._running):
            if (code := self._ranks[rank].process.poll()) is not None:
                self._running.remove(rank)
                self._ranks[rank].signal_group(signal.SIGKILL)  # Whatever it left behind.
                if code:
                    failures.append(Ending.of_failure(f"rank {rank}", code, rank))
                # A rank that gave 1 has likely only followed, even if it ended a little sooner.
                if code > 1 and self._ending.code == 1 and self._escalation:
                    self._ending = failures[-1]
        if failures:
            self._children.pump(0)  # Its last words come before ours.
            self._fail(min(failures, key=lambda failure: failure.code == 1))

    def _fail(self, ending: Ending, wait: float = SETTLE_SECONDS) -> None:
        """Report the first failure, and end the other ranks after `wait` seconds."""
        if not self._ending.code:
            self._ending = ending
            self._children.err.say(f"{ending.reason}.")
            start = time.monotonic() + wait
            self._escalation = [
                (start, signal.SIGTERM),
                (start + TERMINATE_SECONDS, signal.SIGKILL),
            ]

    def _signal_groups(self, number: int) -> None:
        for rank in self._running:
            self._ranks[rank].signal_group(number)
