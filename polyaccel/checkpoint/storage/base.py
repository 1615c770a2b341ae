"""Where checkpoints live. Every file operation of a save or a load goes through `Storage`."""

from __future__ import annotations

import errno
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar
from typing import Any, TypeAlias, TypeVar

T = TypeVar("T")
Write: TypeAlias = Callable[[bytes | memoryview], object]


loans: ContextVar[list[Callable[[], None]] | None] = ContextVar("loans", default=None)
"""Within `borrowing`, the calls that give back what this thread's views rely on."""


class borrowing:  # A class, as it is entered for every tensor and a generator costs more.
    """Within this short block `Blob.view` may give mapped memory, which is invalid after it."""

    def __enter__(self) -> None:
        self._releases: list[Callable[[], None]] = []
        self._token = loans.set(self._releases)

    def __exit__(self, *exception: object) -> None:
        loans.reset(self._token)
        for release in self._releases:
            release()


def call_borrowing(function: Callable[..., T], *arguments: Any) -> T:
    """Call a function that reads a tensor and keeps only a copy."""
    with borrowing():
        return function(*arguments)


class FileChangedError(OSError):
    """A file was rewritten or removed after it was opened."""


def file_changed(location: str) -> FileChangedError:
    return FileChangedError(errno.ESTALE, "The file changed while it was being read", location)


class Blob(ABC):
    """A file that is open for reading. Several threads may use it at once."""

    size: int
    always_copies = False
    """Whether even a borrowed view is a copy, which `read_into` saves."""

    @abstractmethod
    def view(self, offset: int, length: int) -> memoryview:
        """Bytes that lie within the file, perhaps a copy. It may raise `FileChangedError`.

        A load may ask for a range twice, to verify it and then to use it. So a remote file keeps
        what it fetched, on disk and not in memory.
        """

    def read_into(self, offset: int, target: memoryview) -> None:
        """Fill `target` with bytes that lie within the file. It may raise as `view` does."""
        target[:] = self.view(offset, len(target))

    def prefetch(self, offset: int, length: int) -> None:
        """Download the range now, if the file is remote."""

    def expect_shards(self) -> None:
        """A hint: this process wants only a part of each tensor, and should hold no more."""

    def done_with(self, offset: int, length: int) -> None:
        """A hint: the range has been copied. Its mapped pages would count as a second copy."""

    def check_unchanged(self) -> None:
        """Raise `FileChangedError` unless all that was fetched is of one version of the file.

        Call it once, after the last download, unless checksums cover the bytes.
        """

    @abstractmethod
    def close(self) -> None:
        """Let go of the file. Views that are still held stay valid."""


class Storage(ABC):
    """The place of one file or folder, which need not exist. Failures are `OSError`s."""

    location: str
    """The absolute path, or the URL without its secrets."""
    can_list = True
    """False if `names` is empty whatever the folder holds."""

    def __str__(self) -> str:
        return self.location

    @abstractmethod
    def child(self, name: str) -> Storage:
        """The place of an entry of this folder."""

    @abstractmethod
    def parent(self) -> Storage:
        """The folder that holds this place."""

    def keeping_permissions(self, is_replaced: Callable[[str], object]) -> Storage:
        """This folder, whose new files get the permissions of the named ones that they replace."""
        return self

    @abstractmethod
    def is_file(self) -> bool:
        """Whether a file is here now."""

    @abstractmethod
    def names(self) -> list[str]:
        """The folder's files and folders now, never from a cache; none if it is not a folder."""

    def link_target(self) -> str | None:
        """Where a symbolic link finally leads; None for anything else."""
        return None

    def check_reachable(self) -> None:
        """Raise `OSError` if what is here cannot be known, though no file was found."""

    @abstractmethod
    def open(self) -> Blob:
        """Open the file, or raise `FileNotFoundError`."""

    @abstractmethod
    def make_folder(self) -> None:
        """Make the folder and its parents, durably, unless they exist."""

    @abstractmethod
    def create(self) -> AbstractContextManager[Write]:
        """Write a new file. Its bytes are durable once the block ends without an error."""

    @abstractmethod
    def replace(self, draft: Storage) -> None:
        """Move a file of the same folder here, or raise `FileNotFoundError` if it is gone.

        It is atomic: a reader finds all of the draft, or the old file. `sync` makes it durable.
        """

    @abstractmethod
    def remove(self) -> None:
        """Remove the file, if it exists."""

    def remove_folder(self) -> None:
        """Remove the folder, if it exists and is empty."""

    def sync(self) -> None:
        """Make the folder's list of entries durable."""

    @contextmanager
    def lock(self) -> Iterator[bool]:
        """Wait for this host's other writers, and keep them out. False if there is no lock."""
        yield False
