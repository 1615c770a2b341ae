"""Maps a file into memory, but only for as long as nobody can shorten it.

A mapping saves a copy in each pass that a load makes. But touching a page that another process has
truncated away is SIGBUS, which Python cannot catch. A Linux lease prevents it: whoever opens the
file for writing waits until the lease is given back, here after a tensor, or 16 MB of them.
"""

from __future__ import annotations

import ctypes
import mmap
import signal
import sys
import threading
from contextlib import suppress

from polyaccel.plugin.tensors import Array

if sys.platform == "linux":
    import fcntl

    _LIBC = ctypes.CDLL(None)

# ext4, XFS, Btrfs, tmpfs and overlayfs. Elsewhere another host may write, whatever the lease.
_LOCAL_FILE_SYSTEMS = {0xEF53, 0x58465342, 0x9123683E, 0x01021994, 0x794C7630}
_HUGE_PAGE = 2 << 20


def _is_local(descriptor: int) -> bool:
    statfs = (ctypes.c_ulong * 32)()  # Its first field is the file system's type.
    return _LIBC.fstatfs(descriptor, statfs) == 0 and statfs[0] in _LOCAL_FILE_SYSTEMS


def ask_for_huge_pages(memory: Array) -> None:
    """For memory that is not written yet. Its page faults would cost more than the copy into it."""
    if sys.platform == "linux" and memory.nbytes >= _HUGE_PAGE:
        before = memory.ctypes.data % mmap.PAGESIZE
        start, length = memory.ctypes.data - before, memory.nbytes + before
        _LIBC.madvise(ctypes.c_void_p(start), ctypes.c_size_t(length), mmap.MADV_HUGEPAGE)


def map_file(descriptor: int) -> LeasedMapping | None:
    """The mapping of an open file; None if it cannot be mapped, or leased."""
    if sys.platform == "linux" and _is_local(descriptor):
        with suppress(OSError, ValueError):
            mapping = LeasedMapping(descriptor)
            if mapping.acquire():
                mapping.release()
                return mapping
    return None


class LeasedMapping:
    """Several threads may use it at once.

    Attributes:
        bytes: The file. Touch it only between `acquire` and `release`.
    """

    def __init__(self, descriptor: int) -> None:
        self._descriptor = descriptor
        self._lock = threading.Lock()
        self._users = 0
        mapping = mmap.mmap(descriptor, 0, access=mmap.ACCESS_READ)
        self._mapping, self.bytes = mapping, memoryview(mapping)
        with suppress(OSError):
            mapping.madvise(mmap.MADV_HUGEPAGE)  # Read from the disk in huge pages.

    def acquire(self) -> bool:
        """Keep writers out until `release`. False if the file must be read instead."""
        with self._lock:
            try:
                if not self._users:
                    # A waiting writer is announced by a signal, and the default one would kill.
                    fcntl.fcntl(self._descriptor, fcntl.F_SETSIG, signal.SIGURG)
                    fcntl.fcntl(self._descriptor, fcntl.F_SETLEASE, fcntl.F_RDLCK)
                elif fcntl.fcntl(self._descriptor, fcntl.F_GETLEASE) != fcntl.F_RDLCK:
                    return False  # A writer waits for the other threads to finish.
            except OSError:  # The file is open for writing, or is another user's.
                return False
            self._users += 1
        return True

    def drop_pages(self, offset: int, length: int) -> None:
        """Unmap a range until it is next touched."""
        before = offset % _HUGE_PAGE
        with suppress(OSError):
            self._mapping.madvise(mmap.MADV_DONTNEED, offset - before, length + before)

    def release(self) -> None:
        with self._lock, suppress(OSError):
            self._users -= 1
            if not self._users:
                fcntl.fcntl(self._descriptor, fcntl.F_SETLEASE, fcntl.F_UNLCK)
