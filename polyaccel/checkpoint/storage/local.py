"""Storage on a mounted file system."""

from __future__ import annotations

import ctypes
import errno
import mmap
import os
import stat
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path

from polyaccel.checkpoint.storage.base import Blob, Storage, Write

_WRITEBACK = 8 << 20
_SYNC_FILE_RANGE_WRITE = 2
_UNSUPPORTED = {errno.EINVAL, errno.ENOSYS, errno.EOPNOTSUPP, errno.EBADF, errno.ENOLCK}

_locks: set[int] = set()


def _drop_inherited_locks() -> None:
    # A data-loading worker forked during a save would hold the lock after its parent was killed.
    while _locks:
        os.close(_locks.pop())


if sys.platform != "win32":
    import fcntl

    os.register_at_fork(after_in_child=_drop_inherited_locks)


@cache
def _sync_file_range() -> Callable[[int, int, int, int], int] | None:
    call = getattr(ctypes.CDLL(None), "sync_file_range", None) if sys.platform == "linux" else None
    if call is not None:
        call.argtypes = (ctypes.c_int, ctypes.c_int64, ctypes.c_int64, ctypes.c_uint)
    return call


class _Output:
    """Writes a file, and has the disk start on it at once, so that little is left for fsync."""

    def __init__(self, descriptor: int) -> None:
        self._descriptor = descriptor
        self._written = self._started = 0

    def write(self, data: bytes | memoryview) -> None:
        rest = memoryview(data)
        while rest:
            rest = rest[os.write(self._descriptor, rest) :]
        self._written += len(data)
        waiting = self._written - self._started
        if waiting >= _WRITEBACK and (start := _sync_file_range()):
            # Only a hint: fsync reports any failure.
            start(self._descriptor, self._started, waiting, _SYNC_FILE_RANGE_WRITE)
            self._started = self._written


def _map(descriptor: int) -> mmap.mmap:
    mapping = mmap.mmap(descriptor, 0, access=mmap.ACCESS_READ)
    with suppress(AttributeError, OSError):  # A hint, for Linux: read from the disk in huge pages.
        mapping.madvise(mmap.MADV_HUGEPAGE)
    return mapping


class MappedFile(Blob):
    """A file read through the page cache, so that reading it allocates nothing."""

    def __init__(self, path: Path) -> None:
        if not stat.S_ISREG(path.stat().st_mode):  # Opening a pipe would wait for ever.
            raise FileNotFoundError(errno.ENOENT, "Not a regular file", str(path))
        with path.open("rb", buffering=0) as file:
            self.size = os.fstat(file.fileno()).st_size
            self._bytes = memoryview(_map(file.fileno()) if self.size else b"")

    def view(self, offset: int, length: int) -> memoryview:
        return self._bytes[offset : offset + length]

    def close(self) -> None:
        self._bytes = memoryview(b"")  # The mapping goes with its last view.


class LocalStorage(Storage):
    """A path. It is made absolute at once: a background save must not follow a `chdir`."""

    def __init__(self, path: str | Path) -> None:
        self._path = Path(path).expanduser().absolute()
        self.location = str(self._path)

    def child(self, name: str) -> LocalStorage:
        return LocalStorage(self._path / name)

    def is_file(self) -> bool:
        return self._path.is_file()

    def names(self) -> list[str]:
        try:
            return os.listdir(self._path)  # noqa: PTH208
        except (FileNotFoundError, NotADirectoryError):
            return []

    def open(self) -> Blob:
        try:
            return MappedFile(self._path)
        except NotADirectoryError as error:
            raise FileNotFoundError(errno.ENOENT, error.strerror, self.location) from None

    def make_folder(self) -> None:
        if self._path.is_dir():
            return
        parent = LocalStorage(self._path.parent)
        parent.make_folder()
        self._path.mkdir(exist_ok=True)
        parent.sync()

    @contextmanager
    def create(self) -> Iterator[Write]:
        flags = os.O_WRONLY | os.O_CREAT | os.O_EXCL | getattr(os, "O_BINARY", 0)
        descriptor = os.open(self._path, flags, 0o666)
        try:
            yield _Output(descriptor).write
            os.fsync(descriptor)
        finally:
            os.close(descriptor)

    def replace(self, draft: Storage) -> None:
        Path(draft.location).replace(self._path)

    def remove(self) -> None:
        self._path.unlink(missing_ok=True)

    def remove_folder(self) -> None:
        with suppress(FileNotFoundError):
            if not self.names() and not self._path.is_symlink():
                self._path.rmdir()

    def sync(self) -> None:
        if sys.platform == "win32":
            return
        descriptor = os.open(self._path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        except OSError as error:
            if error.errno not in _UNSUPPORTED:
                raise
        finally:
            os.close(descriptor)

    @contextmanager
    def lock(self) -> Iterator[bool]:
        # The folder itself is locked: the kernel frees it when a writer dies, and no file is left.
        if sys.platform == "win32":
            yield False
            return
        descriptor = os.open(self._path, os.O_RDONLY)
        _locks.add(descriptor)
        try:
            try:
                fcntl.flock(descriptor, fcntl.LOCK_EX)
                held = True
            except OSError as error:
                if error.errno not in _UNSUPPORTED:
                    raise
                held = False
            yield held
        finally:
            _locks.discard(descriptor)
            with suppress(OSError):  # The descriptor is gone either way, and held no data.
                os.close(descriptor)
