"""Runs independent tasks side by side, for `launch(..., each=...)`.

Each task is a job of one rank, with a folder as `function.py` expects it. A slot is the variables
that show a process its device. Run as a module, with the tasks' parent folder as the argument.
"""

from __future__ import annotations

import json
import os
import pickle
import signal
import sys
import time
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any, NamedTuple

from polyaccel.launchers import function
from polyaccel.launchers.processes import (
    RESTART_VARIABLE,
    SETTLE_SECONDS,
    Child,
    Children,
    Ending,
    die_with_parent,
)
from polyaccel.launchers.supervisor import rank_environments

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


class _Task(NamedTuple):
    number: int
    attempt: int
    slot: Slot
    child: Child


class _Pool:
    """Starts a task whenever a slot is free. One that fails takes no other with it."""

    def __init__(self, folder: Path) -> None:
        count, slots = json.loads((folder / _POOL).read_text())
        self._folder = folder
        self._restarts = json.loads((folder / function.PLAN).read_text())["restarts"]
        self._waiting = deque((number, 0) for number in range(count))
        self._free: deque[Slot] = deque(slots[:count])
        self._running: list[_Task] = []
        self._children = Children()
        # The tasks share the cores as that many ranks would.
        self._base = rank_environments(len(self._free), os.environ)[0]

    def run(self) -> None:
        try:
            while self._waiting or self._running:
                while self._waiting and self._free:
                    self._start(*self._waiting.popleft(), self._free.popleft())
                self._children.pump(0.05)
                for task in list(self._running):
                    if task.child.process.poll() is not None:
                        self._finish(task)
        finally:
            with ExitStack() as last:  # The kill comes even if the wait is interrupted.
                last.callback(self._signal_all, signal.SIGKILL)
                self._signal_all(signal.SIGINT)
                deadline = time.monotonic() + SETTLE_SECONDS
                while self._running and time.monotonic() < deadline:
                    self._children.pump(0.05)

    def _start(self, number: int, attempt: int, slot: Slot) -> None:
        base = self._base | slot | {RESTART_VARIABLE: str(attempt)}
        command = function.command("rank", self._folder / str(number))
        child = self._children.start(number, command, rank_environments(1, base)[0])
        self._running.append(_Task(number, attempt, slot, child))

    def _finish(self, task: _Task) -> None:
        task.child.signal_group(signal.SIGKILL)  # What it left behind would hold the device.
        self._children.drain(task.child)
        self._running.remove(task)
        self._free.append(task.slot)
        ending = Ending()
        if code := task.child.process.returncode:
            ending = Ending.of_failure(f"task {task.number}", code, rank=0)
            is_retried = task.attempt < self._restarts
            self._children.err.say(
                f"{ending.reason}; {'it starts again' if is_retried else 'others go on'}."
            )
            if is_retried:
                self._waiting.append((task.number, task.attempt + 1))
        (self._folder / str(task.number) / function.ENDING).write_text(json.dumps(ending))

    def _signal_all(self, number: int) -> None:
        for task in self._running:
            task.child.signal_group(number)


if __name__ == "__main__":
    if tie := die_with_parent():
        tie()
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with suppress(KeyboardInterrupt):
        _Pool(Path(sys.argv[1])).run()
