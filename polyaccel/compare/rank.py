"""Watches one process of `polyaccel compare`, and leaves its report where the command finds it."""

from __future__ import annotations

import json
import multiprocessing.util
import os
import pickle
import sys
import time
from contextlib import ExitStack
from pathlib import Path
from typing import Any, NamedTuple

from polyaccel.compare.findings import Difference
from polyaccel.compare.part import comparing
from polyaccel.compare.recorder import Recorder
from polyaccel.compare.report import Report, merge
from polyaccel.devices.request import AUTO, choose_device, choose_framework
from polyaccel.devices.selection import set_backend
from polyaccel.errors import PolyaccelError, UnsupportedError, printable
from polyaccel.job.group import get_rank
from polyaccel.redirect import run_script
from polyaccel.registry import table

PROGRESS_SECONDS = 10.0


class Settings(NamedTuple):
    """What the command tells each process.

    Attributes:
        reports: A private folder, for each process's report.
        reproducers: Where to save them.
        steps: The number of optimizer steps after which to stop.
        select: Select the device before the script starts. A redirect does so itself.
    """

    reports: str
    reproducers: str
    steps: int | None
    select: bool


def collect(settings: Settings) -> Report:
    """The reports that the processes left, as one."""
    paths = sorted(Path(settings.reports).glob("*.report"))
    return merge(pickle.loads(path.read_bytes()) for path in paths)


class _Watch(ExitStack):
    """Watches this process until it is closed, and those that multiprocessing starts from it."""

    def __init__(self, settings: Settings) -> None:
        super().__init__()
        self._settings = settings
        self._framework, _ = choose_framework()
        self._framework.load()
        self._next_progress = time.monotonic() + PROGRESS_SECONDS
        self._named: set[str] = set()
        self._recorder = self._new_recorder()
        request = choose_device(self._framework, None)
        on_host = request.kind != AUTO and table.get_row(self._framework, request.kind).is_host
        watching = comparing(self._framework).watch(self, on_host, settings.steps)
        if watching is None:
            raise UnsupportedError(
                f"A {self._framework.name} script cannot be compared as a whole. "
                "Call pa.compare(step, *args) in it."
            )
        if settings.select and request.kind != AUTO:
            set_backend()
        self.callback(self._save)
        self.enter_context(watching)
        # A spawned child is sent this dictionary, and unpickles it before it runs anything.
        vars(multiprocessing.current_process())["_config"][__name__] = self
        multiprocessing.util.register_after_fork(self, _Watch._start_afresh)

    def __reduce__(self) -> tuple[Any, ...]:
        return _watch_child, (self._settings._replace(select=False),)

    def __getattr__(self, name: str) -> Any:
        """As an `Observer`, it stands for this process's recorder."""
        return getattr(self._recorder, name)

    def _new_recorder(self) -> Recorder:
        return Recorder(self._framework, Path(self._settings.reproducers), self._show_progress)

    def _start_afresh(self) -> None:
        self._recorder = self._new_recorder()
        self.close_at_exit()

    def close_at_exit(self) -> None:
        """For a child, before the finalizers that may end it."""
        multiprocessing.util.Finalize(None, self.close, exitpriority=100)

    def _save(self) -> None:
        path = Path(self._settings.reports, str(os.getpid()))
        path.write_bytes(pickle.dumps(self._recorder.report))
        path.replace(path.with_suffix(".report"))

    def _show_progress(self, new: Difference | None) -> None:
        """Also save, since a process may be killed: by its driver, or as another rank fails."""
        if new and new.op not in self._named:
            self._named.add(new.op)
            message = f"{new.op} differs, {new.place}"
        elif time.monotonic() > self._next_progress:
            self._next_progress = time.monotonic() + PROGRESS_SECONDS
            message = f"{self._recorder.report.compared:,} calls so far"
        else:
            return
        self._save()
        if get_rank() == 0:
            print(f"polyaccel compare: {printable(message, keep='')}", file=sys.stderr)


def _watch_child(settings: Settings) -> _Watch:
    watch = _Watch(settings)
    watch.close_at_exit()
    return watch


def main() -> None:
    """Run the script as Python would, and watch it."""
    settings, words = Settings(*json.loads(sys.argv[1])), sys.argv[2:]
    try:
        watch = _Watch(settings)
    except PolyaccelError as error:
        sys.exit(f"polyaccel: {error}")
    with watch:
        run_script(words)
