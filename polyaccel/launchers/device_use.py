"""Tells `polyaccel run` whether its script used the device that the operator chose.

The launcher names a folder in the environment, and a process that selects a device leaves a file
in it. So a script that never imports polyaccel runs untouched, and is still noticed.
"""

from __future__ import annotations

import atexit
import os
import shutil
import tempfile
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

VARIABLE = "POLYACCEL_DEVICE_USE"


class DeviceUse:
    """The launcher's side. `variables` go into the script's environment."""

    def __enter__(self) -> DeviceUse:
        self._folder = Path(tempfile.mkdtemp(prefix="polyaccel-run-"))
        self.variables = {VARIABLE: str(self._folder)}
        return self

    def __exit__(self, *_: object) -> None:
        shutil.rmtree(self._folder, ignore_errors=True)

    def was_seen(self) -> bool:
        return any(self._folder.glob("*"))


def explain_unused(device: str) -> str:
    return (
        f"the script ended without using polyaccel's device, so choosing {device} had no effect. "
        "For a script that is written for CUDA, add --redirect."
    )


def record() -> None:
    """The script's side: say that this process has selected the device."""
    if path := _own_file():
        with suppress(OSError):  # The launcher may have ended.
            path.touch()


def confirm_at_exit(peak_memory: Callable[[], int | None]) -> None:
    """Take that back at exit if nothing was ever put on the device. None means: not known."""

    def confirm(path: Path) -> None:
        with suppress(Exception):  # A driver may have shut down already.
            if path == _own_file() and peak_memory() == 0:
                path.unlink()

    if path := _own_file():
        atexit.register(confirm, path)


def _own_file() -> Path | None:
    folder = os.environ.get(VARIABLE)
    return Path(folder, str(os.getpid())) if folder else None
