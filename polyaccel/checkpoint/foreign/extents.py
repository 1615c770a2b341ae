"""Shared by all the readers: open files, byte ranges (extents), and tensors over them."""

from __future__ import annotations

import io
import math
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np

from polyaccel.checkpoint.format.source import LazyTensor, Origin, Request, Source
from polyaccel.checkpoint.progress import Advance, ignore
from polyaccel.checkpoint.storage.base import Blob
from polyaccel.checkpoint.threads import for_each
from polyaccel.errors import CheckpointDamagedError, CheckpointError, PolyaccelError
from polyaccel.plugin.state import Region
from polyaccel.plugin.tensors import Array, DType


class File(NamedTuple):
    """An open file, and its name for messages."""

    location: str
    blob: Blob

    def stream(self) -> io.BufferedReader[_Stream]:
        """The file as an ordinary seekable one."""
        return io.BufferedReader(_Stream(self.blob))

    def damaged(self, why: str) -> CheckpointDamagedError:
        return CheckpointDamagedError(f"{self.location} is damaged: {why}.")

    def truncated(self, why: str) -> CheckpointDamagedError:
        return CheckpointDamagedError(
            f"{self.location} is truncated: it has {self.blob.size:,} bytes, and {why}. "
            "A download or a copy was probably cut short: fetch it again."
        )

    @contextmanager
    def parsing(self, what: str) -> Iterator[None]:
        """Turn any error of a parser into one that names the file."""
        try:
            yield
        except PolyaccelError:
            raise
        except OSError as error:
            raise CheckpointError(f"Cannot read {self.location}: {error}") from error
        except Exception as error:
            why = f"{what} cannot be read ({type(error).__name__}: {str(error)[:200]})"
            raise self.damaged(why) from error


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
        buffer[:count] = self._blob.view(self._position, count)
        self._position += count
        return count


class Extent:
    """A byte range of a file."""

    def __init__(self, file: File, offset: int, nbytes: int) -> None:
        self.file = file
        self.offset = offset
        self.nbytes = nbytes

    def load(self) -> memoryview:
        """Fetch the bytes and check their checksum, if any. Only the first call can fail."""
        with self.file.parsing("a tensor"):
            return self.file.blob.view(self.offset, self.nbytes)


def valid_shape(shape: Sequence[int]) -> bool:
    """Whether NumPy takes the shape. It has limits even for an array with no elements."""
    sizes = [size or 1 for size in shape]
    return len(sizes) <= 32 and min(sizes, default=1) > 0 and math.prod(sizes) < 2**58


class ExtentTensor(LazyTensor):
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

    def read(self, region: Region | None = None) -> Array:
        array: Array = np.empty(self.shape, self.dtype) if 0 in self.shape else self._view()
        return (array[region] if region else array).astype(self.dtype, copy=False)

    def _view(self) -> Array:
        data = self.extent.load()
        return np.ndarray(self.shape, self._stored, data, self._offset, self._strides)


class Contents(NamedTuple):
    """What one file holds. `checksummed` says whether `Extent.load` notices a changed byte."""

    format: str
    tree: Any
    extents: Sequence[Extent]
    checksummed: bool
    metadata: Mapping[str, str] | None = None


class ForeignSource(Source):
    """The source over one foreign file, or over the shards of one model."""

    def __init__(self, location: str, contents: Contents, files: Sequence[File]) -> None:
        info: dict[str, object] = {"format": contents.format, "checksums": contents.checksummed}
        if contents.metadata:
            info["metadata"] = dict(contents.metadata)
        super().__init__(location, contents.tree, info)
        self._extents = contents.extents
        self._files = files

    def verify(self, requests: Iterable[Request] | None = None) -> None:
        self.verify_with(requests, ignore)

    def verify_with(self, requests: Iterable[Request] | None, advance: Advance) -> None:
        extents = self._extents
        if requests is not None:
            tensors = (request.tensor for request in requests)
            extents = [*{t.extent: None for t in tensors if isinstance(t, ExtentTensor)}]
        for_each(lambda extent: advance(len(extent.load())), extents)

    def close(self) -> None:
        for file in self._files:
            file.blob.close()
