"""Storage on a mounted file system."""

from __future__ import annotations

import ctypes
import errno
import os
import stat
import sys
import threading
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path

import numpy as np

from polyaccel.checkpoint.storage.base import Blob, Storage, Write, borrowing, file_changed, loans
from polyaccel.checkpoint.storage.mapping import map_file
from polyaccel.checkpoint.storage.permissions import Permissions, create_file, permissions_of
from polyaccel.checkpoint.threads import for_each

_WORTH_MAPPING = 1 << 18
_WINDOW = 1 << 16  # Small tensors share one read of this much.
# Writes are whole huge pages, which Linux caches as such. A cached 50 MB then loads 10% faster.
_PAGE = 2 << 20
_READ = 16 << 20  # One thread's share of a read. Less would not pay for starting it.
_WRITEBACK = 8 << 20
_IN_FLIGHT = 128 << 20  # How far a write may be ahead of the disk.
_START_WRITING, _FINISH_WRITING = 2, 7  # Flags of sync_file_range.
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
    if sys.platform != "linux":
        return None
    call = ctypes.CDLL(None, use_errno=True).sync_file_range
    call.argtypes = (ctypes.c_int, ctypes.c_int64, ctypes.c_int64, ctypes.c_uint)
    return call


class _Output:
    """Writes a file through a small window of the page cache.

    The disk starts on the bytes at once, so little is left for fsync. Once it has them, their
    pages are given up, and serve the next bytes. Gigabytes of new pages would cost more than the
    copy into them, and push the data set out of the cache.
    """

    def __init__(self, descriptor: int) -> None:
        self._descriptor = descriptor
        self._pending = bytearray()
        self.written = self._started = self._dropped = 0

    def write(self, data: bytes | memoryview) -> None:
        rest = memoryview(data)
        if self._pending:
            room = _PAGE - len(self._pending)
            self._pending += rest[:room]
            if len(rest) < room:
                return
            self.flush()
            rest = rest[room:]
        whole = len(rest) - len(rest) % _PAGE
        self._put(rest[:whole])
        self._pending += rest[whole:]

    def flush(self) -> None:
        data, self._pending = self._pending, bytearray()
        self._put(data)

    def _put(self, data: bytes | bytearray | memoryview) -> None:
        rest = memoryview(data)
        while rest:
            rest = rest[os.write(self._descriptor, rest) :]
        self.written += len(data)
        if self.written - self._started < _WRITEBACK:
            return
        self._write_back(self._started, self.written, _START_WRITING)
        self._started, old = self.written, self.written - _IN_FLIGHT
        if old > self._dropped and self._write_back(self._dropped, old, _FINISH_WRITING):
            with suppress(OSError):
                length = old - self._dropped
                os.posix_fadvise(self._descriptor, self._dropped, length, os.POSIX_FADV_DONTNEED)
            self._dropped = old

    def _write_back(self, start: int, end: int, flags: int) -> bool:
        """False if the system has no such call."""
        if (call := _sync_file_range()) is None:
            return False
        if call(self._descriptor, start, end - start, flags) == 0:
            return True
        # Linux reports a failed write only once, so fsync would not.
        if (code := ctypes.get_errno()) not in _UNSUPPORTED | {errno.EPERM, errno.ESPIPE}:
            raise OSError(code, os.strerror(code))
        return False


def _version(descriptor: int) -> tuple[int, int]:
    status = os.fstat(descriptor)
    return status.st_size, status.st_mtime_ns


class LocalFile(Blob):
    """A file on a disk. It is copied from, or mapped where that is safe."""

    def __init__(self, path: Path) -> None:
        if not stat.S_ISREG(path.stat().st_mode):  # Opening a pipe would wait for ever.
            raise FileNotFoundError(errno.ENOENT, "Not a regular file", str(path))
        self._location = str(path)
        self._file = path.open("rb", buffering=0)
        weakref.finalize(self, self._file.close)
        self._window = 0, memoryview(b"")
        self._seeking = threading.Lock()
        self._version = _version(self._file.fileno())
        self.size = self._version[0]
        self._mapping = map_file(self._file.fileno()) if self.size >= _WORTH_MAPPING else None
        self.always_copies = self._mapping is None

    def expect_shards(self) -> None:
        # Mapped pages count as this process's memory, and come in units of 2 MB.
        self._mapping, self.always_copies = None, True

    def done_with(self, offset: int, length: int) -> None:
        if length >= _WORTH_MAPPING and (mapping := self._mapping):
            mapping.drop_pages(offset, length)

    def view(self, offset: int, length: int) -> memoryview:
        length = max(0, min(length, self.size - offset))
        start, window = self._window
        if not start <= offset <= start + len(window) - length:
            if length > _WINDOW // 4:
                return self._fetch(offset, length)
            start = offset - offset % 64
            window = self._fetch(start, max(0, min(_WINDOW, self.size - start))).toreadonly()
            self._window = start, window
        return window[offset - start : offset - start + length]

    def _fetch(self, offset: int, length: int) -> memoryview:
        if length < _WORTH_MAPPING:
            # A plain read would fill the page cache with small pages, which are slower to map.
            with borrowing():
                if mapped := self._borrow(offset, length):
                    return np.array(mapped).data
        elif mapped := self._borrow(offset, length):
            return mapped
        self.read_into(offset, data := np.empty(length, np.uint8).data)
        return data

    def _borrow(self, offset: int, length: int) -> memoryview | None:
        releases, mapping = loans.get(), self._mapping
        if releases is None or mapping is None:
            return None
        if mapping.release not in releases:
            if not mapping.acquire():
                return None
            try:
                self.check_unchanged()  # It may have been shortened before the lease was taken.
            except BaseException:
                mapping.release()
                raise
            releases.append(mapping.release)
        return mapping.bytes[offset : offset + length]

    def read_into(self, offset: int, target: memoryview) -> None:
        try:
            if len(target) <= _READ:
                self._read(offset, target)
            else:
                starts = range(0, len(target), _READ)
                for_each(lambda at: self._read(offset + at, target[at : at + _READ]), starts)
            self.check_unchanged()
        except OSError as error:
            if error.errno not in (errno.ESTALE, errno.ENOENT):  # Another host has removed it.
                raise
            raise file_changed(self._location) from None

    def check_unchanged(self) -> None:
        if _version(self._file.fileno()) != self._version:
            raise file_changed(self._location)

    def _read(self, offset: int, buffer: memoryview) -> None:
        while buffer:
            if hasattr(os, "preadv"):
                count = os.preadv(self._file.fileno(), [buffer], offset)
            else:
                with self._seeking:
                    self._file.seek(offset)
                    count = self._file.readinto(buffer)
            if not count:
                raise file_changed(self._location)
            offset, buffer = offset + count, buffer[count:]

    def close(self) -> None:
        self._mapping = None  # It is unmapped with its last view.
        self._file.close()


def try_to_lock(descriptor: int) -> bool:
    """Lock a file until it is closed or the process ends. False if it is locked, or cannot be."""
    if sys.platform != "win32":
        with suppress(OSError):
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            return True
    return False


def expand_user(path: str | Path) -> Path:
    """As in a shell, a ~ that names no user is a part of the name. `Path.expanduser` raises."""
    return Path(os.path.expanduser(path))  # noqa: PTH111


class LocalStorage(Storage):
    """A path. It is made absolute at once: a background save must not follow a `chdir`."""

    def __init__(self, path: str | Path, permissions: Permissions | None = None) -> None:
        self._path = expand_user(path).absolute()
        self._permissions = permissions
        self.location = str(self._path)

    def child(self, name: str) -> LocalStorage:
        return LocalStorage(self._path / name, self._permissions)

    def parent(self) -> LocalStorage:
        return LocalStorage(self._path.parent)

    def keeping_permissions(self, is_replaced: Callable[[str], object]) -> LocalStorage:
        with suppress(OSError):  # Whatever writes to the folder next reports it.
            replaced = [self._path / name for name in self.names() if is_replaced(name)]
            return LocalStorage(self._path, permissions_of(replaced))
        return self

    def is_file(self) -> bool:
        return self._path.is_file()

    def names(self) -> list[str]:
        try:
            return os.listdir(self._path)  # noqa: PTH208
        except (FileNotFoundError, NotADirectoryError):
            return []

    def link_target(self) -> str | None:
        return os.path.realpath(self._path) if self._path.is_symlink() else None

    def check_reachable(self) -> None:
        for path in (self._path, *self._path.parents):
            try:
                path.stat()
            except FileNotFoundError:
                if path.is_symlink():
                    reason = f"{path} is a link to {path.readlink()}, which is not there"
                    raise OSError(f"{reason}. Is its disk mounted?") from None
            else:
                return

    def open(self) -> Blob:
        try:
            return LocalFile(self._path)
        except NotADirectoryError as error:
            raise FileNotFoundError(errno.ENOENT, error.strerror, self.location) from None

    def make_folder(self) -> None:
        if self._path.is_dir():
            return
        parent = self.parent()
        parent.make_folder()
        self._path.mkdir(exist_ok=True)
        parent.sync()

    @contextmanager
    def create(self) -> Iterator[Write]:
        descriptor = create_file(self._path, self._permissions)
        try:
            yield (output := _Output(descriptor)).write
            output.flush()
            if output.written:  # An empty file is only an entry of its folder.
                os.fsync(descriptor)
        finally:
            os.close(descriptor)

    def replace(self, draft: Storage) -> None:
        Path(draft.location).replace(self._path)

    def remove(self) -> None:
        self._path.unlink(missing_ok=True)

    def remove_folder(self) -> None:
        with suppress(FileNotFoundError, NotADirectoryError):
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
