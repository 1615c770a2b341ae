"""Reads polyaccel's own format. Nothing in a manifest is believed before it is checked."""

from __future__ import annotations

import math
import operator
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import lru_cache, reduce
from itertools import islice
from typing import Any

import numpy as np
from xxhash import xxh3_64_intdigest

from polyaccel.checkpoint.format.blocks import MALFORMED, Block, DataFile, counts, verify_blocks
from polyaccel.checkpoint.format.datafile import CHECKSUM_DIGITS, parse_dtype
from polyaccel.checkpoint.format.manifest import MANIFEST, damaged, read_manifest
from polyaccel.checkpoint.format.source import LazyTensor, Origin, Request, Source
from polyaccel.checkpoint.format.values import Json, decode
from polyaccel.checkpoint.progress import Advance, ignore
from polyaccel.checkpoint.storage.base import Blob, Storage
from polyaccel.checkpoint.threads import for_each
from polyaccel.plugin.state import Region
from polyaccel.plugin.tensors import Array, DType

_REQUESTS_AT_ONCE = 2000
_CHECKSUM_BYTES = CHECKSUM_DIGITS // 2


@lru_cache(64)
def _origin(text: str) -> Origin:
    framework, _, place = text.partition(":")
    return Origin(framework, place != "device")


class _Piece(LazyTensor):
    """An unsharded tensor, or one shard, in a file."""

    __slots__ = ("checksums", "file", "offset")

    file: DataFile
    offset: int
    checksums: bytes

    def _span(self, region: Region | None) -> tuple[int, int]:
        """The bytes that hold the rows of the region."""
        if not region:
            return 0, self.nbytes
        row = math.prod(self.shape[1:]) * self.dtype.itemsize
        return region[0].start * row, region[0].stop * row

    def blocks(self, region: Region | None, into: Array | None, length: int) -> Iterator[Block]:
        begin, end = self._span(region)
        for index in range(begin // length, -(-end // length)):
            at, stop = index * length, min((index + 1) * length, self.nbytes)
            expected = self.checksums[index * _CHECKSUM_BYTES : (index + 1) * _CHECKSUM_BYTES]
            target = None if into is None else into[at:stop]
            yield Block(self.offset + at, self.offset + stop, expected, target)

    def can_copy_as_verified(self) -> bool:
        return True

    def requests_by_piece(self, request: Request) -> Iterable[Request]:
        return [request]

    def read(self, region: Region | None = None) -> Array:
        begin, end = self._span(region)
        self.file.open()
        flat = np.frombuffer(self.file.blob.view(self.offset + begin, end - begin), self.dtype)
        if not region:
            return flat.reshape(self.shape)
        rows = region[0].stop - region[0].start
        return flat.reshape(rows, *self.shape[1:])[(slice(None), *region[1:])]

    def place(self) -> tuple[Blob, int]:
        self.file.open()
        return self.file.blob, self.offset


def _scatter(axis: int, coordinate: int) -> int:
    return xxh3_64_intdigest(coordinate.to_bytes(8, "little"), seed=axis)


class _ShardedTensor(LazyTensor):
    """A tensor in pieces, each with where it starts."""

    __slots__ = ("starts",)

    def __init__(self, dtype: DType, shape: tuple[int, ...], origin: Origin | None) -> None:
        super().__init__(dtype, shape, origin)
        self.starts: dict[_Piece, tuple[int, ...]] = {}

    def _box(self, region: Region | None) -> Region:
        return region or tuple(slice(0, size) for size in self.shape)

    def parts(self, region: Region | None) -> Sequence[tuple[_Piece, Region]]:
        """Each piece that the region overlaps, and the overlap in the piece's own coordinates."""
        box, parts = self._box(region), []
        for piece, starts in self.starts.items():
            local = tuple(
                slice(max(axis.start - start, 0), min(axis.stop - start, size))
                for axis, start, size in zip(box, starts, piece.shape, strict=True)
            )
            if all(axis.start < axis.stop for axis in local):
                parts.append((piece, local))
        return parts

    def is_tiled(self) -> bool:
        """Whether the pieces cover it exactly once.

        Their volumes add up to its own even if one overlaps another and leaves a gap. With each
        coordinate replaced by its hash, they do so only in a true tiling.
        """

        def volume(starts: Sequence[int], shape: Sequence[int]) -> int:
            return math.prod(
                _scatter(axis, start + size) - _scatter(axis, start)
                for axis, (start, size) in enumerate(zip(starts, shape, strict=True))
            )

        pieces = sum(volume(starts, piece.shape) for piece, starts in self.starts.items())
        return pieces == volume([0] * len(self.shape), self.shape)

    def can_copy_as_verified(self) -> bool:
        return bool(self.shape) and all(piece.shape[1:] == self.shape[1:] for piece in self.starts)

    def requests_by_piece(self, request: Request) -> Iterator[Request]:
        for piece, local in self.parts(request.region):
            if request.into is None:
                yield Request(piece, local)
            else:
                start = self.starts[piece][0] * (self.nbytes // self.shape[0])
                yield Request(piece, None, request.into[start : start + piece.nbytes])

    def read(self, region: Region | None = None) -> Array:
        box, parts = self._box(region), self.parts(region)
        if len(parts) == 1:
            return parts[0][0].read(parts[0][1])
        array = np.zeros([axis.stop - axis.start for axis in box], self.dtype)
        for piece, local in parts:
            target = tuple(
                slice(start + own.start - axis.start, start + own.stop - axis.start)
                for start, own, axis in zip(self.starts[piece], local, box, strict=True)
            )
            array[target] = piece.read(local)
        return array


class NativeSource(Source):
    """A checkpoint whose manifest has been read and found consistent."""

    def __init__(self, folder: Storage) -> None:
        content = read_manifest(folder)
        self._files: list[DataFile] = []
        self._named: dict[str, _Piece | _ShardedTensor] = {}
        self._shapes: dict[tuple[int, ...], tuple[int, ...]] = {}
        self._manifest = folder.child(MANIFEST)
        with self._well_formed():
            self._index(folder, content)
            info = {"format": f"polyaccel {content['version']}", **content["info"]}
            self._differences = content.get("differences", [])
            self._json = content.pop("tree")
            super().__init__(folder.location, decode(self._json, self._tensor), info)
            notes = content.get("notes", {}).items()
            self.notes = {name: {**decode(noted, self._tensor)} for name, noted in notes}
            labels = content.get("classes", {}).items()
            self.classes = {str(name): label for label, names in labels for name in names}
            self.differing = sorted({str(p["name"]) for own in self._differences for p in own})
            self.rng = [decode(state, self._tensor) for state in content["rng"]]
            if not all(state.keys() >= {"framework", "kind"} for state in self.rng):
                raise ValueError("its random state does not say where it is from")
        self._tensors = list(self._named.values())
        if not self.differing:  # Only `select_rank` would need them.
            self._json = None
            self._named.clear()

    @contextmanager
    def _well_formed(self) -> Iterator[None]:
        try:
            yield
        except MALFORMED as error:
            known = type(error) is ValueError and str(error).startswith(("it ", "its "))
            reason = str(error) if known else f"it is malformed ({repr(error)[:200]})"
            raise damaged(self._manifest, reason) from error

    def select_rank(self, rank: int) -> None:
        with self._well_formed():
            if not (self.differing and self._differences[rank]):
                return
            holder = [self._json]
            for part in self._differences[rank]:
                *above, last = [0, *list(part["at"])]
                parent: Any = reduce(operator.getitem, above, holder)
                if "value" in part:
                    parent[last] = part["value"]
                else:
                    del parent[last]
            self.tree = decode(holder[0], self._tensor)

    @property
    def file_names(self) -> list[str]:
        return [file.name for file in self._files]

    def _tensor(self, name: str) -> LazyTensor:
        if name not in self._named:
            raise ValueError(f"it lists no data for the tensor {name[:80]!r}")
        return self._named[name]

    def _index(self, folder: Storage, content: dict[str, Json]) -> None:
        (self._block,) = counts([content["block_size"]])
        for record in content["files"]:
            file = DataFile(folder, record)
            self._files.append(file)
            offset = file.header_size
            for row in record.pop("tensors"):
                offset += self._add(file, offset, row)
            if offset != file.size:
                raise ValueError(f"its tensors do not add up to the size of {file.name}")
        if len(set(self.file_names)) != len(self._files):
            raise ValueError("it lists a file twice")
        for name, tensor in self._named.items():
            if isinstance(tensor, _ShardedTensor) and not tensor.is_tiled():
                raise ValueError(f"its shards do not cover {name}")

    def _add(self, file: DataFile, offset: int, row: Sequence[Any]) -> int:
        name, dtype_name, sizes, origin, checksums, *window = row
        dtype, shape = parse_dtype(dtype_name), counts(sizes)
        shape = self._shapes.setdefault(shape, shape)
        start, whole = map(counts, window) if window else (None, shape)
        piece = _Piece(dtype, shape, _origin(origin))
        nbytes = piece.nbytes
        blocks = -(-nbytes // self._block)
        piece.file, piece.offset, piece.checksums = file, offset, bytes.fromhex(checksums)
        if len(piece.checksums) != _CHECKSUM_BYTES * blocks:
            raise ValueError(f"its checksums do not cover {name}")
        if start is not None and any(
            begin + size > limit for begin, size, limit in zip(start, shape, whole, strict=True)
        ):
            raise ValueError(f"it has a shard that lies outside {name}")
        if not nbytes and math.prod(size or 1 for size in whole) * dtype.itemsize >= 2**62:
            raise ValueError("it has a size or a shape that is out of range")
        first = piece if start is None else _ShardedTensor(dtype, whole, piece.origin)
        tensor = self._named.setdefault(name, first)
        if start is not None and isinstance(tensor, _ShardedTensor):
            if (dtype, whole) != (tensor.dtype, tensor.shape):
                raise ValueError(f"its shards disagree on the dtype or shape of {name}")
            tensor.starts[piece] = start
        elif tensor is not piece:
            raise ValueError(f"it lists {name} twice")
        return nbytes

    def verify(self, requests: Iterable[Request] | None = None, advance: Advance = ignore) -> None:
        if requests is None:
            requests = map(Request, self._tensors)
            for_each(DataFile.open, self._files)
        pending = iter(requests)
        while some := list(islice(pending, _REQUESTS_AT_ONCE)):
            self._verify(some, advance)

    def _verify(self, requests: Sequence[Request], advance: Advance) -> None:
        wanted: dict[DataFile, list[Block]] = {}
        for request in requests:
            assert isinstance(request.tensor, _Piece | _ShardedTensor)
            for piece, region, into in request.tensor.requests_by_piece(request):
                assert isinstance(piece, _Piece)
                wanted.setdefault(piece.file, []).extend(piece.blocks(region, into, self._block))
        for_each(DataFile.open, list(wanted))
        if any(request.region is not None for request in requests):
            for file in wanted:
                file.blob.expect_shards()
        verify_blocks(wanted, advance)

    def close(self) -> None:
        for file in self._files:
            if file.is_open:
                file.is_open = False
                file.blob.close()
