"""A file that is somewhere else, fetched on demand into a temporary file."""

from __future__ import annotations

import mmap
import tempfile
import threading
import weakref
from collections.abc import Callable, Iterable

from polyaccel.checkpoint.storage.base import Blob

BLOCK = 1 << 20  # The least that is fetched.
_SEGMENT = 8  # Blocks: the most that one request fetches, and what one lock guards.


class ScratchFile:
    """A temporary file of a fixed size above 0, which several threads may write.

    Attributes:
        contents: Its bytes, mapped.
    """

    def __init__(self, size: int) -> None:
        self._file = tempfile.TemporaryFile()  # noqa: SIM115
        weakref.finalize(self, self._file.close)
        self._file.truncate(size)
        self._writing = threading.Lock()
        self.contents = memoryview(mmap.mmap(self._file.fileno(), size, access=mmap.ACCESS_READ))

    def write(self, start: int, data: bytes) -> None:
        # Not through the mapping, where a full disk would be a SIGBUS.
        with self._writing:
            self._file.seek(start)
            self._file.write(data)
            self._file.flush()

    def close(self) -> None:
        """Views that are still held stay valid."""
        self.contents = memoryview(b"")
        self._file.close()


class FetchedBlob(Blob):
    """Fetches each block once. `fetch(start, stop)` gives a range, and `head` is the first.

    `check` raises if the file has changed since it was opened.
    """

    def __init__(
        self,
        size: int,
        fetch: Callable[[int, int], bytes],
        head: bytes,
        check: Callable[[], None] = lambda: None,
    ) -> None:
        self._check = check
        self.size = size
        self._fetch = fetch
        self._scratch = ScratchFile(size)
        self._segments: dict[int, threading.Lock] = {}
        self._held: set[int] = set()
        self._keep(0, head)

    def view(self, offset: int, length: int) -> memoryview:
        self.prefetch(offset, length)
        return self._scratch.contents[offset : offset + length]

    def prefetch(self, offset: int, length: int) -> None:
        first, end = offset // BLOCK, -(-min(offset + length, self.size) // BLOCK)
        for start in range(first - first % _SEGMENT, end if length else 0, _SEGMENT):
            with self._segments.setdefault(start, threading.Lock()):
                wanted = range(max(first, start), min(end, start + _SEGMENT))
                if missing := [block for block in wanted if block not in self._held]:
                    low, high = missing[0] * BLOCK, min((missing[-1] + 1) * BLOCK, self.size)
                    self._keep(low, self._fetch(low, high))

    def check_unchanged(self) -> None:
        self._check()

    def _keep(self, start: int, data: bytes) -> None:
        self._scratch.write(start, data)
        self._held.update(range(start // BLOCK, -(-(start + len(data)) // BLOCK)))

    def close(self) -> None:
        self._scratch.close()


class WholeBlob(Blob):
    """Bytes that are all at hand."""

    def __init__(self, data: bytes | memoryview) -> None:
        self.size = len(data)
        self._bytes = memoryview(data)

    def view(self, offset: int, length: int) -> memoryview:
        return self._bytes[offset : offset + length]

    def close(self) -> None:
        self._bytes = memoryview(b"")


def spool(pieces: Iterable[bytes]) -> memoryview:
    """The pieces, joined on disk and mapped."""
    with tempfile.TemporaryFile() as file:
        file.writelines(pieces)
        file.flush()
        if not file.tell():
            return memoryview(b"")
        return memoryview(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ))
