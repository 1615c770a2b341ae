"""A progress bar, shown only at a terminal and only once the work has proved to be long."""

from __future__ import annotations

import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TypeAlias

Advance: TypeAlias = Callable[[int], None]

DELAY = 1.0


def ignore(nbytes: int) -> None:
    """The `Advance` of work that shows no bar."""


@contextmanager
def progress_bar(label: str, total: int, *, enabled: bool = True) -> Iterator[Advance]:
    """Yield a function that any thread may call with the bytes that it has dealt with."""
    if not (enabled and sys.stderr is not None and sys.stderr.isatty()):
        yield ignore
        return
    from rich.console import Console
    from rich.progress import Progress

    console = Console(stderr=True)
    bar = Progress(console=console, transient=True, redirect_stdout=False, redirect_stderr=False)
    task, due = bar.add_task(label, total=total), time.monotonic() + DELAY

    def advance(nbytes: int) -> None:
        bar.advance(task, nbytes)
        if time.monotonic() >= due:
            bar.start()

    try:
        yield advance
    finally:
        bar.live.stop()
