"""Shared by all the readers: open files, byte ranges (extents), and tensors over them."""

from __future__ import annotations

import io
import math
import os
from abc import abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import partial
from itertools import pairwise
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from polyaccel.checkpoint.format.source import LazyTensor, Origin, Placeholder, Request
from polyaccel.checkpoint.storage.base import Blob, Storage
from polyaccel.errors import (
    CheckpointDamagedError,
    CheckpointError,
    CheckpointFormatError,
    PolyaccelError,
)
from polyaccel.plugin.state import Region
from polyaccel.plugin.tensors import Array, DType

EXPANSION_LIMIT = 1 << 30
"""The bytes that a file's tensors may have beyond what it stores, as expanded views do."""

Check: TypeAlias = Callable[[], int]
"""Fetches and verifies some bytes, and returns their number. Equal checks are run once."""


class LimitError(Exception):
    """A file is past one of the readers' limits, though it may be as it was written."""


@contextmanager
def parsing(location: str, what: str) -> Iterator[None]:
    """Turn any error of a parser into one that names the file."""
    try:
        yield
    except PolyaccelError:
        raise
    except Exception as error:
        # Libraries report bad bytes as an OSError too, but with no error number.
        if isinstance(error, OSError) and error.errno is not None:
            raise CheckpointError(f"Cannot read {location}: {error}") from error
        if isinstance(error, MemoryError):
            raise CheckpointError(f"Cannot read {location}: there is too little memory.") from error
        if isinstance(error, ImportError | NotImplementedError | LimitError):
            raise CheckpointFormatError(f"Cannot load {location}: {error}.") from error
        why = f"{what} cannot be read ({type(error).__name__}: {str(error)[:200]})"
        raise CheckpointDamagedError(f"{location} is damaged: {why}.") from error


class Expansion:
    """What is left of `EXPANSION_LIMIT` for all the files of one checkpoint."""

    def __init__(self) -> None:
        self._room = EXPANSION_LIMIT

    def refusal(self, nbytes: int, shape: Sequence[int]) -> Placeholder | None:
        """Count a tensor's bytes that are not stored. If they do not fit, gives its stand-in."""
        if nbytes > self._room:
            why = f"which is over the limit of {EXPANSION_LIMIT:,} bytes"
            return Placeholder(f"tensor expanded to {list(shape)}", why)
        self._room -= nbytes
        return None


class File(NamedTuple):
    """An open file, and its name for messages."""

    location: str
    blob: Blob
    expansion: Expansion

    def stream(self) -> io.BufferedReader[_Stream]:
        """The file as an ordinary seekable one."""
        return io.BufferedReader(_Stream(self.blob))

    def head(self, nbytes: int) -> bytes:
        return bytes(self.blob.view(0, min(self.blob.size, nbytes)))

    def damaged(self, why: str) -> CheckpointDamagedError:
        return CheckpointDamagedError(f"{self.location} is damaged: {why}.")

    def truncated(self, why: str) -> CheckpointDamagedError:
        return CheckpointDamagedError(
            f"{self.location} is truncated: it has {self.blob.size:,} bytes, and {why}. "
            "A download or a copy was probably cut short: fetch it again."
        )

    def unread(self, why: str) -> CheckpointFormatError:
        return CheckpointFormatError(f"Cannot load {self.location}: {why}")

    def parsing(self, what: str) -> AbstractContextManager[None]:
        return parsing(self.location, what)


class OpenFiles(ExitStack):
    """The files of one checkpoint, which are closed together."""

    def __init__(self) -> None:
        super().__init__()
        self._files: list[File] = []
        self._expansion = Expansion()

    def open(self, place: Storage) -> File:
        self._files.append(file := File(place.location, place.open(), self._expansion))
        self.callback(file.blob.close)
        return file

    def check_unchanged(self) -> None:
        for file in self._files:
            with file.parsing("it"):
                file.blob.check_unchanged()


class _Stream(io.RawIOBase):
    def __init__(self, blob: Blob) -> None:
        self._blob = blob
        self._position = 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        self._position = max(0, offset + (0, self._position, self._blob.size)[whence])
        return self._position

    def readinto(self, buffer: Any) -> int:
        count = max(0, min(len(buffer), self._blob.size - self._position))
        if count:
            buffer[:count] = self._blob.view(self._position, count)
        self._position += count
        return count


class Extent:
    """A byte range of a file."""

    def __init__(self, file: File, offset: int, nbytes: int) -> None:
        self.file = file
        self.offset = offset
        self.nbytes = nbytes

    def verify(self) -> int:
        """The check of all its bytes."""
        return self._fetch(0, self.nbytes)

    def check(self, start: int, length: int) -> Check:
        """What must pass before these bytes are read."""
        return partial(self._fetch, start, length)

    def _fetch(self, start: int, length: int) -> int:
        with self.file.parsing("a tensor"):
            self.file.blob.prefetch(self.offset + start, length)
        return length

    def view(self, start: int, length: int) -> memoryview:
        with self.file.parsing("a tensor"):
            return self.file.blob.view(self.offset + start, length)

    def as_file(self) -> File:
        """The range as a file of its own, for a format that is nested in another."""
        return self.file._replace(blob=_ExtentBlob(self))


class _ExtentBlob(Blob):
    def __init__(self, extent: Extent) -> None:
        self._extent = extent
        self.size = extent.nbytes

    def view(self, offset: int, length: int) -> memoryview:
        return self._extent.view(offset, max(0, min(length, self.size - offset)))

    def prefetch(self, offset: int, length: int) -> None:
        self._extent.check(offset, length)()

    def close(self) -> None:
        pass


def overlap(spans: Iterable[tuple[int, ...]]) -> bool:
    """Whether any two of these offsets and lengths share a byte."""
    return any(start + length > after for (start, length), (after, _) in pairwise(sorted(spans)))


def valid_shape(shape: Sequence[int]) -> bool:
    """Whether NumPy takes the shape. It has limits even for an array with no elements."""
    sizes = [size or 1 for size in shape]
    return len(sizes) <= 32 and min(sizes, default=1) > 0 and math.prod(sizes) < 2**58


def whole_region(shape: Sequence[int]) -> Region:
    return tuple(slice(0, size) for size in shape)


class ForeignTensor(LazyTensor):
    """A tensor of another tool's checkpoint, which knows how to verify itself."""

    __slots__ = ()

    @abstractmethod
    def checks(self, region: Region | None) -> Iterable[Check]:
        """What must pass before the region is read."""


def checks_for(requests: Iterable[Request]) -> Iterator[Check]:
    for tensor, region, _ in requests:
        if isinstance(tensor, ForeignTensor):
            yield from tensor.checks(region)


class ExtentTensor(ForeignTensor):
    """A strided view of an extent. `stored` may be big-endian; `offset` and `strides` are bytes."""

    __slots__ = ("_offset", "_stored", "_strides", "extent")

    def __init__(
        self,
        extent: Extent,
        stored: DType,
        shape: tuple[int, ...],
        *,
        offset: int = 0,
        strides: tuple[int, ...] | None = None,
        origin: Origin | None = None,
    ) -> None:
        super().__init__(stored if stored.isnative else stored.newbyteorder("="), shape, origin)
        self.extent = extent
        self._stored = stored
        self._offset = offset
        self._strides = strides

    def _locate(self, region: Region | None) -> tuple[list[int], Sequence[int], int, int]:
        """The region's shape and strides, and the start and length of the bytes that it spans."""
        size, ndim = self.dtype.itemsize, len(self.shape)
        strides = self._strides or [math.prod(self.shape[i + 1 :]) * size for i in range(ndim)]
        region = region or whole_region(self.shape)
        shape = [axis.stop - axis.start for axis in region]
        if 0 in shape:
            return shape, strides, 0, 0
        start = sum(axis.start * step for axis, step in zip(region, strides, strict=True))
        last = sum((n - 1) * step for n, step in zip(shape, strides, strict=True))
        return shape, strides, self._offset + start, last + size

    def checks(self, region: Region | None) -> Iterable[Check]:
        _, _, start, length = self._locate(region)
        if region is not None:
            self.extent.file.blob.expect_shards()
        return [self.extent.check(start, length)]

    def read(self, region: Region | None = None) -> Array:
        shape, strides, start, length = self._locate(region)
        if not length:
            return np.empty(shape, self.dtype)
        array: Array = np.ndarray(shape, self._stored, self.extent.view(start, length), 0, strides)
        return array.astype(self.dtype, copy=False)

    def place(self) -> tuple[Blob, int] | None:
        # A subclass of either changes the bytes, or finds them elsewhere.
        is_plain = type(self) is ExtentTensor and type(self.extent) is Extent
        if is_plain and self._strides is None and self._stored.isnative:
            return self.extent.file.blob, self.extent.offset + self._offset
        return None


class Contents(NamedTuple):
    """What one checkpoint holds.

    Attributes:
        checksummed: Whether verifying notices a changed byte.
        extents: Bytes that a full verification covers, besides the tensors'.
        parts: For a format that holds a model beside other objects, opens each by the name
            under which a state asks for it. `tree` is what a bare model gets.
        assets: The files that it packs beside its tensors, by their paths.
    """

    format: str
    tree: Any
    checksummed: bool = False
    extents: Sequence[Extent] = ()
    metadata: Mapping[str, str] | None = None
    parts: Mapping[str, Callable[[], Any]] | None = None
    assets: Mapping[str, Extent] | None = None
