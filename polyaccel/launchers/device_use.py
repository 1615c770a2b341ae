"""Tells `polyaccel run` whether its script used the device that the operator chose.

The launcher names a folder in the environment, and a process that selects a device leaves a file
in it. So a script that never imports polyaccel runs untouched, and is still noticed.
"""

from __future__ import annotations

import os
import shutil
import tempfile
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
    """The script's side: say that this process uses the device."""
    if folder := os.environ.get(VARIABLE):
        with suppress(OSError):  # The launcher may have ended.
            Path(folder, "used").touch()
