"""Storage behind a URL: any file system of fsspec's, such as s3:// and gs://."""

from __future__ import annotations

import errno
import os
import re
import sys
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import closing, contextmanager, suppress
from typing import Any, TypeVar
from urllib.parse import unquote

from polyaccel.base.arguments import read_variable, suggest
from polyaccel.checkpoint.storage.base import Blob, FileChangedError, Storage, Write, file_changed
from polyaccel.checkpoint.storage.local import LocalStorage
from polyaccel.checkpoint.storage.redaction import redact, redacting
from polyaccel.checkpoint.storage.retries import PassingError, with_retries
from polyaccel.checkpoint.storage.spool import BLOCK, FetchedBlob, WholeBlob
from polyaccel.errors import FrameworkUnavailableError, InvalidValueError

T = TypeVar("T")

# These need no folders and have no rename, but a copy replaces an object atomically.
_OBJECT_STORES = {"s3", "s3a", "gs", "gcs", "az", "abfs", "abfss", "oss"}
_PART = 16 << 20  # Of an upload. S3 takes 10,000 parts to a file.
_VERSION_FIELDS = ("size", "ETag", "etag", "generation", "blob_id", "xet_hash", "mtime", "created")
_COPY_TIMEOUT = 120.0
_LASTING = (FileNotFoundError, NotADirectoryError, IsADirectoryError, PermissionError)
_MISUSE = (AttributeError, LookupError, NotImplementedError, TypeError, ValueError)
_OPEN_ATTEMPTS = 5
# Each client's own switch against asking a cloud metadata service for credentials, and the module,
# if any, that reads it only when imported.
_AWS = ("AWS_EC2_METADATA_DISABLED", "")
_GOOGLE = ("NO_GCE_CHECK", "google.auth.compute_engine._metadata")
_METADATA_SWITCHES = {"s3": _AWS, "s3a": _AWS, "gs": _GOOGLE, "gcs": _GOOGLE}


def _keep_off_metadata(scheme: str) -> None:
    """A client may ask a metadata service only if the operator has said so."""
    variable, reader = _METADATA_SWITCHES.get(scheme, ("", ""))
    if not variable or read_variable(variable):
        return
    if reader in sys.modules:
        raise InvalidValueError(
            f"The {scheme}:// client is imported already, and may ask the cloud's metadata service "
            f"for credentials. Start with {variable}=false to allow that, or {variable}=true."
        )
    os.environ[variable] = "true"


def open_remote(url: str) -> Storage:
    """The storage for a URL."""
    scheme, _, rest = url.partition("://")
    if scheme.lower() in ("http", "https"):
        from polyaccel.checkpoint.storage.web import WebStorage

        return WebStorage(url)
    if scheme.lower() in ("file", "local"):
        return LocalStorage(unquote(re.sub(r"^localhost/", "/", rest), errors="surrogateescape"))
    shown = redact(url).rstrip("/")
    if "::" in url:
        raise InvalidValueError(
            f"Cannot use {shown}: a chained URL puts a cache or an archive in front of the storage,"
            " and so could give a checkpoint that has been replaced. Pass the storage's own URL."
        )
    try:
        import fsspec
    except ImportError as error:
        raise FrameworkUnavailableError(
            f"{scheme}:// needs fsspec. Install it with: pip install 'polyaccel[remote]'"
        ) from error
    _keep_off_metadata(scheme)
    try:
        fsspec.get_filesystem_class(scheme)
    except ImportError as error:
        raise FrameworkUnavailableError(f"{scheme}:// needs another package. {error}") from error
    except ValueError:
        hint = suggest(scheme, fsspec.available_protocols())
        raise InvalidValueError(f"fsspec has no storage called {scheme}://. {hint}") from None
    with _as_os_error(url):
        system, path = fsspec.core.url_to_fs(url)
    return RemoteStorage(system, path.rstrip("/"), url, shown)


@contextmanager
def _as_os_error(url: str) -> Iterator[None]:
    """Each client has errors of its own for credentials and connections, which may quote `url`."""
    try:
        with redacting(url):
            yield
    except OSError:
        raise
    except Exception as error:
        raise OSError(errno.EIO, f"{type(error).__name__}: {error}", redact(url)) from error


class RemoteStorage(Storage):
    """A path within an fsspec file system. `url` is the user's, with its secrets."""

    def __init__(self, system: Any, path: str, url: str, location: str) -> None:
        self._url = url
        self._system = system
        self._path = path
        self.location = location
        self._has_folders = location.partition("://")[0] not in _OBJECT_STORES

    def child(self, name: str) -> RemoteStorage:
        path, location = f"{self._path}/{name}", f"{self.location}/{name}"
        return RemoteStorage(self._system, path, self._url, location)

    def parent(self) -> RemoteStorage:
        path, location = self._path.rpartition("/")[0], self.location.rpartition("/")[0]
        return RemoteStorage(self._system, path, self._url, location)

    def _read(self, request: Callable[[], T]) -> T:
        """The answer to a request that changes nothing, and so may be repeated."""

        def attempt() -> T:
            try:
                with redacting(self._url):
                    return request()
            except (*_LASTING, *_MISUSE, FileChangedError, PassingError):
                raise
            except Exception as error:
                raise PassingError(f"{type(error).__name__}: {error}", self.location) from error

        with _as_os_error(self._url):
            return with_retries(attempt)

    def _forget_cache(self) -> None:
        with _as_os_error(self._url):
            self._system.invalidate_cache()

    def _info(self) -> Mapping[str, Any]:
        self._forget_cache()
        info: Mapping[str, Any] = self._read(lambda: self._system.info(self._path))
        if info["type"] == "directory":
            raise FileNotFoundError(errno.ENOENT, "Not a file", self.location)
        return info

    def is_file(self) -> bool:
        try:
            self._info()  # fsspec's own `isfile` answers False to any error.
        except FileNotFoundError:
            return False
        return True

    def names(self) -> list[str]:
        self._forget_cache()
        try:
            paths = self._read(lambda: self._system.ls(self._path, detail=False))
        except (FileNotFoundError, NotADirectoryError):
            return []
        # A file lists itself, and so does the marker that some tools leave for a folder.
        others = (path for path in paths if path.strip("/") != self._path.strip("/"))
        return [path.rstrip("/").rpartition("/")[2] for path in others]

    def check_reachable(self) -> None:
        try:
            if not self._has_folders and (bucket := self._path.partition("/")[0]):
                with suppress(PermissionError):  # Credentials may cover only one prefix.
                    self._read(lambda: self._system.info(bucket))
            elif hasattr(self._system, "resolve_path"):  # A repository on the Hugging Face hub.
                self._read(lambda: self._system.resolve_path(self._path))
        except FileNotFoundError:
            raise OSError(
                "its bucket or repository does not exist, or these credentials cannot see it"
            ) from None

    def open(self) -> Blob:
        for _ in range(_OPEN_ATTEMPTS - 1):
            with suppress(FileChangedError):
                return self._open()
        return self._open()

    def _open(self) -> Blob:
        from fsspec import AbstractFileSystem

        opened = self._info()
        # fsspec's own `cat_file` opens the file, which would read 5 MiB ahead.
        method = getattr(self._system.cat_file, "__func__", None)
        options = {"cache_type": "none"} if method is AbstractFileSystem.cat_file else {}

        def check() -> None:
            with suppress(FileNotFoundError):
                now = self._info()
                if all(now.get(field) == opened.get(field) for field in _VERSION_FIELDS):
                    return
            raise file_changed(self.location)

        def fetch_once(start: int, stop: int) -> bytes:
            try:
                data = bytes(self._system.cat_file(self._path, start=start, end=stop, **options))
            except FileNotFoundError:
                raise file_changed(self.location) from None
            if len(data) != stop - start:
                check()
                raise PassingError("The download was cut short", self.location)
            return data

        def fetch(start: int, stop: int) -> bytes:
            return self._read(lambda: fetch_once(start, stop))

        size = opened["size"]
        head = fetch(0, min(size, BLOCK)) if size else b""
        if size > BLOCK:
            return FetchedBlob(size, fetch, head, check)
        check()
        return WholeBlob(head)

    def _content(self) -> bytes:
        with closing(self.open()) as blob:
            return bytes(blob.view(0, blob.size))

    def make_folder(self) -> None:
        if self._has_folders:  # On an object store, `makedirs` would create a mistyped bucket.
            with _as_os_error(self._url):
                self._system.makedirs(self._path, exist_ok=True)

    @contextmanager
    def create(self) -> Iterator[Write]:
        with _as_os_error(self._url):
            file = self._system.open(self._path, "wb", block_size=_PART)

        def write(data: bytes | memoryview) -> None:
            with _as_os_error(self._url):
                for start in range(0, len(data), BLOCK):  # The client buffers all it is given.
                    file.write(data[start : start + BLOCK])

        try:
            yield write
            with _as_os_error(self._url):
                file.close()
        except BaseException:
            with suppress(Exception):
                if self._has_folders:
                    file.close()
                else:  # The parts of an unfinished upload are not listed, but they are billed.
                    file.closed = True
                    file.discard()
            raise

    def replace(self, draft: Storage) -> None:
        from fsspec import AbstractFileSystem

        assert isinstance(draft, RemoteStorage)
        with _as_os_error(self._url):
            # fsspec's own `mv` is a copy that takes the [ ] * ? of a path for a pattern.
            if self._has_folders and type(self._system).mv is not AbstractFileSystem.mv:
                self._system.mv(draft._path, self._path)
                return
            self._system.cp_file(draft._path, self._path)
        self._await_copy(draft)
        with suppress(OSError):  # The copy was the commit. A draft that stays is only debris.
            draft.remove()

    def _await_copy(self, draft: RemoteStorage) -> None:
        """Azure's client only starts a copy, which fails if the draft is then removed."""
        started = time.monotonic()
        while True:
            wanted = draft._content()  # A writer that overtakes this one removes it.
            with suppress(FileNotFoundError, FileChangedError):
                if self._content() == wanted:
                    return
            if (waited := time.monotonic() - started) > _COPY_TIMEOUT:
                raise TimeoutError(errno.ETIMEDOUT, "A copy did not finish", self.location)
            time.sleep(min(2, 0.05 + waited / 4))

    def remove(self) -> None:
        try:
            with suppress(FileNotFoundError), _as_os_error(self._url):
                self._system.rm_file(self._path)
        except OSError:
            if self.is_file():  # The Hugging Face hub has an error of its own for "not found".
                raise

    def remove_folder(self) -> None:
        if self.names():
            return
        if self._has_folders:
            with suppress(FileNotFoundError), _as_os_error(self._url):
                self._system.rmdir(self._path)
            return
        # A bucket with a hierarchical namespace keeps an empty folder. Clients differ on which
        # call removes it, and one that stays only costs each later save a listing.
        for remove in (self._system.rmdir, self._system.rm_file):
            self._forget_cache()
            with suppress(Exception):
                if not self._system.isdir(self._path):
                    return
                remove(self._path)
