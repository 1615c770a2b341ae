"""Reads polyaccel's own format. Nothing in a manifest is believed before it is checked."""

from __future__ import annotations

import json
import math
import operator
import struct
import threading
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import lru_cache, reduce
from itertools import groupby, islice
from typing import Any, NamedTuple

import numpy as np
from xxhash import xxh3_64_digest as checksum

from polyaccel.checkpoint.format.datafile import BLOCK, CHECKSUM_DIGITS, parse_dtype
from polyaccel.checkpoint.format.folders import is_data
from polyaccel.checkpoint.format.manifest import MANIFEST, damaged, read_manifest
from polyaccel.checkpoint.format.source import LazyTensor, Origin, Request, Source
from polyaccel.checkpoint.format.values import Json, decode
from polyaccel.checkpoint.progress import Advance, ignore
from polyaccel.checkpoint.storage.base import Blob, FileChangedError, Storage, borrowing
from polyaccel.checkpoint.threads import for_each
from polyaccel.errors import CheckpointDamagedError
from polyaccel.plugin.state import Region
from polyaccel.plugin.tensors import Array, DType

_MAX_AXES = 64
_BATCH = 16 << 20
_REQUESTS_AT_ONCE = 2000
_CHECKSUM_BYTES = CHECKSUM_DIGITS // 2
_MALFORMED = (ArithmeticError, AttributeError, LookupError, TypeError, ValueError, struct.error)


def _counts(values: Json) -> tuple[int, ...]:
    if len(values) > _MAX_AXES or not all(type(n) is int and 0 <= n < 2**62 for n in values):
        raise ValueError("it has a size or a shape that is out of range")
    return tuple(values)


@lru_cache(64)
def _origin(text: str) -> Origin:
    framework, _, place = text.partition(":")
    return Origin(framework, place != "device")


class _Scratch(threading.local):
    """Each thread's buffer for a block. A new one for every block would cost page faults."""

    _bytes: memoryview | None = None

    def take(self, size: int) -> memoryview:
        if self._bytes is None or len(self._bytes) < size:
            self._bytes = np.empty(size, np.uint8).data
        return self._bytes[:size]


class _File:
    """A data file, opened when it is first verified."""

    blob: Blob

    def __init__(self, folder: Storage, record: Json) -> None:
        self.name: str = record["name"]
        if not is_data(self.name):
            raise ValueError(f"it names a file that is not one of its own, {self.name[:80]!r}")
        self.place = folder.child(self.name)
        self.size, self.header_size = _counts([record["size"], record["header_size"]])
        self._header_checksum = record["header_checksum"]
        self.is_open = False

    def open(self) -> None:
        if self.is_open:
            return
        try:
            blob = self.place.open()
        except FileNotFoundError:
            raise damaged(self.place, "it is missing") from None
        try:
            with self.unchanged():
                self._check(blob)
        except BaseException:
            blob.close()
            raise
        self.blob, self.is_open = blob, True

    @contextmanager
    def unchanged(self) -> Iterator[None]:
        """Report a change of the file as damage. The load tries again if a newer save caused it."""
        try:
            yield
        except FileChangedError:
            raise damaged(self.place, "it changed while it was being read") from None

    def verify(self, blocks: list[_Block], scratch: _Scratch) -> int:
        """Check neighbouring blocks, and return their length."""
        start, end = blocks[0].offset, blocks[-1].end
        # Each view of a mapping costs a lease, so views are large unless they are copies.
        at_once = BLOCK if self.blob.always_copies else _BATCH
        with self.unchanged():
            self.blob.prefetch(start, end - start)
            for run in _runs(blocks, at_once):
                if (offset := self._first_mismatch(run, scratch)) is not None:
                    name = self._name_at(offset)
                    raise damaged(self.place, f"the bytes of {name} do not match their checksum")
        return end - start

    def _first_mismatch(self, run: list[_Block], scratch: _Scratch) -> int | None:
        start, size = run[0].offset, run[-1].end - run[0].offset
        with borrowing():
            if self.blob.always_copies:
                self.blob.read_into(start, data := scratch.take(size))
            else:
                data = self.blob.view(start, size)
            for offset, end, expected in run:
                if checksum(data[offset - start : end - start]) != expected:
                    return offset
        return None

    def _check(self, blob: Blob) -> None:
        if blob.size != self.size:
            if bytes(blob.view(0, min(blob.size, 23))) == b"version https://git-lfs":
                raise CheckpointDamagedError(
                    f"{self.place} is a Git LFS pointer. Fetch it with: git lfs pull"
                )
            change = "was truncated to" if blob.size < self.size else "has grown to"
            raise damaged(self.place, f"it {change} {blob.size} bytes, from {self.size}")
        if checksum(blob.view(0, self.header_size)).hex() != self._header_checksum:
            raise damaged(self.place, "its header does not match its checksum")

    def _name_at(self, offset: int) -> str:
        """The tensor that holds a byte. Only an error needs it, so no names are kept."""
        with suppress(RecursionError, *_MALFORMED):
            for name, fields in json.loads(bytes(self.blob.view(0, self.header_size)[8:])).items():
                begin, end = fields.get("data_offsets", (0, 0))
                if begin <= offset - self.header_size < end:
                    return str(name)
        return "a tensor"


class _Block(NamedTuple):
    offset: int
    end: int
    checksum: bytes


class _Piece(LazyTensor):
    """An unsharded tensor, or one shard, in a file."""

    __slots__ = ("checksums", "file", "offset")

    file: _File
    offset: int
    checksums: bytes

    def _span(self, region: Region | None) -> tuple[int, int]:
        """The bytes that hold the rows of the region."""
        if not region:
            return 0, self.nbytes
        row = math.prod(self.shape[1:]) * self.dtype.itemsize
        return region[0].start * row, region[0].stop * row

    def blocks(self, region: Region | None, length: int) -> Iterator[_Block]:
        begin, end = self._span(region)
        for index in range(begin // length, -(-end // length)):
            at = index * length
            expected = self.checksums[index * _CHECKSUM_BYTES : (index + 1) * _CHECKSUM_BYTES]
            yield _Block(self.offset + at, self.offset + min(at + length, self.nbytes), expected)

    def parts(self, region: Region | None) -> Sequence[tuple[_Piece, Region | None]]:
        return [(self, region)]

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
        self._files: list[_File] = []
        self._named: dict[str, _Piece | _ShardedTensor] = {}
        self._shapes: dict[tuple[int, ...], tuple[int, ...]] = {}
        self._manifest = folder.child(MANIFEST)
        with self._well_formed():
            self._index(folder, content)
            info = {"format": f"polyaccel {content['version']}", **content["info"]}
            self._differences = content.get("differences", [])
            self._json = content.pop("tree")
            super().__init__(folder.location, decode(self._json, self._tensor), info)
            self.notes = {k: decode(v, self._tensor) for k, v in content.get("notes", {}).items()}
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
        except _MALFORMED as error:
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
        (self._block,) = _counts([content["block_size"]])
        for record in content["files"]:
            file = _File(folder, record)
            self._files.append(file)
            offset = file.header_size
            for row in record.pop("tensors"):
                offset += self._add(file, offset, row)
            if offset != file.size:
                raise ValueError(f"its tensors do not add up to the size of {file.name}")
        if len(set(self.file_names)) != len(self._files):
            raise ValueError("it lists a file twice")
        for name, tensor in self._named.items():
            if isinstance(tensor, _ShardedTensor) and tensor.nbytes != sum(
                piece.nbytes for piece in tensor.starts
            ):
                raise ValueError(f"its shards do not cover {name}")

    def _add(self, file: _File, offset: int, row: Sequence[Any]) -> int:
        name, dtype_name, sizes, origin, checksums, *window = row
        dtype, shape = parse_dtype(dtype_name), _counts(sizes)
        shape = self._shapes.setdefault(shape, shape)
        start, whole = map(_counts, window) if window else (None, shape)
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
            for_each(_File.open, self._files)
        pending = iter(requests)
        while some := list(islice(pending, _REQUESTS_AT_ONCE)):
            self._verify(some, advance)

    def _verify(self, requests: Sequence[Request], advance: Advance) -> None:
        wanted: dict[_File, list[_Block]] = {}
        for tensor, region in requests:
            assert isinstance(tensor, _Piece | _ShardedTensor)
            for piece, local in tensor.parts(region):
                wanted.setdefault(piece.file, []).extend(piece.blocks(local, self._block))
        for_each(_File.open, list(wanted))
        if any(region is not None for _, region in requests):
            for file in wanted:
                file.blob.expect_shards()
        scratch = _Scratch()
        runs = [(file, run) for file in wanted for run in _runs(sorted(wanted[file]), _BATCH)]
        for_each(lambda job: advance(job[0].verify(job[1], scratch)), runs)

    def close(self) -> None:
        for file in self._files:
            if file.is_open:
                file.is_open = False
                file.blob.close()


def _runs(blocks: list[_Block], limit: int) -> Iterator[list[_Block]]:
    """Sorted blocks, with neighbours joined up to `limit` bytes, to be read in few requests."""
    run: list[_Block] = []
    for block, _ in groupby(blocks):
        if run and (block.offset != run[-1].end or block.end - run[0].offset > limit):
            yield run
            run = []
        run.append(block)
    if run:
        yield run
