"""Where checkpoints live. Every file operation of a save or a load goes through `Storage`."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import TypeAlias

Write: TypeAlias = Callable[[bytes | memoryview], object]


class Blob(ABC):
    """A file that is open for reading. Several threads may use it at once."""

    size: int

    @abstractmethod
    def view(self, offset: int, length: int) -> memoryview:
        """Bytes that lie within the file.

        A load asks for each range twice, to verify it and then to use it, and must get the same
        bytes. So a remote file keeps what it fetched, on disk and not in memory.
        """

    @abstractmethod
    def close(self) -> None:
        """Let go of the file. Views that are still held stay valid."""


class Storage(ABC):
    """The place of one file or folder, which need not exist. Failures are `OSError`s."""

    location: str
    """The absolute path or the URL."""

    def __str__(self) -> str:
        return self.location

    @abstractmethod
    def child(self, name: str) -> Storage:
        """The place of an entry of this folder."""

    @abstractmethod
    def is_file(self) -> bool:
        """Whether a file is here now."""

    @abstractmethod
    def names(self) -> list[str]:
        """The folder's files and folders now, never from a cache; none if it is not a folder."""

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
        """Wait for other writers to leave the folder, and keep them out. False if it cannot."""
        yield False
