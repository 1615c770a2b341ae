"""The ranks' output under `polyaccel run`: whole lines, each tagged with its rank."""

from __future__ import annotations

import os
import re
import select
import time
from typing import IO

_HELD_SECONDS = 1.0  # An unfinished line, such as a prompt, is shown after this long.
_HELD_BYTES = 2**20


class Output:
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


class Pipe:
    """A rank's stream, passed on in whole lines so that two ranks' lines do not mix."""

    def __init__(self, rank: int, source: IO[bytes], output: Output) -> None:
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
