"""What the redirect did, and the closing summary of it."""

from __future__ import annotations

import json
import os
import sys
from contextlib import suppress
from pathlib import Path

from polyaccel.errors import PolyaccelError, abridged, printable

DEVICE = "device"
"""The heading under which the device is noted, once something has been placed on it."""
HOST = "host"
"""Noted where the device is the host, which a program uses without placing anything."""
NATIVE = "native"
"""Noted where the device is CUDA itself, so that there is nothing to report."""
_MOST_SHOWN = 6


class Journal:
    """A file to which the program and its children add each distinct note as it happens.

    A child may end without running exit handlers, and the parent of `mp.spawn` may never touch
    the device itself. So the process that made the file prints one summary for them all.
    """

    def __init__(self, path: str) -> None:
        self.path = path
        self._noted: set[tuple[str, str]] = set()
        self._process = os.getpid()

    @classmethod
    def create(cls) -> Journal:
        import tempfile

        descriptor, path = tempfile.mkstemp(prefix="polyaccel-redirect-")
        os.close(descriptor)
        return cls(path)

    def note(self, heading: str, text: str) -> None:
        if (heading, text) in self._noted:
            return
        self._noted.add((heading, text))
        # A child may outlive the process that prints the summary.
        with suppress(FileNotFoundError):
            descriptor = os.open(self.path, os.O_WRONLY | os.O_APPEND)
            os.write(descriptor, f"{json.dumps([heading, text])}\n".encode())
            os.close(descriptor)

    def close(self) -> None:
        """Print the summary on rank 0, and remove the file."""
        if os.getpid() != self._process:  # A fork has its parent's exit handlers.
            return
        path = Path(self.path)
        if not path.exists():  # Temporary files were cleared during a long run.
            return
        lines = path.read_text().splitlines()
        notes: dict[str, list[str]] = {}
        for heading, text in dict.fromkeys(tuple(json.loads(line)) for line in lines):
            notes.setdefault(heading, []).append(text)
        path.unlink()
        if NATIVE not in notes and _is_rank_zero() and (summary := _summary(notes)):
            print(printable(summary), file=sys.stderr)


# A program may set RANK and WORLD_SIZE for its children, or only one of them.
_STARTING_VARIABLES = dict(os.environ)


def _is_rank_zero() -> bool:
    from polyaccel.launchers.detect import detect

    try:
        return detect(_STARTING_VARIABLES).rank == 0
    except PolyaccelError:  # Those variables are the program's own business.
        return True


def _summary(notes: dict[str, list[str]]) -> str:
    is_host = notes.pop(HOST, None)
    if devices := notes.pop(DEVICE, None):
        lines = [f'polyaccel: "cuda" was {", ".join(devices)}.']
    elif hasattr(sys, "last_value"):  # The program's own error is the news.
        return ""
    elif is_host:
        lines = ['polyaccel: the program ran on the host, and put nothing on "cuda".']
    else:
        named = os.environ.get("POLYACCEL_DEVICE", "").strip() or "the device"
        lines = [
            f'polyaccel: this run never used {named}: it put nothing on "cuda". The program may '
            "need an option of its own for that, such as --cuda."
        ]
    for heading, texts in notes.items():
        lines.append(f"  {heading}: {abridged(texts, _MOST_SHOWN)}")
    if layout := os.environ.get("POLYACCEL_PARALLEL", "").strip():
        lines.append(
            f"  POLYACCEL_PARALLEL={layout} reached only models given to polyaccel.parallelize."
        )
    return "\n".join(lines)
