"""Runs independent tasks side by side, for `launch(..., each=...)`.

Each task is a job of one rank, with a folder as `function.py` expects it. A slot is the variables
that show a process its device. Run as a module, with the tasks' parent folder as the argument.
"""

from __future__ import annotations

import json
import os
import pickle
import selectors
import signal
import subprocess
import sys
import time
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any, NamedTuple

from polyaccel.launchers import function
from polyaccel.launchers.output import Output, Pipe
from polyaccel.launchers.supervisor import (
    RESTART_VARIABLE,
    SETTLE_SECONDS,
    Ending,
    die_with_parent,
    rank_environments,
)

_POOL = "pool.json"
Slot = dict[str, str]


class SharedCall(NamedTuple):
    """Stands in a task's pickle for the function and arguments, which are written only once."""

    path: Path

    def __reduce__(self) -> tuple[Any, ...]:
        return _load_shared, (self.path,)


def _load_shared(path: Path) -> Callable[[object], object]:
    fn, args = pickle.loads(path.read_bytes())
    return lambda item: fn(item, *args)


def prepare(folder: Path, calls: Sequence[bytes], slots: Sequence[Slot]) -> list[str]:
    """Give each call a numbered folder, beside the plan. Returns the command that runs them."""
    for number, call in enumerate(calls):
        (own := folder / str(number)).mkdir()
        (own / function.CALL).write_bytes(call)
        (own / function.PLAN).symlink_to(folder / function.PLAN)
    (folder / _POOL).write_text(json.dumps([len(calls), slots]))
    return [sys.executable, "-P", "-m", "polyaccel.launchers.pool", str(folder)]


class _Running(NamedTuple):
    number: int
    attempt: int
    slot: Slot
    process: subprocess.Popen[bytes]
    pipes: list[Pipe]


class _Pool:
    """Starts a task whenever a slot is free. One that fails takes no other with it."""

    def __init__(self, folder: Path) -> None:
        count, slots = json.loads((folder / _POOL).read_text())
        self._folder = folder
        self._restarts = json.loads((folder / function.PLAN).read_text())["restarts"]
        self._waiting = deque((number, 0) for number in range(count))
        self._free: deque[Slot] = deque(slots[:count])
        self._running: list[_Running] = []
        self._selector = selectors.DefaultSelector()
        self._out, self._err = Output(1), Output(2)
        # The tasks share the cores as that many ranks would.
        self._base = rank_environments(len(self._free), os.environ)[0]

    def run(self) -> None:
        try:
            while self._waiting or self._running:
                while self._waiting and self._free:
                    self._start(*self._waiting.popleft(), self._free.popleft())
                self._pump(0.05)
                for task in [each for each in self._running if each.process.poll() is not None]:
                    self._finish(task)
        finally:
            with ExitStack() as last:  # The kill comes even if the wait is interrupted.
                last.callback(self._signal_all, signal.SIGKILL)
                self._signal_all(signal.SIGINT)
                deadline = time.monotonic() + SETTLE_SECONDS
                while self._running and time.monotonic() < deadline:
                    self._pump(0.05)

    def _start(self, number: int, attempt: int, slot: Slot) -> None:
        base = self._base | slot | {RESTART_VARIABLE: str(attempt)}
        process = subprocess.Popen(
            function.command("rank", self._folder / str(number)),
            env=rank_environments(1, base)[0],
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            start_new_session=True,  # So that its own children can be found, and ended.
            preexec_fn=die_with_parent(),
        )
        assert process.stdout and process.stderr
        pipes = [Pipe(number, process.stdout, self._out), Pipe(number, process.stderr, self._err)]
        for pipe in pipes:
            self._selector.register(pipe.source, selectors.EVENT_READ, pipe)
        self._running.append(_Running(number, attempt, slot, process, pipes))

    def _pump(self, timeout: float) -> list[Pipe]:
        """Pass output on, and return the pipes that had some."""
        ready = [key.data for key, _ in self._selector.select(timeout)]
        for pipe in ready:
            if not pipe.pump():
                self._selector.unregister(pipe.source)
        for task in self._running:
            for pipe in task.pipes:
                pipe.flush(force=False)
        return ready

    def _finish(self, task: _Running) -> None:
        _signal_group(task, signal.SIGKILL)  # What it left behind would hold the device.
        deadline = time.monotonic() + SETTLE_SECONDS
        while set(self._pump(0)) & set(task.pipes) and time.monotonic() < deadline:
            pass
        for pipe in task.pipes:
            pipe.flush(force=True)
            with suppress(KeyError):
                self._selector.unregister(pipe.source)
            pipe.source.close()
        self._running.remove(task)
        self._free.append(task.slot)
        ending = Ending()
        if code := task.process.returncode:
            how = f"exited with code {code}" if code > 0 else f"was killed by signal {-code}"
            ending = Ending(code if code > 0 else 128 - code, f"task {task.number} {how}", 0)
            is_retried = task.attempt < self._restarts
            self._err.say(
                f"{ending.reason}; {'it starts again' if is_retried else 'others go on'}."
            )
            if is_retried:
                self._waiting.append((task.number, task.attempt + 1))
        (self._folder / str(task.number) / function.ENDING).write_text(json.dumps(ending))

    def _signal_all(self, number: int) -> None:
        for task in self._running:
            _signal_group(task, number)


def _signal_group(task: _Running, number: int) -> None:
    with suppress(ProcessLookupError, PermissionError):
        os.killpg(task.process.pid, number)


if __name__ == "__main__":
    if tie := die_with_parent():
        tie()
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with suppress(KeyboardInterrupt):
        _Pool(Path(sys.argv[1])).run()
